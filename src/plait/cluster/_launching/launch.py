"""One run of a job, from `mpirun`'s start to the last keeper's end."""

import contextlib
import dataclasses
import enum
import os
import queue
import re
import secrets
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import IO, Any, NamedTuple

from plait.cluster._hosts.mpirun import end_mpirun, mpirun
from plait.cluster._launching.channel import JOB_VARIABLE, SILENCE_SECONDS, Channel, Message
from plait.cluster._launching.placement import Placement
from plait.cluster._launching.program import Program
from plait.cluster._training.servers import ADDRESSES_VARIABLE, fresh_key

_TICK = 0.05
_START_SECONDS = 60
_INTERRUPT_SECONDS = 20  # For scripts to save.
_FAILED_END_SECONDS = 10
_END_SECONDS = 150  # For servers to write a last checkpoint.
_LABEL = re.compile(rb"\[\d+\] ")
_LOST = 255  # As ssh exits.


@dataclasses.dataclass(frozen=True)
class Job:
    program: Program
    placement: Placement
    servers: int = 0
    server_settings: dict[str, Any] = dataclasses.field(default_factory=dict)


class Outcome(NamedTuple):
    code: int
    causes: list[str]
    started: bool  # Whether any rank's script was started.
    interrupted: bool


@dataclasses.dataclass
class _Member:
    channel: Channel
    host: str
    ready: Message | None = None
    orderly: bool = False
    exited: bool = False
    gone: bool = False


class _Evidence(enum.IntEnum):
    """That a rank's end is the job's failure."""

    IF_OTHERS_HANG = enum.auto()
    LIKELY = enum.auto()  # But MPI may have aborted it, for the loss of another.
    CERTAIN = enum.auto()


# How long the job goes on: for the others to end, for the true cause, or for the script to exit.
_PATIENCE = {_Evidence.IF_OTHERS_HANG: 15, _Evidence.LIKELY: 2, _Evidence.CERTAIN: 6}


class _Culprit(NamedTuple):
    member: _Member
    code: int
    cause: str
    evidence: _Evidence


class Launch:
    """`signals` gets the user's. The first is passed to the ranks, and a second ends them."""

    def __init__(self, job: Job, restart: int, signals: queue.SimpleQueue[int]) -> None:
        self._job, self._restart, self._signals = job, restart, signals
        self._size = job.placement.size
        self._token = secrets.token_hex(16)
        self._selector = selectors.DefaultSelector()
        self._members: dict[int, _Member] = {}
        self._code, self._causes = 0, dict[str, None]()
        self._started = self._ending = False
        self._culprit: _Culprit | None = None
        self._signal: int | None = None
        self._deadline = 0.0
        self._remarks: list[str] = []  # mpirun's own.

    def run(self) -> Outcome:
        placement = self._job.placement
        keeper = [placement.python, "-P", "-m", "plait.cluster._launching.supervisor"]
        with (
            self._selector,
            socket.create_server((placement.address, 0), backlog=self._size + 128) as listener,
        ):
            job = f"{placement.address} {listener.getsockname()[1]} {self._token}"
            with (
                mpirun(placement.cluster, self._size, keeper, {JOB_VARIABLE: job}) as process,
                self._relaying(process),
            ):
                try:
                    self._conduct(listener, process)
                finally:
                    for key in list(self._selector.get_map().values()):
                        self._drop(key.fileobj)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0 if self._code == _LOST else 3)
        return Outcome(self._code, list(self._causes), self._started, bool(self._signal))

    def _conduct(self, listener: socket.socket, process: subprocess.Popen[bytes]) -> None:
        members = self._members.values()
        self._selector.register(listener, selectors.EVENT_READ, lambda: self._accept(listener))
        self._wait(lambda: len(members) == self._size or process.poll() is not None, _START_SECONDS)
        self._drop(listener)
        if len(members) < self._size and not self._code:
            self._explain_failed_start(process)
        if not self._code and not self._culprit:
            self._prepare()
            self._wait(lambda: all(member.ready or member.gone for member in members))
        if not self._code and not self._culprit:
            self._start()
            self._wait(self._run_is_over)
        if (culprit := self._culprit) and not self._code:
            hanging = not all(member.exited for member in members)
            if hanging or culprit.evidence > _Evidence.IF_OTHERS_HANG:
                self._fail(culprit.code, culprit.cause)
        self._ending = True
        self._tell_all(order="end")
        patience = _FAILED_END_SECONDS if self._code and not self._signal else _END_SECONDS
        self._wait(lambda: all(member.gone for member in members), patience)

    def _wait(self, done: Callable[[], bool], seconds: float = float("inf")) -> None:
        """Until `done`, or time is up, or a failure or the user cuts it short."""
        self._deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < self._deadline:
            for key, _ in self._selector.select(_TICK):
                key.data()
            if not self._signals.empty():
                self._interrupt(self._signals.get())

    def _interrupt(self, number: int) -> None:
        self._deadline = 0
        if self._signal is None:
            self._signal, self._code = number, 128 + number
            self._causes[f"stopped by {signal.Signals(number).name}"] = None
            if self._started:
                passed_on = number if number == signal.SIGINT else signal.SIGTERM
                self._tell_all(order="signal", number=passed_on)
                self._deadline = time.monotonic() + _INTERRUPT_SECONDS

    def _fail(self, code: int, cause: str) -> None:
        self._code = self._code or code
        self._causes[cause] = None
        if not self._ending:  # The moment more lets other hosts report the same.
            self._deadline = min(self._deadline, time.monotonic() + (0 if self._started else 1))

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(ConnectionError):
            connection, (address, _) = listener.accept()
            channel = Channel(connection)
            self._selector.register(
                channel, selectors.EVENT_READ, lambda: self._greet(channel, address)
            )

    def _greet(self, channel: Channel, address: str) -> None:
        try:
            messages = channel.receive()
        except (EOFError, OSError):
            return self._drop(channel)
        for hello in messages[:1]:
            if not secrets.compare_digest(ascii(hello.get("token")), ascii(self._token)):
                return self._drop(channel)
            rank, host = hello["rank"], hello["host"]
            host += "" if address.startswith("127.") else f" ({address})"
            if hello["size"] != self._size or rank in self._members:
                self._fail(
                    1, f"expected a world of {self._size} ranks, got {hello['size']} on {host}"
                )
                return self._drop(channel)
            self._members[rank] = _Member(channel, host)
            self._selector.modify(channel, selectors.EVENT_READ, lambda rank=rank: self._hear(rank))

    def _hear(self, rank: int) -> None:
        member = self._members[rank]
        try:
            for message in member.channel.receive():
                self._note(rank, member, message)
        except EOFError:
            member.gone = True
            self._suspect(rank, 1, "was ended from outside, with its keeper", _Evidence.LIKELY)
        except OSError:
            member.gone = True
            silence = f"no answer to {socket.gethostname()} for {SILENCE_SECONDS} s"
            self._fail(_LOST, f"lost the link to {member.host}: {silence}")
        if member.gone:
            self._drop(member.channel)

    def _note(self, rank: int, member: _Member, message: Message) -> None:
        match message["event"]:
            case "ready":
                member.ready = message
            case "refused":
                self._fail(1, f"{member.host}: {message['cause']}")
            case "server died" if not self._code:
                self._fail(1, f"a parameter server on {member.host} died")
            case "leaving":
                member.orderly, code = True, message["code"]
                if code:
                    self._suspect(rank, code, f"exited with code {code}", _Evidence.CERTAIN)
            case "exited":
                member.exited, code = True, message["code"]
                if code > 0:
                    self._suspect(rank, code, f"exited with code {code}", _Evidence.LIKELY)
                elif code < 0:
                    self._suspect(rank, 128 - code, _killed_by(-code), _Evidence.CERTAIN)
                elif not member.orderly:
                    how = "left by os._exit or exec, without waiting for the others"
                    self._suspect(rank, 1, how, _Evidence.IF_OTHERS_HANG)
            case "ended":
                member.gone = True

    def _suspect(self, rank: int, code: int, how: str, evidence: _Evidence) -> None:
        member, old = self._members[rank], self._culprit
        new = _Culprit(member, code, f"rank {rank} on {member.host} {how}", evidence)
        if old and {old.evidence, evidence} == {_Evidence.IF_OTHERS_HANG, _Evidence.LIKELY}:
            unannounced = old if old.evidence < evidence else new  # It got the other aborted.
            new = unannounced._replace(evidence=_Evidence.CERTAIN)
        if not (self._code or self._ending or (old and old.evidence >= new.evidence)):
            self._culprit, self._deadline = new, time.monotonic() + _PATIENCE[new.evidence]

    def _run_is_over(self) -> bool:
        awaited = list(self._members.values())
        if self._culprit and self._culprit.evidence is _Evidence.CERTAIN:
            awaited = [self._culprit.member]
        return all(member.exited or member.gone for member in awaited)

    def _prepare(self) -> None:
        job = self._job
        # Servers go round the hosts, and each is kept with its host's first rank.
        firsts: dict[str, int] = {}
        for rank in range(self._size):
            firsts.setdefault(self._members[rank].host, rank)
        keepers = [list(firsts.values())[number % len(firsts)] for number in range(job.servers)]
        orders = {
            "program": dataclasses.asdict(job.program),
            "key": fresh_key() if job.servers else None,
            "settings": job.server_settings | {"num_gradient_servers": self._size},
        }
        for rank, member in self._members.items():
            member.channel.send(order="prepare", servers=keepers.count(rank), **orders)

    def _start(self) -> None:
        replies = [self._members[rank].ready or {} for rank in range(self._size)]
        variables = {
            "MASTER_ADDR": replies[0]["address"],
            "MASTER_PORT": str(replies[0]["port"]),
            "PLAIT_RESTART": str(self._restart),
            ADDRESSES_VARIABLE: ",".join(address for r in replies for address in r["servers"]),
        }
        self._started = True
        self._tell_all(order="start", variables=variables)

    def _explain_failed_start(self, process: subprocess.Popen[bytes]) -> None:
        placement, code = self._job.placement, process.poll()
        ended = code is not None or self._culprit
        how = "before mpirun gave up" if ended else f"in {_START_SECONDS} s"
        present = sorted({member.host for member in self._members.values()})
        count = f"{len(self._members)} of {self._size} ranks started {how}"
        count += f", on {', '.join(present)}" if present else ""
        for cause in placement.diagnose() or [count, *self._remarks[-20:]]:
            self._fail(code if code and code > 0 else 1, cause)
        if placement.cluster:
            self._fail(1, f"`plait cluster check {placement.cluster.path}` says what to mend")

    def _tell_all(self, **order: Any) -> None:
        for member in self._members.values():
            if not member.gone:
                member.channel.send(**order)

    def _drop(self, connection: Any) -> None:
        self._selector.unregister(connection)
        connection.close()

    @contextlib.contextmanager
    def _relaying(self, process: subprocess.Popen[bytes]) -> Iterator[None]:
        """On threads, so that a slow reader of the output holds up neither the watch nor mpirun."""
        assert process.stdout and process.stderr
        with ThreadPoolExecutor(1) as writer, ThreadPoolExecutor(2) as readers:
            readers.submit(self._relay, process.stdout, sys.stdout.fileno(), writer)
            readers.submit(self._relay, process.stderr, sys.stderr.fileno(), writer)
            try:
                yield
            finally:
                end_mpirun(process)

    def _relay(self, pipe: IO[bytes], descriptor: int, writer: Executor) -> None:
        for line in pipe:
            if _LABEL.match(line):
                writer.submit(self._write, descriptor, line)
            elif remark := line.decode(errors="replace").strip("-\0 \r\n"):
                self._remarks.append(remark)

    def _write(self, descriptor: int, line: bytes) -> None:
        try:
            while line:
                line = line[os.write(descriptor, line) :]
        except OSError:  # As in `plait run ... | head`.
            self._signals.put(signal.SIGPIPE)
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)


def _killed_by(number: int) -> str:
    names = {member.value: member.name for member in signal.Signals}
    hint = ", perhaps for lack of memory" if number == signal.SIGKILL else ""
    return f"was killed by {names.get(number, f'signal {number}')}{hint}"
