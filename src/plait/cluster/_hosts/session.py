"""One login to a host, through which the functions of `remote/` are called."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import json
import resource
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import IO, Any, TypeVar, TypeVarTuple, cast

from plait.cluster._hosts import ssh
from plait.cluster._hosts.file import Cluster
from plait.cluster._hosts.remote import agent, machine

_T = TypeVar("_T")
_Arguments = TypeVarTuple("_Arguments")

NO_PYTHON = "this host has no python3"
_MARK = "plait-reply:"
_START = "import json; exec(json.loads(input()))"
# The system's Python comes first: the cluster's may be missing, broken, or on a dead mount.
_IN_ANY_PYTHON = (
    'for python in python3 "$2"; do "$python" -I -c "import sys; assert sys.version_info > (3, 8)"'
    f' 2>/dev/null && exec "$python" -I -B -c "$1"; done; echo {NO_PYTHON} of 3.8 or later >&2'
)


class HostError(Exception):
    """Something failed on a host. `full_text` has its output, and `str` the last line of it."""

    def __init__(self, full_text: str) -> None:
        super().__init__(ssh.last_line(full_text))
        self.full_text = full_text


class Session:
    def __init__(self, command: Sequence[str], seconds_to_start: float | None = 30) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._lock, self._ids = threading.Lock(), itertools.count(1)
        self._sent_modules: set[str] = set()
        self._disconnect_reason: str | None = None
        started: Future[Any] = Future()
        self._waiting = {0: started}
        threading.Thread(target=self._read_replies, daemon=True).start()
        try:
            self._send(f"{_source(agent.__name__)}\nserve({_MARK!r})")
            _result(started, seconds_to_start)
        except BaseException:
            self._process.kill()
            self.close()
            raise

    def call(
        self, function: Callable[[*_Arguments], _T], *arguments: *_Arguments, seconds: float = 30
    ) -> _T:
        reply: Future[_T] = Future()
        module, number = function.__module__, next(self._ids)
        request = {
            "id": number,
            "module": module,
            "function": function.__name__,
            "arguments": arguments,
        }
        self._waiting[number] = reply
        if self._disconnect_reason is not None:
            raise HostError(self._disconnect_reason)
        with self._lock:
            if module not in self._sent_modules:
                self._sent_modules.add(module)
                request["source"] = _source(module)
            self._send(request)
        return _result(reply, seconds)

    def call_in(
        self,
        python: str,
        function: Callable[[*_Arguments], _T],
        *arguments: *_Arguments,
        seconds: float = 60,
    ) -> _T:
        """Call it in a fresh process of another Python."""
        call = f"{function.__name__}(*json.loads({json.dumps(arguments)!r}))"
        program = (
            f"{_source(function.__module__)}\nimport json\n"
            f"print('\\n' + {_MARK!r} + json.dumps({call}))"
        )
        # As for a script elsewhere, nothing is imported from the home folder.
        start = "import sys; sys.path[:] = filter(None, sys.path); exec(sys.stdin.read())"
        output = self.run([python, "-c", start], program, seconds)
        if _MARK not in output:
            raise HostError(f"{python} does not answer as Python does")
        return cast(_T, json.loads(output.rpartition(_MARK)[2].partition("\n")[0]))

    def run(self, argv: Sequence[str], text: str = "", seconds: float = 60) -> str:
        return self.call(machine.run, list(argv), text, seconds, seconds=seconds + 10)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._requests.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._process.kill()
        self._process.wait()

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError, ValueError):  # `_read_replies` says why it has ended.
            self._requests.write(json.dumps(message).encode() + b"\n")
            self._requests.flush()

    def _read_replies(self) -> None:
        with cast(IO[bytes], self._process.stdout) as lines, self._errors:
            for line in lines:
                if line.startswith(_MARK.encode()) and line.endswith(b"\n"):
                    reply = json.loads(line[len(_MARK) :])
                    waiting = self._waiting.pop(reply["id"])
                    if "error" in reply:
                        waiting.set_exception(HostError(reply["error"]))
                    else:
                        waiting.set_result(reply["result"])
            self._errors.seek(0)
            full_text = self._errors.read().decode(errors="replace").strip()
        self._disconnect_reason = full_text or "the connection closed"
        for waiting in self._waiting.copy().values():
            waiting.set_exception(HostError(self._disconnect_reason))


class Sessions:
    """A session with each host that lets the user in, as a context manager."""

    def __init__(self, cluster: Cluster) -> None:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):  # Each session keeps three files open.
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self.cluster = cluster
        self._open, self.refused = self.each(self._log_in, cluster.names)

    def __enter__(self) -> "Sessions":
        return self

    def __exit__(self, *_: object) -> None:
        ssh.on_each(self._open, lambda host: self[host].close())

    def __getitem__(self, host: str) -> Session:
        return self._open[host]

    def __iter__(self) -> Iterator[str]:
        return (host for host in self.cluster.names if host in self._open)

    def log_in_asking(self, host: str) -> None:
        """Try a refused host again, and let ssh ask for a password or about the host's key."""
        try:
            self._open[host] = self._log_in(host, may_ask=True)
            del self.refused[host]
        except HostError as error:
            self.refused[host] = error

    def drop_lost_hosts(self) -> None:
        """Move the hosts that no longer answer to `refused`."""
        _, lost = self.each(lambda host: self[host].call(machine.describe))
        for host, error in lost.items():
            self._open.pop(host).close()
            self.refused[host] = error

    def each(
        self, function: Callable[[str], _T], hosts: Iterable[str] | None = None
    ) -> tuple[dict[str, _T], dict[str, HostError]]:
        """Call `function` for all hosts at once. Returns the results, and the failures."""

        def attempt(host: str) -> _T | HostError:
            try:
                return function(host)
            except HostError as error:
                return error

        outcomes = ssh.on_each(self if hosts is None else hosts, attempt).items()
        return (
            {host: outcome for host, outcome in outcomes if not isinstance(outcome, HostError)},
            {host: outcome for host, outcome in outcomes if isinstance(outcome, HostError)},
        )

    def _log_in(self, host: str, may_ask: bool = False) -> Session:
        argv = ["sh", "-c", _IN_ANY_PYTHON, "sh", _START, self.cluster.python]
        command = ssh.remote_command(without_updates(self.cluster), host, argv, may_ask=may_ask)
        with ssh.turn_to_log_in(self.cluster, host):
            return Session(command, None if may_ask else 30)


def local_session() -> Session:
    return Session([sys.executable, "-I", "-B", "-c", _START])


def without_updates(cluster: Cluster, *options: str) -> Cluster:
    """The cluster, with logins that leave known_hosts as it is."""
    options = ("UpdateHostKeys=no", *options, *cluster.ssh_options)
    return dataclasses.replace(cluster, ssh_options=options)


def _result(reply: Future[_T], seconds: float | None) -> _T:
    try:
        return reply.result(seconds)
    except TimeoutError:
        raise HostError(f"no answer in {seconds:g} s") from None


@functools.cache
def _source(module: str) -> str:
    return inspect.getsource(sys.modules[module])
