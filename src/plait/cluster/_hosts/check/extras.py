"""Devices and frameworks, which are only reported unless the file requires them."""

from collections.abc import Iterable, Iterator

from plait.cluster._hosts.check.finding import Finding, command
from plait.cluster._hosts.remote import machine, software
from plait.cluster._hosts.session import Sessions
from plait.cluster._hosts.validators import FRAMEWORKS

_DEVICES = {
    "cuda": (machine.cuda_devices, "nvidia-smi lists none", "sudo apt-get install nvidia-driver"),
    "cann": (machine.cann_devices, "no /dev/davinci0", "sudo ./Ascend-hdk-npu-driver.run --full"),
}


def check_frameworks(sessions: Sessions, hosts: Iterable[str]) -> Iterator[Finding]:
    python, required = sessions.cluster.python, sessions.cluster.require
    optional = [name for name in FRAMEWORKS if name not in required]
    listings, _ = sessions.each(
        lambda host: sessions[host].call_in(python, software.listed_versions, optional), hosts
    )
    for name in FRAMEWORKS:
        if name in required:
            yield from _check_import(sessions, hosts, name)
        else:
            for host, versions in listings.items():
                yield Finding(name, host, "ok", versions.get(name, "none"))


def check_device(sessions: Sessions, kind: str) -> Iterator[Finding]:
    probe, absent, install = _DEVICES[kind]
    required = kind in sessions.cluster.require
    devices, errors = sessions.each(lambda host: sessions[host].call(probe))
    for host in sessions:
        names = devices.get(host, [])
        found = ", ".join(f"{names.count(name)} {name}" for name in dict.fromkeys(names)) or "none"
        if names or not (required or host in errors):
            yield Finding(kind, host, "ok", found)
        else:
            wanted = f"the file requires a {kind.upper()} device: " if required else ""
            cause, mend = f"{wanted}{errors.get(host, absent)}", command(*install.split(), on=host)
            yield Finding(kind, host, "failed" if required else "warning", found, cause, mend)


def _check_import(sessions: Sessions, hosts: Iterable[str], name: str) -> Iterator[Finding]:
    python = sessions.cluster.python
    versions, errors = sessions.each(
        lambda host: sessions[host].call_in(python, software.imported_version, name, seconds=120),
        hosts,
    )
    for host, version in versions.items():
        yield Finding(name, host, "ok", version)
    for host, error in errors.items():
        mend = command(python, "-m", "pip", "install", name, on=host)
        yield Finding(name, host, "failed", "none", f"the file requires {name}: {error}", mend)
