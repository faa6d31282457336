"""The network that a job will use, and that each host can connect to every other on it."""

import collections
from collections.abc import Iterator, Mapping
from ipaddress import IPv4Interface, IPv4Network

from plait.cluster._hosts.check.finding import Finding, command, edit_cluster_file, listed
from plait.cluster._hosts.remote import network
from plait.cluster._hosts.session import Sessions

Interfaces = Mapping[str, Mapping[IPv4Interface, str]]


class Networks:
    """`chosen` is the file's subnet, or else the first that joins all hosts."""

    def __init__(self, sessions: Sessions) -> None:
        self._cluster = sessions.cluster
        listings, self._errors = sessions.each(lambda host: sessions[host].call(network.addresses))
        self.interfaces: Interfaces = {
            host: {
                IPv4Interface(address): name for address, name in listing.items() if name != "lo"
            }
            for host, listing in listings.items()
        }
        self._owners = collections.defaultdict(list)
        for host, interfaces in self.interfaces.items():
            for address in {interface.ip for interface in interfaces}:
                self._owners[address].append(host)
        self._subnets = list(
            dict.fromkeys(it.network for own in self.interfaces.values() for it in own)
        )
        self.chosen = self._cluster.network or next(filter(self._joins_all, self._subnets), None)
        self.addresses = {
            host: str(own[0].ip) for host in self.interfaces if (own := self._on(self.chosen, host))
        }

    def missing_addresses(self) -> Iterator[Finding]:
        """Hosts with no address of their own on the chosen network."""
        for host, error in self._errors.items():
            mend = command("sudo", "apt-get", "install", "iproute2", on=host)
            yield Finding("network", host, "failed", "unknown", str(error), mend)
        for host, interfaces in self.interfaces.items():
            has = listed(f"{address} on {name}" for address, name in interfaces.items()) or "none"
            if not self.chosen:
                cause = f"no subnet joins all hosts, and it has {has}. Set `network` to a wider one"
            elif host not in self.addresses:
                cause = f"it has no address in {self.chosen}, only {has}"
            elif clash := self._clash(host, self._on(self.chosen, host)):
                cause = f"{clash}. Set `network` to a subnet where each host has its own address"
            else:
                continue
            yield Finding(
                "network", host, "failed", "no address", cause, edit_cluster_file(self._cluster)
            )

    def describe(self, host: str) -> Finding:
        """The finding for a host that has an address. With no `network`, MPI may use any one."""
        found, interfaces = str(self.chosen), self.interfaces[host]
        found += f" on {interfaces[self._on(self.chosen, host)[0]]}"
        if self._cluster.network or len(interfaces) == 1:
            return Finding("network", host, "ok", found)
        clash = self._clash(host, list(interfaces))
        cause = f"{clash}, which hangs MPI" if clash else "MPI may pick any of its networks"
        cause += f'. Add the line network = "{self.chosen}"'
        mend = edit_cluster_file(self._cluster)
        return Finding("network", host, "failed" if clash else "warning", found, cause, mend)

    def _on(self, subnet: IPv4Network | None, host: str) -> list[IPv4Interface]:
        return [it for it in self.interfaces[host] if subnet and it.ip in subnet]

    def _joins_all(self, subnet: IPv4Network) -> bool:
        owned = {host: self._on(subnet, host) for host in self.interfaces}
        return all(own and not self._clash(host, own) for host, own in owned.items())

    def _clash(self, host: str, interfaces: list[IPv4Interface]) -> str | None:
        for interface in interfaces:
            if others := [other for other in self._owners[interface.ip] if other != host]:
                name = self.interfaces[host][interface]
                return f"its {name} has the address {interface.ip}, as has {listed(others)}"
        return None


def check_network(sessions: Sessions) -> Iterator[Finding]:
    networks = Networks(sessions)
    missing = list(networks.missing_addresses())
    yield from missing
    addresses = networks.addresses.copy()
    for finding in missing:
        addresses.pop(finding.host, None)
    ports, _ = sessions.each(
        lambda host: sessions[host].call(network.listen, addresses[host], host), addresses
    )
    peers = {host: (addresses[host], port) for host, port in ports.items()}
    failures, _ = sessions.each(
        lambda host: sessions[host].call(network.connect_to_each, peers), peers
    )
    # A host that reaches nobody, while others reach each other, is itself the one at fault.
    isolated = {host for host, failed in failures.items() if len(failed) >= len(peers) - 1 > 1}
    if len(isolated) == len(failures):
        isolated = set()
    for host in failures:
        reasons = {
            source: failed[host]
            for source, failed in failures.items()
            if host in failed and source not in isolated
        }
        if host in isolated and not reasons:
            reasons = {host: next(iter(failures[host].values()))}
        yield _closed(networks, host, reasons) if reasons else networks.describe(host)


def _closed(networks: Networks, host: str, reasons: dict[str, str]) -> Finding:
    others = listed(source for source in reasons if source != host) or "the others"
    cause = (
        f"connections between {networks.addresses[host]} and {others} fail: "
        f"{next(iter(reasons.values()))}. MPI needs every TCP port, so look for a firewall"
    )
    mend = command(
        "sudo", "iptables", "-I", "INPUT", "-s", networks.chosen, "-j", "ACCEPT", on=host
    )
    return Finding("network", host, "failed", "ports closed", cause, mend)
