"""Keys, for those pairs of hosts that cannot log in yet. Only public keys travel.

Each key is authorized only from the addresses of the host that holds it.
"""

import functools
import re
from collections.abc import Callable, Collection, Mapping

from plait.cluster._hosts.check.finding import Mend, command, listed
from plait.cluster._hosts.check.logins import (
    FIXED_BY_SETUP,
    Refusal,
    describe_refusals,
    own_options,
    refusals_from,
    try_logins,
)
from plait.cluster._hosts.remote import folders, logins
from plait.cluster._hosts.remote.logins import Route
from plait.cluster._hosts.session import HostError, Session, Sessions
from plait.cluster._hosts.setup.plan import Plan, Step
from plait.cluster._hosts.ssh import on_each, ssh_command

HERE = "this machine"
# A line of authorized_keys that setup has written. Earlier releases left out the addresses.
_OWN_ENTRY = re.compile(r'(?:from="(?P<sources>[^"]*)" )?(?:ssh|ecdsa)-\S+ \S+ plait@(?P<host>\S+)')


class Trust:
    """`here` is a session with this machine, if it too needs a key."""

    def __init__(self, sessions: Sessions, here: Session | None, plan: Plan) -> None:
        self._cluster, self._plan = sessions.cluster, plan
        self._sessions = {host: sessions[host] for host in sessions}
        self._accounts = on_each(sessions, lambda host: sessions[host].call(logins.account))
        refused = on_each(sessions, lambda host: refusals_from(sessions, host))
        identities = {account["identity"] for account in self._accounts.values()}
        if here and here.call(logins.account)["identity"] not in identities:
            self._sessions[HERE] = here
            refused[HERE] = try_logins(self._cluster, here, list(sessions))
        self._refused = {host: self._fixable(host, said) for host, said in refused.items()}
        self._routes = on_each(self._sessions, self._routes_from)
        # Hosts may share a home, and then must not write to it at once.
        self._homes = on_each(sessions, lambda host: sessions[host].call(folders.describe, "~"))
        self._public_key = functools.cache(self._read_public_key)

    def plan(self) -> None:
        narrowed = {host for host in self._sessions if self._narrow_permissions(host)}
        made = {host: self._make_keys(host) for host in self._sessions}
        for host in self._sessions:
            self._add_host_keys(host)
        for host in self._accounts:
            self._restrict(host)
            self._authorize(host, made, narrowed)

    def _fixable(self, host: str, refused: Mapping[str, str]) -> dict[str, Refusal]:
        kinds = {peer: Refusal.of(said) for peer, said in refused.items()}
        rest = {peer: said for peer, said in refused.items() if kinds[peer] not in FIXED_BY_SETUP}
        self._plan.manual += describe_refusals(self._cluster, host, rest)
        return {peer: kind for peer, kind in kinds.items() if peer not in rest}

    def _routes_from(self, host: str) -> dict[str, Route]:
        session = self._sessions[host]
        try:
            return {
                peer: session.call(logins.route, ssh_command(self._cluster, peer), peer)
                for peer in self._refused[host]
            }
        except HostError as error:
            # ssh refuses to read its configuration until the permissions are fixed.
            if Refusal.of(error.full_text) is Refusal.OPEN_FILE:
                return {}
            raise

    def _narrow_permissions(self, host: str) -> bool:
        if not (self._refused[host] or any(host in peers for peers in self._refused.values())):
            return False
        session = self._sessions[host]
        modes = session.call(logins.too_open, list(self._keys_of(host)))
        if modes:
            what = ", ".join(f"{path} to {mode:o}" for path, mode in modes.items())
            act = functools.partial(session.call, logins.set_modes, modes)
            self._plan.add(Step("permissions", host, f"set the mode of {what}", act))
        elif self._refused[host] and not self._routes[host]:
            mend = Mend('sudo chown -R "$USER" ~/.ssh', host)
            self._plan.add_manual("trust", host, "ssh refuses the owner of a file in ~/.ssh", mend)
        return bool(modes)

    def _keys_of(self, host: str) -> dict[str, str | None]:
        return {it["key"]: it["public"] for it in self._routes[host].values() if it["key"]}

    def _make_keys(self, host: str) -> list[Step]:
        if keyless := [peer for peer, route in self._routes[host].items() if not route["key"]]:
            cause = f"every key that ssh would try for {listed(keyless)} needs a passphrase"
            mend = Mend("printf 'Host *\\n  IdentityFile ~/.ssh/plait\\n' >>~/.ssh/config", host)
            self._plan.add_manual("trust", host, f"{cause}. Name one more, for setup to make", mend)
        steps = []
        for key, public in self._keys_of(host).items():
            if not public:
                act = functools.partial(self._sessions[host].call, logins.make_key, key)
                steps.append(self._add("keys", host, f"make the key {key}", act))
        return steps

    def _add_host_keys(self, host: str) -> None:
        files: dict[str, dict[str, list[str]]] = {}
        for peer, route in self._routes[host].items():
            if self._refused[host][peer] is not Refusal.UNKNOWN_HOST_KEY:
                continue
            if keys := self._accounts[peer]["host_keys"]:
                lines = [f"{route['known_as']} {key}" for key in keys]
                files.setdefault(route["known_hosts"], {})[peer] = lines
            else:
                cause = f"{peer} has no /etc/ssh/ssh_host_*_key.pub, so accept its key in person"
                mend = command("ssh", *own_options(self._cluster, peer), peer, "true", on=host)
                self._plan.add_manual("trust", host, cause, mend)
        for path, peers in files.items():
            lines = [line for own in peers.values() for line in own]
            act = functools.partial(self._sessions[host].call, logins.add_lines, path, lines)
            self._add("host keys", host, f"add the host keys of {listed(peers)} to {path}", act)

    def _authorize(self, host: str, made: Mapping[str, list[Step]], narrowed: set[str]) -> None:
        account, keys = self._accounts[host], {}
        entries = [
            it for it in account["authorized"].splitlines() if not it.lstrip().startswith("#")
        ]
        for source, routes in self._routes.items():
            if host not in routes or not (key := routes[host]["key"]):
                continue
            public = routes[host]["public"]
            sources = self._sources(source, host, routes[host])
            if not public or not any(public in it and _may_admit(it, sources) for it in entries):
                keys[source] = key
            elif self._refused[source][host] is Refusal.DENIED and not narrowed & {host, source}:
                # Adding the key again would bypass any restrictions on the existing entry.
                cause = (
                    f"it refuses the key of {source}, though {account['authorized_keys']} has it. "
                    "Look at that line's options, and at sshd's log"
                )
                mend = command("sudo", "journalctl", "-u", "ssh", "-n", 20, on=host)
                self._plan.add_manual("trust", host, cause, mend)
        if not keys:
            return

        def act() -> None:
            lines = [
                _only_from(
                    self._sources(source, host, self._routes[source][host]),
                    f"{self._public_key(source, key)} plait@{_in_comment(source)}",
                )
                for source, key in keys.items()
            ]
            self._sessions[host].call(logins.add_lines, account["authorized_keys"], lines)

        what = f"add the public keys of {listed(keys)} to {account['authorized_keys']}"
        self._add("logins", host, what, act, *(step for source in keys for step in made[source]))

    def _restrict(self, host: str) -> None:
        """Hosts that share a home may share one unrestricted key, so it must work from them all."""
        account, names = self._accounts[host], {_in_comment(HERE), *self._accounts}
        entries = filter(None, map(_OWN_ENTRY.fullmatch, account["authorized"].splitlines()))
        if not (open_entries := [e for e in entries if not e["sources"] and e["host"] in names]):
            return

        def act() -> None:
            ssh, members = ssh_command(self._cluster, host), set()
            for source in self._accounts:
                route = self._sessions[source].call(logins.route, ssh, host)
                members.update(self._sources(source, host, route))
            lines = {
                entry[0]: _only_from(
                    members if entry["host"] in self._accounts else account["client"], entry[0]
                )
                for entry in open_entries
            }
            self._sessions[host].call(logins.replace_lines, account["authorized_keys"], lines)

        owners = listed(dict.fromkeys(entry["host"] for entry in open_entries))
        what = f"let the keys of {owners} in {account['authorized_keys']} work only from there"
        self._add("logins", host, what, act)

    def _sources(self, source: str, host: str, route: Route) -> set[str]:
        """A jump host or a router may change the address. Then this login shows the new one."""
        direct = route["sources"] and source != HERE
        return {*route["sources"], *([] if direct else self._accounts[host]["client"])}

    def _read_public_key(self, host: str, key: str) -> str:
        public = self._sessions[host].call(logins.public_key, key)
        if public is None:
            raise HostError(f"cannot read {key} on {host}")
        return public

    def _add(
        self, topic: str, host: str, what: str, act: Callable[[], object], *needs: Step
    ) -> Step:
        alone = host == HERE or self._homes[host]["mount"] is not None
        return self._plan.add(Step(topic, host, what, act, needs, alone=alone))


def _may_admit(entry: str, sources: set[str]) -> bool:
    """False only for an entry of setup's own, for other addresses. The user's may say anything."""
    own = _OWN_ENTRY.fullmatch(entry)
    return not own or not own["sources"] or sources <= set(own["sources"].split(","))


def _only_from(sources: Collection[str], entry: str) -> str:
    if not sources:
        raise HostError(f"cannot tell from which address {entry.split()[-1]} logs in")
    return f'from="{",".join(sorted(sources))}" {entry}'


def _in_comment(host: str) -> str:
    return host.replace(" ", "-")
