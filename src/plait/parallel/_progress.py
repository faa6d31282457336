import contextlib
from collections.abc import Callable, Iterator, Sized

from plait._base import describe

Report = Callable[[int], object]
Progress = bool | Report | None


def reporter(
    owner: str, progress: Progress, examples: object
) -> contextlib.AbstractContextManager[Report | None]:
    """A context that gives what to call with the number of examples done, or `None`."""
    if progress is True:
        return _bar(len(examples) if isinstance(examples, Sized) else None)
    if progress is None or progress is False:
        return contextlib.nullcontext()
    if callable(progress):
        return contextlib.nullcontext(progress)
    raise TypeError(f"[{owner}] expected progress of True or a function, got {describe(progress)}")


@contextlib.contextmanager
def _bar(total: int | None) -> Iterator[Report]:
    from rich import console, progress

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    terminal = console.Console(stderr=True)
    with progress.Progress(*columns, console=terminal, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.update(task, completed=done)
