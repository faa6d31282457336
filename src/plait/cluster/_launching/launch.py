"""One run of a job, from `mpirun`'s start to the last supervisor's end."""

import base64
import collections
import contextlib
import dataclasses
import functools
import queue
import secrets
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple

from plait._base import printable
from plait.cluster._hosts.mpirun import end_mpirun, mpirun
from plait.cluster._launching.admission import Admission
from plait.cluster._launching.channel import TIMEOUT_SECONDS, Channel, Message
from plait.cluster._launching.failures import Certainty, Failure, failure_at_exit, likelier_cause
from plait.cluster._launching.output import Output
from plait.cluster._launching.placement import Arrival, Placement
from plait.cluster._launching.program import Program
from plait.cluster._training.outsiders import RESTART_VARIABLE
from plait.cluster._training.servers import ADDRESSES_VARIABLE, OPTIONS_VARIABLE, REPLICAS_VARIABLE
from plait.pserver.internal import new_key

_POLL_SECONDS = 0.05
_START_SECONDS = 60  # And one more for each host, since logins may have to take turns.
_INTERRUPT_SECONDS = 20  # Time for scripts to save after Ctrl-C.
_FAILED_END_SECONDS = 10
_END_SECONDS = 150
_LOST_HOST = 255  # The exit code that ssh also uses for a lost connection.
# How long to wait after a failure: for the other ranks to finish, for a more certain cause to be
# reported, and for the failed script to end, in that order.
_WAIT_SECONDS = {
    Certainty.IF_OTHERS_HANG: 15,
    Certainty.LIKELY: 2,
    Certainty.REPORTED: 6,
    Certainty.KILLED: 0,
}


@dataclasses.dataclass(frozen=True)
class Job:
    program: Program
    placement: Placement
    servers: int = 0
    server_settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    server_replicas: int = 1
    server_options: str = ""  # The names of those that were given.


class Outcome(NamedTuple):
    code: int
    causes: list[str]
    started: bool  # Whether any rank's script was started.
    interrupted: bool


@dataclasses.dataclass
class _Rank:
    """What the launcher knows of one rank and its supervisor."""

    channel: Channel
    host: str
    arrival: Arrival
    ready: Message | None = None
    announced_code: int | None = None
    finished: bool = False  # Its script has ended, with its threads and exit handlers.
    exited: bool = False
    gone: bool = False


class Launch:
    """Starts a job, watches it and ends it.

    The user's signals arrive in `signals`. The first goes to the ranks, and a second ends them.
    """

    def __init__(self, job: Job, restart: int, signals: queue.SimpleQueue[int]) -> None:
        self._job, self._restart, self._signals = job, restart, signals
        self._size = job.placement.size
        self._selector = selectors.DefaultSelector()
        self._ranks: dict[int, _Rank] = {}
        self._code, self._causes = 0, dict[str, None]()
        self._started = self._ending = self._given_up = False
        self._failure: Failure | None = None
        self._signal: int | None = None
        self._deadline = 0.0
        self._servers_lost = 0
        self._start_seconds = _START_SECONDS + len(job.placement.hosts)
        self._mpirun_messages = collections.deque[str](maxlen=20)
        self._output: Output
        self._admission: Admission

    def run(self) -> Outcome:
        placement = self._job.placement
        supervisor = [placement.python, "-P", "-m", "plait.cluster._launching.supervisor"]
        self._admission = Admission(placement.address, self._size, self._selector)
        with (
            self._selector,
            contextlib.closing(self._admission),
            mpirun(
                placement.cluster,
                self._size,
                supervisor,
                self._admission.variables,
                is_local=placement.is_local,
                private=self._job.program.variables,
            ) as process,
            self._collecting_output(process),
        ):
            try:
                self._run_phases(process)
            finally:
                self._admission.close()
                for key in list(self._selector.get_map().values()):
                    self._drop(key.fileobj)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0 if self._code == _LOST_HOST else 3)
        return Outcome(self._code, list(self._causes), self._started, bool(self._signal))

    def _run_phases(self, process: subprocess.Popen[bytes]) -> None:
        members = self._ranks.values()
        self._wait(
            lambda: len(members) == self._size or process.poll() is not None, self._start_seconds
        )
        self._admission.close()
        if len(members) < self._size and not self._code:
            self._explain_failed_start(process)
        elif not self._code:
            for cause in self._job.placement.misplaced([member.arrival for member in members]):
                self._fail(1, cause)
        if not self._code and not self._failure:
            self._prepare()
            self._wait(lambda: all(member.ready or member.gone for member in members))
        if not self._code and not self._failure:
            self._start()
            self._wait(self._run_is_over)
        if (failure := self._failure) and not self._code:
            hanging = not all(member.exited for member in members)
            if hanging or failure.certainty > Certainty.IF_OTHERS_HANG:
                host = self._ranks[failure.rank].host
                self._fail(failure.code, f"rank {failure.rank} on {host} {failure.how}")
        self._ending = True
        self._send_to_all(command="end")
        seconds: float = _FAILED_END_SECONDS if self._code and not self._signal else _END_SECONDS
        if self._job.server_settings.get("checkpoint_dir"):
            seconds = float("inf")  # A server's supervisor gives up if its checkpoint stalls.
        self._wait(lambda: all(member.gone for member in members), seconds)

    def _wait(self, done: Callable[[], bool], seconds: float = float("inf")) -> None:
        """Handle events until `done()`, the deadline, a failure or a signal."""
        self._deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < self._deadline:
            for key, _ in self._selector.select(_POLL_SECONDS):
                key.data()
            for arrival in self._admission.admitted():
                self._welcome(*arrival)
            if not self._signals.empty():
                self._interrupt(self._signals.get())

    def _interrupt(self, number: int) -> None:
        self._deadline = 0
        if self._signal is None:
            self._signal, self._code = number, 128 + number
            self._causes[f"stopped by {signal.Signals(number).name}"] = None
            if self._started:
                passed_on = number if number == signal.SIGINT else signal.SIGTERM
                self._send_to_all(command="signal", number=passed_on)
                self._deadline = time.monotonic() + _INTERRUPT_SECONDS

    def _fail(self, code: int, cause: str) -> None:
        self._code = self._code or code
        self._causes[cause] = None
        if not self._ending:  # Before the start, wait a second for other hosts' errors too.
            self._deadline = min(self._deadline, time.monotonic() + (0 if self._started else 1))

    def _welcome(self, channel: Channel, address: str, hello: Message) -> None:
        rank, host = hello["rank"], hello["host"]
        host += "" if address.startswith("127.") else f" ({address})"
        if hello["size"] != self._size or rank in self._ranks:
            self._fail(1, f"expected a world of {self._size} ranks, got {hello['size']} on {host}")
            return channel.close()
        self._ranks[rank] = _Rank(channel, host, Arrival(hello["name"], host))
        self._selector.register(channel, selectors.EVENT_READ, lambda: self._receive(rank))

    def _receive(self, rank: int) -> None:
        member = self._ranks[rank]
        try:
            for message in member.channel.receive():
                self._handle_event(rank, member, message)
        except EOFError:
            member.gone = True
            self._report(
                Failure(rank, 1, "was ended from outside, with its supervisor", Certainty.LIKELY)
            )
        except OSError:
            member.gone = True
            silence = f"no answer to {socket.gethostname()} for {TIMEOUT_SECONDS} s"
            self._fail(_LOST_HOST, f"lost the link to {member.host}: {silence}")
        if member.gone:
            self._drop(member.channel)

    def _handle_event(self, rank: int, member: _Rank, message: Message) -> None:
        match message["event"]:
            case "ready":
                member.ready = message
            case "refused":
                self._fail(1, f"{member.host}: {message['cause']}")
            case "server replaced":
                self._say(f"a parameter server on {member.host} died, and has been replaced")
            case "server died":
                self._lose_server(f"a parameter server on {member.host} died{message['detail']}")
            case "output":
                stream, data = message["stream"], base64.b64decode(message["data"])
                acknowledge = functools.partial(
                    member.channel.send, command="written", stream=stream
                )
                self._output.add(rank, stream, data, acknowledge)
            case "gave up" if not self._given_up:
                failure = Failure(rank, 1, message["cause"], Certainty.REPORTED)
                self._report(failure, _INTERRUPT_SECONDS)  # Scripts that catch the error can save.
                self._give_up(failure)
            case "finished":
                member.finished = True
            case "leaving":
                member.announced_code = code = message["code"]
                if code:
                    self._report(
                        Failure(rank, code, f"exited with code {code}", Certainty.REPORTED)
                    )
            case "exited":
                member.exited, announced = True, member.announced_code is not None
                if found := failure_at_exit(rank, message["code"], announced):
                    self._report(found)
            case "ended":
                member.gone = True

    def _lose_server(self, cause: str) -> None:
        self._servers_lost += 1
        if self._servers_lost < self._job.server_replicas:
            self._say(f"{cause}; the job goes on with the other copies")
        # A rank may notice a dead server, and give up, before that server's supervisor does.
        elif not self._code or (self._given_up and not self._signal):
            self._fail(1, cause)

    def _say(self, line: str) -> None:
        self._output.say(printable(line))

    def _report(self, failure: Failure, seconds: float | None = None) -> None:
        """Weigh a failure against any earlier one, and allow `seconds` more for the job to end."""
        if self._signal:  # The job does not end at once, so the others must not wait for this rank.
            self._give_up(failure)
        if self._code or self._ending:
            return
        cause = likelier_cause(self._failure, failure)
        if cause != self._failure:
            self._failure = cause
            self._deadline = time.monotonic() + (seconds or _WAIT_SECONDS[cause.certainty])

    def _give_up(self, failure: Failure) -> None:
        """Make every rank raise, as soon as it has to wait for another."""
        if not self._given_up:
            self._given_up = True
            self._send_to_all(command="give up", cause=f"rank {failure.rank} {failure.how}")

    def _run_is_over(self) -> bool:
        awaited, failure = list(self._ranks.values()), self._failure
        failed = self._given_up
        if failure and failure.certainty >= Certainty.REPORTED:
            failed, culprit = True, self._ranks[failure.rank]
            if culprit.announced_code or culprit.exited:
                awaited = [culprit]
        # Once the job has failed, a rank whose script has finished waits to be dismissed.
        return all(m.exited or m.gone or (failed and m.finished) for m in awaited)

    def _prepare(self) -> None:
        job = self._job
        # Servers are assigned to hosts in turn. The supervisor of a host's first rank runs them.
        first_ranks: dict[str, int] = {}
        for rank in range(self._size):
            first_ranks.setdefault(self._ranks[rank].host, rank)
        server_ranks = [
            list(first_ranks.values())[number % len(first_ranks)] for number in range(job.servers)
        ]
        details = {
            "program": dataclasses.asdict(job.program),
            "secret": secrets.token_hex(32),
            "key": new_key() if job.servers else None,
            "replace_servers": job.server_replicas > 1,
            "hash_seed": secrets.randbelow(2**32),
            "settings": job.server_settings | {"num_gradient_servers": self._size},
        }
        for rank, member in self._ranks.items():
            member.channel.send(command="prepare", servers=server_ranks.count(rank), **details)

    def _start(self) -> None:
        replies = [self._ranks[rank].ready or {} for rank in range(self._size)]
        variables = {
            "MASTER_ADDR": replies[0]["address"],
            "MASTER_PORT": str(replies[0]["port"]),
            RESTART_VARIABLE: str(self._restart),
            OPTIONS_VARIABLE: self._job.server_options,
            REPLICAS_VARIABLE: str(self._job.server_replicas),
            ADDRESSES_VARIABLE: ",".join(address for r in replies for address in r["servers"]),
        }
        self._started = True
        self._send_to_all(command="start", variables=variables)

    def _explain_failed_start(self, process: subprocess.Popen[bytes]) -> None:
        placement, code = self._job.placement, process.poll()
        ended = code is not None or self._failure
        how = "before mpirun gave up" if ended else f"in {self._start_seconds} s"
        present = sorted({member.host for member in self._ranks.values()})
        count = f"{len(self._ranks)} of {self._size} ranks started {how}"
        count += f", on {', '.join(present)}" if present else ""
        for cause in placement.diagnose() or [count, *self._mpirun_messages.copy()]:
            self._fail(code if code and code > 0 else 1, cause)
        if placement.cluster:
            self._fail(1, f"`plait cluster check {placement.cluster.path}` says what to fix")

    def _send_to_all(self, **command: Any) -> None:
        for member in self._ranks.values():
            if not member.gone:
                member.channel.send(**command)

    def _drop(self, connection: Any) -> None:
        self._selector.unregister(connection)
        connection.close()

    @contextlib.contextmanager
    def _collecting_output(self, process: subprocess.Popen[bytes]) -> Iterator[None]:
        """The ranks' output is written. That of `mpirun` is kept, to explain a failed start."""
        assert process.stdout and process.stderr
        descriptors = sys.stdout.fileno(), sys.stderr.fileno()
        self._output = Output(descriptors, lambda: self._signals.put(signal.SIGPIPE))
        with ThreadPoolExecutor(2) as readers:
            for pipe in (process.stdout, process.stderr):
                readers.submit(self._keep_messages, pipe)
            try:
                yield
            finally:
                end_mpirun(process)
                self._output.close(give_up=self._interrupted_again)

    def _interrupted_again(self) -> bool:
        """While a stalled reader is all that the launcher waits for, any signal ends the wait."""
        if self._signals.empty():
            return False
        self._interrupt(self._signals.get())
        return True

    def _keep_messages(self, pipe: IO[bytes]) -> None:
        while line := pipe.readline(4096):
            text = self._admission.read_announcements(line.decode(errors="replace"))
            if message := text.strip("-\0 \r\n"):
                self._mpirun_messages.append(message)
