"""One call of `map` or `imap`: it feeds the runners, and puts their results in order."""

import contextlib
import contextvars
import functools
import itertools
import queue
import reprlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from plait import _core
from plait._base import describe, whole_number
from plait.engine.internal import current_example
from plait.parallel._daemons import daemon
from plait.parallel._progress import Progress, reporter
from plait.parallel._runner import (
    Example,
    Runner,
    Stopped,
    Work,
    check_function,
    graph_options,
    graph_to_join,
    release_values,
    stream_for,
    thread_count,
)
from plait.parallel._torch_modes import Modes, current_modes, entered

# How many batches' worth of examples a stream may take beyond the result that is due next.
_BATCHES_AHEAD = 32
_LARGEST_BATCH = 2**32  # More examples than a graph has room for.


class Job:
    """Iterate over `results`, and then call `raise_error`.

    For `imap`, it takes a bounded number of examples ahead of its results, and an error waits for
    the results before it. For `map`, an error stops the job at once.
    """

    def __init__(
        self,
        owner: str,
        function: Callable[[Any], Any],
        examples: Iterable[Any],
        *,
        batch: int,
        threads: int,
        seed: int | None,
        return_exceptions: bool,
        progress: Progress,
        **settings: Any,
    ) -> None:
        options, streaming = graph_options(owner, **settings), owner == "imap"
        check_function(owner, function)
        try:
            self._source = iter(examples)
        except TypeError as error:
            raise TypeError(
                f"[{owner}] expected a list of examples, got {describe(examples)}"
            ) from error
        self._size = min(whole_number(owner, "a batch size", batch, least=1), _LARGEST_BATCH)
        self._threads = thread_count(owner, threads)
        self._reporter = reporter(owner, progress, examples)
        self._owner = owner
        self._return_exceptions, self._streaming = return_exceptions, streaming
        self._context, self._torch_modes = contextvars.copy_context(), Modes(*current_modes())
        joined = None if streaming else graph_to_join(options)
        if joined or self._torch_modes.others:
            self._threads = 1  # One graph takes one thread at a time, and those modes stay on one.
        stream = stream_for(owner, seed)
        outer = current_example()
        followed = outer.graph_to_follow() if outer else None
        self._work = Work(
            function, self._size, self._threads, options, stream, joined, outer, followed
        )
        self._ahead = _BATCHES_AHEAD * self._size * self._threads if streaming else sys.maxsize

        self._source_lock = threading.Lock()
        self._taken = self._given = 0
        self._exhausted = False
        self._results: dict[int, Any] = {}
        self._errors: dict[int, BaseException] = {}  # By the number of the result they replace.
        self._stop = threading.Event()
        # A queue wakes each thread that waits, since Ctrl-C can leave a condition's lock held.
        self._waiting: set[queue.SimpleQueue[None]] = set()

    def results(self) -> Iterator[Any]:
        """The calling thread is one of those that work, so that Ctrl-C reaches it."""
        thread, reported = _core.thread_number(), 0
        with self._reporter as report, self._helpers(), self._runner() as runner:
            while not (self._stop.is_set() or self._is_complete()):
                if not self._run_round(runner):
                    self._wait(lambda: self._given in self._results or self._is_complete())
                while report and reported < self._given + len(self._results):
                    reported += 1
                    report(reported)
                while self._given in self._results and not self._stop.is_set():
                    self._given += 1
                    yield self._results.pop(self._given - 1)
                if _core.thread_number() != thread:
                    raise RuntimeError(
                        f"[{self._owner}] expected one thread to take all the results, got a "
                        "second. A map or imap that reads them needs threads=1; to serve many "
                        "threads, use plait.Batcher"
                    )
                self._notify()

    def raise_error(self) -> None:
        if not self._errors:
            return
        try:
            raise self._errors[min(self._errors, key=self._precedence)]
        finally:
            # This breaks a reference cycle that would keep the graphs alive.
            self._errors.clear()
            self._results.clear()

    def _precedence(self, number: int) -> tuple[bool, int]:
        return isinstance(self._errors[number], Exception), number

    def _is_complete(self) -> bool:
        return self._given in self._errors or (self._exhausted and self._given == self._taken)

    @contextlib.contextmanager
    def _runner(self) -> Iterator[Runner[Example]]:
        runner = Runner(self._work, self._finish, self._stop)
        with contextlib.closing(runner), contextlib.suppress(Stopped):
            yield runner

    def _run_round(self, runner: Runner[Example]) -> bool:
        """Whether there was anything to do."""
        was_running = runner.running > 0
        with runner.own_mode() if self._work.joined else contextlib.nullcontext():
            runner.resume()
            examples = self._take(runner.room)
            runner.start(examples)
        runner.compute()
        return was_running or bool(examples)

    def _take(self, room: int) -> list[Example]:
        if room == 0 or self._exhausted or self._errors:
            return []
        with self._source_lock:
            if self._exhausted or self._taken + room > self._given + self._ahead:
                return []
            first, arguments = self._taken, list[Any]()
            try:
                arguments.extend(itertools.islice(self._source, room))
            except Exception as error:
                self._fail(first + len(arguments), error)
            self._taken += len(arguments)
            self._exhausted = len(arguments) < room
        copy = self._context.copy
        return [Example(number, each, copy()) for number, each in enumerate(arguments, first)]

    def _finish(self, example: Example) -> None:
        number, error = example.number, example.take_error()
        if error is None:
            self._results[number] = example.result
        elif not isinstance(error, Exception):
            self._fail(number, error)
        else:
            error.add_note(f"[{self._owner}] in example {number}: {reprlib.repr(example.argument)}")
            if self._return_exceptions:
                release_values(error)
                self._results[number] = error
            else:
                self._fail(number, error)

    def _fail(self, number: int, error: BaseException) -> None:
        self._errors[number] = error
        if not (self._streaming and isinstance(error, Exception)):
            self._stop.set()

    def _wait(self, is_over: Callable[[], bool]) -> None:
        self._waiting.add(news := queue.SimpleQueue[None]())
        try:
            while not (self._stop.is_set() or is_over()):
                news.get()
        finally:
            self._waiting.discard(news)

    def _notify(self) -> None:
        for news in self._waiting.copy():
            news.put(None)

    def _halt(self) -> None:
        self._stop.set()
        self._notify()

    def _assist(self, all_started: threading.Event) -> None:
        all_started.wait()
        try:
            with entered(self._torch_modes), self._runner() as runner:
                while not self._stop.is_set():
                    worked = self._run_round(runner)
                    self._notify()
                    if worked:
                        continue
                    if self._exhausted or self._errors:
                        return
                    self._wait(lambda: self._taken + self._size <= self._given + self._ahead)
        except BaseException as error:
            self._errors[-1] = error
            self._stop.set()
        finally:
            self._notify()

    @contextlib.contextmanager
    def _helpers(self) -> Iterator[None]:
        # Ctrl-C inside `start` loses track of a thread, so none works until all have started.
        all_started, helpers = threading.Event(), []
        try:
            for number in range(1, self._threads):
                work = functools.partial(self._assist, all_started)
                helper = daemon(f"plait.{self._owner}-{number}", work, self._halt)
                helper.start()
                helpers.append(helper)
            all_started.set()
            yield
        finally:
            self._halt()
            all_started.set()
            for helper in helpers:
                if not sys.is_finalizing() and helper is not threading.current_thread():
                    helper.join()
