"""The process that `mpirun` starts for each rank.

It runs the rank as its child, and sends the rank's output and exit code to the launcher. The
command comes from the launcher as JSON, so no shell ever reads it. If the connection to the
launcher is lost, the supervisor ends all of the job's processes on this host.
"""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from plait._base import RANK_VARIABLE, SIZE_VARIABLE, get_num_threads
from plait.cluster._hosts.loopback import with_user_variables
from plait.cluster._hosts.ssh_agent import HOST_VARIABLE
from plait.cluster._launching import processes
from plait.cluster._launching.admission import call_launcher
from plait.cluster._launching.channel import Channel, Message
from plait.cluster._launching.program import Program
from plait.cluster._launching.relay import Relay
from plait.cluster._training.communicator import SECRET_VARIABLE
from plait.cluster._training.servers import KEY_VARIABLE, interface_with, start_server
from plait.pserver import Server, ServerError

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 3


class Supervisor:
    def __init__(self, launcher: Channel, address: str, cleanup: contextlib.ExitStack) -> None:
        self._channel, self._address, self._cleanup = launcher, address, cleanup
        self._defaults: dict[str, str] = {}
        self._environment = {
            name: os.environ[f"OMPI_COMM_WORLD_{source}"]
            for name, source in [
                (RANK_VARIABLE, "RANK"),
                (SIZE_VARIABLE, "SIZE"),
                ("RANK", "RANK"),
                ("WORLD_SIZE", "SIZE"),
                ("LOCAL_RANK", "LOCAL_RANK"),
                ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"),
            ]
        }
        self._servers: list[Server] = []
        self._replaces_servers = False
        self._child: subprocess.Popen[bytes] | None = None
        self._program: Program
        self._rank_channel: Channel | None = None
        self._relays: list[Relay] = []
        self._script_finished = False
        self._terminated = False
        signal.signal(signal.SIGTERM, self._terminate)

    def serve(self) -> None:
        """Carry out the launcher's commands until "end". Raises if the connection is lost."""
        for command in self._commands():
            try:
                match command["command"]:
                    case "prepare":
                        self._prepare(command)
                    case "start":
                        self._start(command["variables"])
                    case "written":
                        self._relays[command["stream"]].acknowledge()
                    case "signal" if self._child:
                        self._signal(self._child, command["number"])
                    case "give up" if self._rank_channel:
                        self._rank_channel.send(cause=command["cause"])
                    case "end":
                        return self._end()
            except (OSError, ValueError, ServerError) as error:
                self._channel.send(event="refused", cause=str(error))

    def _commands(self) -> Iterator[Message]:
        while not self._terminated:
            has_commands = self._watch_rank(self._channel)
            for server in [server for server in self._servers if not server.running]:
                self._replace(server)
            if has_commands:
                yield from self._channel.receive()

    def _replace(self, server: Server) -> None:
        """A new server at the same address catches up from the others by itself."""
        detail = ""
        if self._replaces_servers:
            server.kill()  # It is dead already. This keeps `stop` from reporting that at the end.
            try:
                server.restart()
                return self._channel.send(event="server replaced")
            except (OSError, ServerError) as error:
                detail = f", and its replacement failed: {error}"
        self._servers.remove(server)
        self._channel.send(event="server died", detail=detail)

    def _watch_rank(self, launcher: Channel | None = None) -> bool:
        """Pass on what the rank does in the next moment. Returns whether `launcher` is readable."""
        exited = self._child is not None and self._child.poll() is not None
        relays = [relay for relay in self._relays if relay.may_send]
        watched = [source for source in (launcher, self._rank_channel, *relays) if source]
        readable, _, _ = select.select(watched, [], [], 0 if exited else _POLL_SECONDS)
        for relay in relays:
            relay.send()
        if self._rank_channel and self._rank_channel in readable:
            try:
                for message in self._rank_channel.receive():
                    self._script_finished |= message["event"] == "finished"
                    self._channel.send(**message)
            except EOFError:  # It is exiting. Report that before other ranks report its effects.
                self._dismiss_rank()
                if self._child:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        self._child.wait(_POLL_SECONDS)
        elif self._child and exited:
            self._channel.send(event="exited", code=self._child.returncode)
            self._child = None
        return launcher in readable

    def _dismiss_rank(self) -> None:
        if self._rank_channel:
            self._rank_channel.close()
            self._rank_channel = None

    def _signal(self, child: subprocess.Popen[bytes], number: int) -> None:
        for relay in self._relays:
            relay.allow_last_words()
        processes.signal_group(child.pid, number)

    def _terminate(self, *signal_and_frame: object) -> None:
        self._terminated = True

    def _prepare(self, command: Message) -> None:
        self._program = Program(**command["program"])
        if cause := self._program.why_not_runnable():
            raise ValueError(cause)
        self._environment[SECRET_VARIABLE] = command["secret"]
        # Or a set of strings, such as a vocabulary, would have another order on each rank.
        self._defaults["PYTHONHASHSEED"] = str(command["hash_seed"])
        self._replaces_servers = command["replace_servers"]
        if command["key"]:
            key = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()), "job.key")
            key.touch(0o600)
            key.write_text(command["key"])
            self._environment[KEY_VARIABLE] = str(key)
            for _ in range(command["servers"]):
                server = start_server(self._address, key, command["settings"])
                self._servers.append(self._cleanup.enter_context(server))
        with socket.socket() as probe:
            probe.bind(("", 0))
            port = probe.getsockname()[1]
        addresses = [address for server in self._servers for address in server.addresses]
        self._channel.send(event="ready", servers=addresses, address=self._address, port=port)

    def _start(self, variables: dict[str, str]) -> None:
        share = get_num_threads() // int(self._environment["LOCAL_WORLD_SIZE"])
        defaults = self._defaults | {"OMP_NUM_THREADS": str(max(share, 1))}
        if interface := interface_with(self._address):
            # PyTorch would use the address of this host's name, which Debian sets to 127.0.1.1.
            defaults |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"], interface)
        processes.adopt_orphans()
        own_end, ranks_end = socket.socketpair()
        self._child = child = subprocess.Popen(
            self._program.command(ranks_end.fileno()),
            cwd=self._program.folder,
            env=defaults
            | with_user_variables(self._program.variables)
            | self._environment
            | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[ranks_end.fileno()],
            process_group=0,
            preexec_fn=processes.die_with_parent,
        )
        ranks_end.close()
        self._rank_channel = Channel(own_end)
        for stream, pipe in enumerate([child.stdout, child.stderr]):
            assert pipe
            self._relays.append(Relay(stream, pipe, self._channel))
            self._cleanup.callback(self._relays[-1].close)
        self._cleanup.callback(self._stop_rank, child)

    def _stop_rank(self, child: subprocess.Popen[bytes]) -> None:
        if not self._script_finished:  # Otherwise it exits by itself once it is dismissed.
            self._signal(child, signal.SIGTERM)
        self._dismiss_rank()
        # After its own SIGTERM, Open MPI gives this process little time.
        deadline = time.monotonic() + (_POLL_SECONDS if self._terminated else _GRACE_SECONDS)
        while self._child and time.monotonic() < deadline:
            self._watch_rank()
        processes.signal_group(child.pid, signal.SIGKILL)
        child.wait()
        processes.kill_children(excluding=[server.pid for server in self._servers])

    def _end(self) -> None:
        try:
            self._cleanup.close()
        except (ServerError, TimeoutError) as error:  # A server's last checkpoint has failed.
            self._channel.send(event="refused", cause=str(error))
        self._channel.send(event="ended")


def main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A rank must not inherit SIG_IGN.
    try:
        launcher, address = call_launcher(
            rank=int(os.environ["OMPI_COMM_WORLD_RANK"]),
            size=int(os.environ["OMPI_COMM_WORLD_SIZE"]),
            host=socket.gethostname(),
            name=os.environ.pop(HOST_VARIABLE, None) or os.environ.get("SLURMD_NODENAME"),
        )
    except ConnectionError as error:
        sys.exit(f"{socket.gethostname()} {error}")
    mpi_ancestors = processes.mpi_ancestors()
    try:
        with contextlib.ExitStack() as cleanup:
            Supervisor(launcher, address, cleanup).serve()
    except EOFError:
        processes.end_ancestors(mpi_ancestors[:1])
    except OSError:  # The link is dead, so nobody is using the SSH session that came over it.
        processes.end_ancestors(mpi_ancestors)


if __name__ == "__main__":
    main()
