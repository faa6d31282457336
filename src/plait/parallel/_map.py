import contextvars
import itertools
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from plait import _core, memory
from plait._base import describe, whole_number
from plait.engine import Graph
from plait.engine.internal import Stream, example_stream, graph_stream
from plait.parallel._batch import Stopped, run_batch

_Example = TypeVar("_Example")
_Result = TypeVar("_Result")

_MOST_THREADS = 1024


def map(
    function: Callable[[_Example], _Result],
    examples: Iterable[_Example],
    *,
    batch: int = 64,
    threads: int = 1,
    train: bool = False,
    grad: bool = False,
    seed: int | None = None,
    pool: memory.Pool | None = None,
) -> list[_Result]:
    """`[function(example) for example in examples]`, batched even if `function` reads values.

    Each batch runs in one graph. An example that reads a value waits until the others of its batch
    have read too, or finished, so it must not hold a lock across a read.

    An exception stops the rest, and is raised with a note that names its example.

    Args:
        batch: How many examples share a graph.
        threads: How many batches run at once.
        train, grad, seed, pool: As for `Graph`. Each example draws the same random numbers,
            whatever `batch` and `threads` are.
    """
    if not callable(function):
        raise TypeError(f"[map] expected a function, got {describe(function)}")
    try:
        numbered = enumerate(examples)
    except TypeError as error:
        raise TypeError(f"[map] expected a list of examples, got {describe(examples)}") from error
    size = whole_number("map", "a batch size", batch, least=1)
    threads = whole_number("map", "a number of threads", threads, least=1)
    if threads > _MOST_THREADS:
        raise ValueError(f"[map] expected at most {_MOST_THREADS} threads, got {threads}")
    stream, source_lock = _stream(seed), threading.Lock()
    context, stop = contextvars.copy_context(), threading.Event()
    results: dict[int, list[_Result]] = {}
    errors: list[BaseException] = []

    def work() -> None:
        try:
            while not stop.is_set():
                with source_lock:
                    members = list(itertools.islice(numbered, size))
                if not members:
                    return
                # Examples have their own random streams. An unseeded graph would use up a graph
                # number, and so change the random numbers of later graphs.
                graph = Graph(train=train, grad=grad, seed=0, pool=pool)
                results[members[0][0]] = run_batch(function, members, graph, stream, context, stop)
        except Stopped:
            pass
        except BaseException as error:
            errors.append(error)
            stop.set()

    _run_on_threads(work, threads, stop)
    if errors:
        try:
            raise next((e for e in errors if not isinstance(e, Exception)), errors[0])
        finally:
            errors.clear()  # This breaks a reference cycle that would keep the graph alive.
    return [result for first in sorted(results) for result in results[first]]


def _stream(seed: int | None) -> Stream:
    if seed is not None:
        return graph_stream(whole_number("map", "a seed", seed))
    outer = example_stream.get()
    if outer is not None and outer[1] == _core.thread_number():
        return outer[0].next_child()
    return graph_stream(None)


def _run_on_threads(work: Callable[[], None], count: int, stop: threading.Event) -> None:
    """Run `work` on `count` threads. The caller is one of them, so that Ctrl-C reaches it."""
    if count == 1:
        return work()
    # Ctrl-C inside `start` or `join` loses track of a thread. So helpers do nothing until all have
    # started, and the wait is for an event.
    all_started = threading.Event()
    helpers: dict[threading.Thread, threading.Event] = {}

    def assist(finished: threading.Event) -> None:
        all_started.wait()
        work()
        finished.set()

    try:
        for number in range(1, count):
            finished = threading.Event()
            helper = threading.Thread(target=assist, args=[finished], name=f"plait.map-{number}")
            helper.start()
            helpers[helper] = finished
        all_started.set()
        work()
        for finished in helpers.values():
            finished.wait()
    finally:
        stop.set()
        all_started.set()
        for helper in helpers:
            helper.join()
