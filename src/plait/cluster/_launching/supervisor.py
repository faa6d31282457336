"""The process that `mpirun` starts for each rank.

It runs the rank as its child, labels the rank's output, and reports its exit to the launcher. The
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
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from plait._base import RANK_VARIABLE, SIZE_VARIABLE
from plait.cluster._launching import processes
from plait.cluster._launching.channel import JOB_VARIABLE, TIMEOUT_SECONDS, Channel, Message
from plait.cluster._launching.program import Program
from plait.cluster._training.servers import KEY_VARIABLE, start_server
from plait.pserver import Server, ServerError

_LONGEST_LINE = 1 << 16
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 3


class Supervisor:
    def __init__(self, connection: socket.socket, cleanup: contextlib.ExitStack) -> None:
        self._address = connection.getsockname()[0]
        self._channel, self._cleanup = Channel(connection), cleanup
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
        self._child: subprocess.Popen[bytes] | None = None
        self._program: Program
        self._exit_pipes: list[int] = []  # At most one: the running rank announces its exit on it.
        self._terminated = False
        signal.signal(signal.SIGTERM, self._terminate)

    def serve(self, token: str) -> None:
        """Carry out the launcher's commands until "end". Raises if the connection is lost."""
        rank, size = int(self._environment["RANK"]), int(self._environment["WORLD_SIZE"])
        self._channel.send(token=token, rank=rank, size=size, host=socket.gethostname())
        for command in self._commands():
            try:
                match command["command"]:
                    case "prepare":
                        self._prepare(command)
                    case "start":
                        self._start(command["variables"])
                    case "signal" if self._child:
                        processes.signal_group(self._child.pid, command["number"])
                    case "end":
                        return self._end()
            except (OSError, ValueError, ServerError) as error:
                self._channel.send(event="refused", cause=str(error))

    def _commands(self) -> Iterator[Message]:
        while not self._terminated:
            watched: list[Channel | int] = [self._channel, *self._exit_pipes]
            readable, _, _ = select.select(watched, [], [], _POLL_SECONDS)
            self._watch_rank(any(exit_pipe in readable for exit_pipe in self._exit_pipes))
            if self._channel in readable:
                yield from self._channel.receive()
            for server in [server for server in self._servers if not server.running]:
                self._servers.remove(server)
                self._channel.send(event="server died")

    def _watch_rank(self, pipe_is_readable: bool) -> None:
        if self._child is None:
            return
        if pipe_is_readable:
            with open(self._exit_pipes.pop(), "rb", buffering=0) as exit_pipe:
                code = exit_pipe.read(1)
            if code:
                self._channel.send(event="leaving", code=code[0])
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(_POLL_SECONDS)
        if self._child.poll() is not None:
            if self._exit_pipes and select.select(self._exit_pipes, [], [], 0)[0]:
                return self._watch_rank(pipe_is_readable=True)
            self._channel.send(event="exited", code=self._child.returncode)
            self._child, self._exit_pipes = None, []

    def _terminate(self, *signal_and_frame: object) -> None:
        self._terminated = True

    def _prepare(self, command: Message) -> None:
        self._program = Program(**command["program"])
        if cause := self._program.why_not_runnable():
            raise ValueError(cause)
        if command["key"]:
            key = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()), "job.key")
            key.touch(0o600)
            key.write_text(command["key"])
            self._environment[KEY_VARIABLE] = str(key)
            for _ in range(command["servers"]):
                server = start_server(self._address, key, command["settings"])
                self._servers.append(self._cleanup.enter_context(server))
        with socket.create_server(("", 0)) as probe:
            port = probe.getsockname()[1]
        addresses = [address for server in self._servers for address in server.addresses]
        self._channel.send(event="ready", servers=addresses, address=self._address, port=port)

    def _start(self, variables: dict[str, str]) -> None:
        share = processes.cores() // int(self._environment["LOCAL_WORLD_SIZE"])
        defaults = {"OMP_NUM_THREADS": str(max(share, 1))}
        processes.adopt_orphans()
        listening, exit_pipe = os.pipe()
        self._child = child = subprocess.Popen(
            self._program.command(exit_pipe),
            cwd=self._program.folder,
            env=defaults
            | dict(os.environ)
            | self._program.variables
            | self._environment
            | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[exit_pipe],
            process_group=0,
            preexec_fn=processes.die_with_parent,
        )
        os.close(exit_pipe)
        self._exit_pipes.append(listening)
        label = f"[{self._environment['RANK']}] ".encode()
        for pipe, target in [(child.stdout, sys.stdout.buffer), (child.stderr, sys.stderr.buffer)]:
            relay = threading.Thread(target=_relay, args=[pipe, label, target], daemon=True)
            relay.start()
            self._cleanup.callback(relay.join, _GRACE_SECONDS)
        self._cleanup.callback(self._stop_rank, child)

    def _stop_rank(self, child: subprocess.Popen[bytes]) -> None:
        self._watch_rank(pipe_is_readable=False)
        processes.signal_group(child.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            # After its own SIGTERM, Open MPI gives this process little time.
            child.wait(_POLL_SECONDS if self._terminated else _GRACE_SECONDS)
        processes.signal_group(child.pid, signal.SIGKILL)
        child.wait()
        processes.kill_children(excluding=[server.pid for server in self._servers])

    def _end(self) -> None:
        try:
            self._cleanup.close()
        except (ServerError, TimeoutError) as error:  # A server's last checkpoint has failed.
            self._channel.send(event="refused", cause=str(error))
        self._channel.send(event="ended")


def _relay(pipe: IO[bytes], label: bytes, target: IO[bytes]) -> None:
    # This uses its own file object: at exit, Python would wait for the lock of a blocked stdout.
    with contextlib.suppress(OSError), open(target.fileno(), "wb", closefd=False) as output:
        while line := pipe.readline(_LONGEST_LINE):
            output.write(label + line.removesuffix(b"\n") + b"\n")
            output.flush()


def main() -> None:
    address, port, token = os.environ.pop(JOB_VARIABLE).split()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A rank must not inherit SIG_IGN.
    try:
        connection = socket.create_connection((address, int(port)), TIMEOUT_SECONDS)
    except OSError as error:
        sys.exit(f"{socket.gethostname()} cannot connect to plait run at {address}: {error}")
    mpi_ancestors = processes.mpi_ancestors()
    try:
        with contextlib.ExitStack() as cleanup:
            Supervisor(connection, cleanup).serve(token)
    except EOFError:
        processes.end_ancestors(mpi_ancestors[:1])
    except OSError:  # The link is dead, so nobody is using the SSH session that came over it.
        processes.end_ancestors(mpi_ancestors)


if __name__ == "__main__":
    main()
