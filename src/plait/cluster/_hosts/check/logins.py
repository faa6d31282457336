"""Logins: from this machine to each host, and from each host to every host."""

import enum
import re
from collections.abc import Iterator, Mapping

from plait.cluster._hosts import ssh
from plait.cluster._hosts.check.finding import Finding, Mend, command, listed, run_setup
from plait.cluster._hosts.file import Cluster
from plait.cluster._hosts.remote import logins
from plait.cluster._hosts.session import NO_PYTHON, Session, Sessions, without_updates


class Refusal(enum.Enum):
    """Why ssh failed. Each value is a pattern for its error output, and the first match counts."""

    CHANGED_HOST_KEY = "REMOTE HOST IDENTIFICATION HAS CHANGED"
    UNKNOWN_HOST_KEY = "Host key verification failed"
    OPEN_FILE = "UNPROTECTED PRIVATE KEY FILE|Bad owner or permissions"
    DENIED = r"Permission denied \(|Too many authentication failures"
    UNKNOWN_NAME = "Could not resolve hostname"
    NO_SERVER = "Connection refused"
    NO_PYTHON = NO_PYTHON
    OTHER = ""

    @classmethod
    def of(cls, errors: str) -> "Refusal":
        return next(refusal for refusal in cls if re.search(refusal.value, errors))


FIXED_BY_SETUP = {
    Refusal.UNKNOWN_HOST_KEY: "the host key is not known",
    Refusal.OPEN_FILE: "ssh refuses a file in ~/.ssh that is open to other users",
    Refusal.DENIED: "no key is accepted",
}


def check_login(sessions: Sessions) -> Iterator[Finding]:
    for host in sessions:
        yield Finding("login", host, "ok", "from this machine")
    for host, error in sessions.refused.items():
        cause, mend = explain(sessions.cluster, None, host, error.full_text)
        yield Finding("login", host, "failed", "no login", f"from this machine: {cause}", mend)


def check_trust(sessions: Sessions) -> Iterator[Finding]:
    refusals, errors = sessions.each(lambda host: refusals_from(sessions, host))
    for host, refused in refusals.items():
        if not refused:
            yield Finding("trust", host, "ok", "logs in to every host")
        yield from describe_refusals(sessions.cluster, host, refused)
    for host, error in errors.items():
        mend = command("sudo", "apt-get", "install", "openssh-client", on=host)
        yield Finding("trust", host, "failed", "cannot run ssh", str(error), mend)


def refusals_from(sessions: Sessions, host: str) -> dict[str, str]:
    # Each host starts at its own place in the list, so that they do not all try one sshd at once.
    peers = list(sessions)
    start = peers.index(host)
    return try_logins(sessions.cluster, sessions[host], peers[start:] + peers[:start])


def try_logins(cluster: Cluster, session: Session, peers: list[str]) -> dict[str, str]:
    """ssh's error output for each peer that refused the login."""
    # Reusing an open connection would skip the authentication that this tests.
    cluster = without_updates(cluster, "ControlPath=none")
    commands = {peer: ssh.remote_command(cluster, peer, ["true"]) for peer in peers}
    refused = session.call(logins.try_each, commands, seconds=30 + 10 * len(peers))
    return {peer: refused[peer] for peer in cluster.names if peer in refused}


def describe_refusals(cluster: Cluster, host: str, refused: Mapping[str, str]) -> Iterator[Finding]:
    peers: dict[tuple[str, Mend], list[str]] = {}
    for peer, errors in refused.items():
        peers.setdefault(explain(cluster, host, peer, errors), []).append(peer)
    for (cause, mend), names in peers.items():
        found = f"cannot log in to {listed(names)}"
        yield Finding("trust", host, "failed", found, f"{found}: {cause}", mend)


def explain(cluster: Cluster, source: str | None, target: str, errors: str) -> tuple[str, Mend]:
    """The cause of a failed login, and the command that fixes it."""
    refusal = Refusal.of(errors)
    if refusal in FIXED_BY_SETUP:
        return FIXED_BY_SETUP[refusal], run_setup(cluster)
    if refusal is Refusal.CHANGED_HOST_KEY:
        name = re.search(r"[Hh]ost key for (\S+) has changed", errors)
        file = re.search(r"Offending \S+ key in (.+):\d+", errors)
        words = ["-R", name[1] if name else target, *(["-f", file[1]] if file else [])]
        cause = "the host key has changed. If you know why, forget the old one and run setup"
        return cause, command("ssh-keygen", *words, on=source)
    if refusal is Refusal.UNKNOWN_NAME:
        entry = f"echo 'ADDRESS {target}' | sudo tee -a /etc/hosts"
        return f"the name {target} does not resolve", Mend(entry, source)
    if refusal is Refusal.NO_SERVER:
        mend = command("sudo", "systemctl", "enable", "--now", "ssh", on=target)
    elif refusal is Refusal.NO_PYTHON:
        mend = command("sudo", "apt-get", "install", "python3", on=target)
    else:
        mend = command("ssh", "-v", *own_options(cluster, target), target, "true", on=source)
    return ssh.last_line(errors), mend


def own_options(cluster: Cluster, host: str) -> list[str]:
    """The file's options, for an `ssh` that a person will type."""
    return [word for option in ssh.own_options(cluster, host) for word in ("-o", option)]
