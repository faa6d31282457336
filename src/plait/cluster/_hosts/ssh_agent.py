"""The script that `mpirun` calls in place of `ssh`, as `agent.sh HOST COMMAND...`.

It gives each host its own options, tells the host by which name it was reached, and makes logins
through a jump host take turns.
"""

import contextlib
import dataclasses
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from plait.cluster._hosts import ssh
from plait.cluster._hosts.file import Cluster

HOST_VARIABLE = "PLAIT_HOST"

# Like Open MPI, this assumes that the user has the same kind of shell on every host.
# Each line in the FIFO `turns` is the right to log in. It is given back when the host prints its
# first line, or when ssh fails.
_SCRIPT = """\
host=$1
shift
case $SHELL in
*csh) command="setenv {variable} $host; $*" ;;
*) command="export {variable}=$host; $*" ;;
esac
directly() {{
    cd {working_folder}
    exec "$@" -- "$host" "$command"
}}
in_turn() {{
    read -r _ <turns && mkfifo "output.$$" || exit 255
    {{ read -r _; echo 1<>turns; exec cat; }} <"output.$$" &
    command="echo; $command"
    directly "$@" >"output.$$"
}}
case $host in
{cases}
esac
echo "expected one of the job's hosts, got $host" >&2
exit 255
"""


@contextlib.contextmanager
def ssh_agent(cluster: Cluster, folder: Path) -> Iterator[str]:
    """Write the script in `folder`, and yield the command that runs it from there."""
    # ssh must time out later than the launcher does, since only the launcher can name a lost host.
    cluster = dataclasses.replace(
        cluster, ssh_options=(*cluster.ssh_options, "ServerAliveCountMax=10")
    )
    proxied = ssh.on_each(cluster.names, lambda name: ssh.is_proxied(cluster, name))
    cases = [
        f"{shlex.quote(name)}) {'in_turn' if proxied[name] else 'directly'} "
        f"{shlex.join(ssh.ssh_command(cluster, name))} ;;"
        for name in cluster.names
    ]
    script = _SCRIPT.format(
        variable=HOST_VARIABLE, working_folder=shlex.quote(os.getcwd()), cases="\n".join(cases)
    )
    (folder / "agent.sh").write_bytes(os.fsencode(script))
    os.mkfifo(folder / "turns")
    with open(folder / "turns", "r+b", buffering=0) as turns:
        turns.write(b"\n" * ssh.PROXIED_LOGINS_AT_ONCE)
        yield "sh agent.sh"  # Open MPI cuts this at spaces and colons, so it holds no path.
