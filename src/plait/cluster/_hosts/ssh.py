"""Running a program on a host, with every argument arriving as the text it was."""

import contextlib
import shlex
import subprocess
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from plait._base import printable
from plait.cluster._hosts.file import Cluster

_T = TypeVar("_T")

SSH_FAILED = 255
_MOST_AT_ONCE = 128
# By default a jump host's sshd drops connections once ten, of all its users, are logging in.
PROXIED_LOGINS_AT_ONCE = 4
_proxied_logins = threading.Semaphore(PROXIED_LOGINS_AT_ONCE)
# ssh keeps an option's first value. So these precede the file's, and the defaults follow them.
_NEVER_ASK = ("BatchMode=yes", "StrictHostKeyChecking=yes")
_MAY_ASK = ("BatchMode=no", "StrictHostKeyChecking=ask")
_DEFAULTS = (
    "ConnectTimeout=10",
    "ServerAliveInterval=2",
    "ServerAliveCountMax=3",
    "RequestTTY=no",
    "ForwardX11=no",
    "ForwardAgent=no",
    "LogLevel=ERROR",
)


def ssh_command(cluster: Cluster, host: str, *, may_ask: bool = False) -> list[str]:
    """`ssh` and its options. With `may_ask` it can prompt for a password or about a new host."""
    options = [
        *(_MAY_ASK if may_ask else _NEVER_ASK),
        "RemoteCommand=none",  # ssh refuses a command if its configuration has one too.
        *own_options(cluster, host),
        *_DEFAULTS,
    ]
    return ["ssh", *(word for option in options for word in ("-o", option))]


def own_options(cluster: Cluster, host: str) -> list[str]:
    """The cluster file's options for `host`."""
    user = cluster.user_on(host)
    return [*([f"User={user}"] if user else []), *cluster.ssh_options]


def settings_for(cluster: Cluster, host: str) -> dict[str, str]:
    """What ssh would use for `host` after reading its configuration. The keys are in lower case."""
    command = [*ssh_command(cluster, host), "-G", "--", host]
    listing = subprocess.run(command, input="", capture_output=True, errors="replace").stdout
    return dict(line.partition(" ")[::2] for line in listing.splitlines())


def is_proxied(cluster: Cluster, host: str) -> bool:
    return not settings_for(cluster, host).keys().isdisjoint(["proxyjump", "proxycommand"])


def turn_to_log_in(cluster: Cluster, host: str) -> contextlib.AbstractContextManager[object]:
    """Hold this while logging in, so that only a few logins go through a jump host at once."""
    return _proxied_logins if is_proxied(cluster, host) else contextlib.nullcontext()


def remote_command(
    cluster: Cluster, host: str, argv: Sequence[str], *, may_ask: bool = False
) -> list[str]:
    """The local command that runs `argv` on `host`."""
    # Without `exec`, the remote shell could take the first word for an option or an assignment.
    return [*ssh_command(cluster, host, may_ask=may_ask), "--", host, f"exec {shlex.join(argv)}"]


def run_on(
    cluster: Cluster, host: str, argv: Sequence[str], timeout: float
) -> subprocess.CompletedProcess[str]:
    """Its exit code is `SSH_FAILED` if the host could not be reached, or took too long."""
    command = remote_command(cluster, host, argv)
    try:
        with turn_to_log_in(cluster, host):
            return subprocess.run(
                command, input="", capture_output=True, errors="replace", timeout=timeout
            )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, SSH_FAILED, "", f"no answer in {timeout:g} s")


def on_each(names: Iterable[str], function: Callable[[str], _T]) -> dict[str, _T]:
    """Call `function` for all hosts at once."""
    names = list(names)
    pool = ThreadPoolExecutor(_MOST_AT_ONCE)
    try:
        return dict(zip(names, pool.map(function, names), strict=True))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # So that Ctrl-C is not kept waiting.


def last_line(output: str) -> str:
    """The last line, which is where ssh and most programs give the cause of a failure."""
    return printable(output.strip().rpartition("\n")[2].strip())
