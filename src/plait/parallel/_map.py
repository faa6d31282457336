from collections.abc import Callable, Generator, Iterable
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

from plait import memory
from plait.engine.internal import Precision
from plait.parallel._job import Job
from plait.parallel._progress import Progress
from plait.parallel._runner import graph_options

_Example = TypeVar("_Example")
_Result = TypeVar("_Result")


class _Settings(TypedDict, total=False):
    batch: int
    threads: int
    train: bool
    grad: bool
    seed: int | None
    device: str | None
    pool: memory.Pool | None
    precision: Precision
    progress: Progress


@overload
def map(
    function: Callable[[_Example], _Result],
    examples: Iterable[_Example],
    *,
    return_exceptions: Literal[False] = False,
    **settings: Unpack[_Settings],
) -> list[_Result]: ...
@overload
def map(
    function: Callable[[_Example], _Result],
    examples: Iterable[_Example],
    *,
    return_exceptions: bool,
    **settings: Unpack[_Settings],
) -> list[_Result | Exception]: ...
def map(
    function: Callable[[_Example], _Result],
    examples: Iterable[_Example],
    *,
    batch: int = 64,
    threads: int = 1,
    train: bool = False,
    grad: bool = False,
    seed: int | None = None,
    device: str | None = None,
    pool: memory.Pool | None = None,
    precision: Precision = "float32",
    return_exceptions: bool = False,
    progress: Progress = None,
) -> list[Any]:
    """`[function(example) for example in examples]`, batched even if `function` reads values.

    Examples share a graph, so `function` should open none. One that reads a value waits until the
    others have read too, or finished, so it must not hold a lock across a read. When an example
    ends, the next takes its place.

    An exception stops the rest, and is raised with a note that names its example.

    Args:
        batch: How many examples run together. With `grad=True`, they join the current graph if
            that allows gradients. Otherwise each batch has a graph of its own, and only tensors of
            one batch can be combined.
        threads: How many batches run at once.
        train, grad, seed, device, pool, precision: As for `Graph`. Each example draws the same
            random numbers, whatever `batch` and `threads` are.
        return_exceptions: Give an example's exception as its result, and carry on.
        progress: `True` draws a bar on standard error. A function is called, on the calling
            thread, with the number of examples done each time that it rises.
    """
    job = Job(
        "map",
        function,
        examples,
        batch=batch,
        threads=threads,
        seed=seed,
        return_exceptions=return_exceptions,
        progress=progress,
        options=graph_options("map", train, grad, device, pool, precision),
        streaming=False,
    )
    results = list(job.results())
    job.raise_error()
    return results


@overload
def imap(
    function: Callable[[_Example], _Result],
    examples: Iterable[_Example],
    *,
    return_exceptions: Literal[False] = False,
    **settings: Unpack[_Settings],
) -> Generator[_Result, None, None]: ...
@overload
def imap(
    function: Callable[[_Example], _Result],
    examples: Iterable[_Example],
    *,
    return_exceptions: bool,
    **settings: Unpack[_Settings],
) -> Generator[_Result | Exception, None, None]: ...
def imap(
    function: Callable[[_Example], _Result],
    examples: Iterable[_Example],
    *,
    batch: int = 64,
    threads: int = 1,
    train: bool = False,
    grad: bool = False,
    seed: int | None = None,
    device: str | None = None,
    pool: memory.Pool | None = None,
    precision: Precision = "float32",
    return_exceptions: bool = False,
    progress: Progress = None,
) -> Generator[Any, None, None]:
    """As `map`, but it yields the results, in order, and so can read a stream that has no end.

    It takes at most `32 * batch * threads` examples beyond the result that is due next. An
    exception is raised in its turn, after the results before it. Closing the iterator stops the
    examples under way. One thread must take all the results.

    With several threads, the input of `map` or `imap` is read on each in turn, so it cannot be
    another `imap`. Put both steps in one function.
    """
    job = Job(
        "imap",
        function,
        examples,
        batch=batch,
        threads=threads,
        seed=seed,
        return_exceptions=return_exceptions,
        progress=progress,
        options=graph_options("imap", train, grad, device, pool, precision),
        streaming=True,
    )

    def results() -> Generator[Any, None, None]:
        yield from job.results()
        job.raise_error()

    return results()
