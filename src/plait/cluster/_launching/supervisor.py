"""What `mpirun` starts for each rank. It runs the rank, labels its output and reports its end.

The command comes from the launcher as JSON, so no shell ever reads it. If the launcher is lost, the
keeper ends all that the job has on this host.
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
from plait.cluster._launching import processes as _processes
from plait.cluster._launching.channel import JOB_VARIABLE, SILENCE_SECONDS, Channel, Message
from plait.cluster._launching.program import Program
from plait.cluster._training.servers import KEY_VARIABLE, serving
from plait.pserver import Server, ServerError

_LONGEST_LINE = 1 << 16
_TICK = 0.05
_GRACE_SECONDS = 3


class Keeper:
    def __init__(self, connection: socket.socket, cleanup: contextlib.ExitStack) -> None:
        self._address = connection.getsockname()[0]
        self._channel, self._cleanup = Channel(connection), cleanup
        self._place = {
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
        self._alarms: list[int] = []  # The pipe from a rank that runs.
        self._terminated = False
        signal.signal(signal.SIGTERM, self._terminate)

    def serve(self, token: str) -> None:
        """Until it is told to end. Raises as `Channel.receive` does if it is lost."""
        rank, size = int(self._place["RANK"]), int(self._place["WORLD_SIZE"])
        self._channel.send(token=token, rank=rank, size=size, host=socket.gethostname())
        for order in self._orders():
            try:
                match order["order"]:
                    case "prepare":
                        self._prepare(order)
                    case "start":
                        self._start(order["variables"])
                    case "signal" if self._child:
                        _processes.signal_group(self._child.pid, order["number"])
                    case "end":
                        return self._end()
            except (OSError, ValueError, ServerError) as error:
                self._channel.send(event="refused", cause=str(error))

    def _orders(self) -> Iterator[Message]:
        while not self._terminated:
            watched: list[Channel | int] = [self._channel, *self._alarms]
            readable, _, _ = select.select(watched, [], [], _TICK)
            self._watch_rank(any(alarm in readable for alarm in self._alarms))
            if self._channel in readable:
                yield from self._channel.receive()
            for server in [server for server in self._servers if not server.running]:
                self._servers.remove(server)
                self._channel.send(event="server died")

    def _watch_rank(self, alarmed: bool) -> None:
        if self._child is None:
            return
        if alarmed:
            with open(self._alarms.pop(), "rb", buffering=0) as alarm:
                code = alarm.read(1)
            if code:
                self._channel.send(event="leaving", code=code[0])
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(_TICK)
        if self._child.poll() is not None:
            if self._alarms and select.select(self._alarms, [], [], 0)[0]:
                return self._watch_rank(alarmed=True)
            self._channel.send(event="exited", code=self._child.returncode)
            self._child, self._alarms = None, []

    def _terminate(self, *signal_and_frame: object) -> None:
        self._terminated = True

    def _prepare(self, order: Message) -> None:
        self._program = Program(**order["program"])
        if obstacle := self._program.obstacle():
            raise ValueError(obstacle)
        if order["key"]:
            key = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()), "job.key")
            key.touch(0o600)
            key.write_text(order["key"])
            self._place[KEY_VARIABLE] = str(key)
            for _ in range(order["servers"]):
                server = serving(self._address, key, order["settings"])
                self._servers.append(self._cleanup.enter_context(server))
        with socket.create_server(("", 0)) as probe:
            port = probe.getsockname()[1]
        addresses = [address for server in self._servers for address in server.addresses]
        self._channel.send(event="ready", servers=addresses, address=self._address, port=port)

    def _start(self, variables: dict[str, str]) -> None:
        share = _processes.cores() // int(self._place["LOCAL_WORLD_SIZE"])
        defaults = {"OMP_NUM_THREADS": str(max(share, 1))}
        _processes.adopt_orphans()
        listening, alarm = os.pipe()
        self._child = child = subprocess.Popen(
            self._program.command(alarm),
            cwd=self._program.folder,
            env=defaults | dict(os.environ) | self._program.variables | self._place | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[alarm],
            process_group=0,
            preexec_fn=_processes.die_with_parent,
        )
        os.close(alarm)
        self._alarms.append(listening)
        label = f"[{self._place['RANK']}] ".encode()
        for pipe, target in [(child.stdout, sys.stdout.buffer), (child.stderr, sys.stderr.buffer)]:
            relay = threading.Thread(target=_relay, args=[pipe, label, target], daemon=True)
            relay.start()
            self._cleanup.callback(relay.join, _GRACE_SECONDS)
        self._cleanup.callback(self._stop_rank, child)

    def _stop_rank(self, child: subprocess.Popen[bytes]) -> None:
        self._watch_rank(alarmed=False)
        _processes.signal_group(child.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            # After its own SIGTERM, Open MPI gives this process little time.
            child.wait(_TICK if self._terminated else _GRACE_SECONDS)
        _processes.signal_group(child.pid, signal.SIGKILL)
        child.wait()
        _processes.kill_children(sparing=[server.pid for server in self._servers])

    def _end(self) -> None:
        try:
            self._cleanup.close()
        except (ServerError, TimeoutError) as error:  # A last checkpoint has failed.
            self._channel.send(event="refused", cause=str(error))
        self._channel.send(event="ended")


def _relay(pipe: IO[bytes], label: bytes, target: IO[bytes]) -> None:
    # With its own descriptor, since Python's exit would wait for the lock of a blocked stdout.
    with contextlib.suppress(OSError), open(target.fileno(), "wb", closefd=False) as output:
        while line := pipe.readline(_LONGEST_LINE):
            output.write(label + line.removesuffix(b"\n") + b"\n")
            output.flush()


def main() -> None:
    address, port, token = os.environ.pop(JOB_VARIABLE).split()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Or a rank inherits "ignore".
    try:
        connection = socket.create_connection((address, int(port)), SILENCE_SECONDS)
    except OSError as error:
        sys.exit(f"{socket.gethostname()} cannot connect to plait run at {address}: {error}")
    starters = _processes.starters()
    try:
        with contextlib.ExitStack() as cleanup:
            Keeper(connection, cleanup).serve(token)
    except EOFError:
        _processes.end(starters[:1])
    except OSError:  # The link is dead, so nobody is using the SSH session that came over it.
        _processes.end(starters)


if __name__ == "__main__":
    main()
