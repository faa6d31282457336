"""The continuous batcher behind `map`, `imap` and `Batcher`.

Each example runs in a greenlet, and records into a graph that it shares with the others. It is
suspended when it reads a value. A round resumes the suspended examples, starts new ones in the
places of those that ended, and computes what all of them recorded.
"""

import contextlib
import gc
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import Context
from typing import Any, Generic, NamedTuple, TypeVar

import greenlet

from plait import _core, memory
from plait._base import calling_frames, describe, device_name, device_number, whole_number
from plait.engine import Graph
from plait.engine.internal import (
    Changes,
    Company,
    Isolation,
    KeyStream,
    Precision,
    check_precision,
    example_stream,
    graph_for,
    graph_stream,
    unfinished,
)
from plait.parallel._holdings import bytes_held_by
from plait.parallel._torch_modes import current_modes

_MOST_THREADS = 1024
# A graph takes this many batches' worth of examples, and then another takes over. That limits
# what only the end of a graph frees, such as the rows that it has fetched from a server.
_BATCHES_PER_GRAPH = 64
# When memory runs out, the example that holds the most takes up to this many turns alone.
_TURNS_ALONE = 64


class Stopped(BaseException):
    """An example has failed, or the user has pressed Ctrl-C."""


class Work(NamedTuple):
    """What all the runners of one call of `map`, or of one `Batcher`, have in common."""

    function: Callable[[Any], Any]
    size: int  # The most examples in one runner's round.
    threads: int
    options: Mapping[str, Any]  # The arguments of each `Graph`.
    stream: KeyStream  # Example number n draws from its nth child.
    joined: Graph | None = None  # The caller's own graph, if all the examples are to use it.
    outer: Isolation | None = None  # The example that has called this `map`, if one has.
    followed: _core.Graph | None = None  # The graph whose version of the weights that one sees.


class Example(Isolation):
    """One call of the function, from its argument to its result or its error."""

    __slots__ = ("cancelled", "context", "done", "error", "number", "result")

    def __init__(self, number: int, argument: Any, context: Context) -> None:
        self.number, self.argument, self.context = number, argument, context
        self.result: Any = None
        self.error: BaseException | None = None
        self.done = False
        self.cancelled = False  # Any thread may set it. The example then stops at its next read.

    def run(self, function: Callable[[Any], Any]) -> None:
        self.result = function(self.argument)

    def wait_for_memory(self) -> None:
        if type(fiber := greenlet.getcurrent()) is _Fiber:
            fiber.runner.is_short_of_memory = True
            wait_for_the_round()

    def _let_earlier_ones_end(self) -> None:
        fiber = greenlet.getcurrent()
        if type(fiber) is _Fiber and fiber.may_wait and current_modes() == fiber.torch_modes:
            fiber.parent.switch(True)

    def _is_first(self) -> bool:
        fiber = greenlet.getcurrent()
        return type(fiber) is not _Fiber or not fiber.runner.earlier_than(self.number)

    def _keep_weights(self) -> Graph:
        keeper = Context().run(Graph, grad=False, seed=0)
        keeper._share_weights_of(self.graph, open=False)
        return keeper

    def take_error(self) -> BaseException | None:
        """The error's traceback leads back here, and that cycle would keep the graph alive."""
        error, self.error = self.error, None
        return error


_Example = TypeVar("_Example", bound=Example)


class _Cohort:
    """The examples that share a graph, and so one version of the weights."""

    def __init__(self, graph: Graph, options: Mapping[str, Any], steps: int) -> None:
        self.graph, self.options, self.steps = graph, options, steps
        self.admitted = self.unfinished = 0


class _Fiber(greenlet.greenlet):  # type: ignore[misc]
    """Runs one example after another, since a new greenlet costs more than a small example."""

    __slots__ = ("cohort", "example", "may_wait", "runner", "torch_modes")


def _run_calls() -> None:
    while True:
        greenlet.getcurrent().parent.switch()()


def wait_for_the_round() -> None:
    """Pause, unless the other examples would see something that this one has changed."""
    # This runs at every read, so it calls as little as it can.
    if type(fiber := greenlet.getcurrent()) is not _Fiber or not fiber.may_wait:
        return
    example = fiber.example
    if example.company.watch.pairs:
        example.end_turn()
    if example.changed is None:
        if current_modes() == fiber.torch_modes:
            own_step, latest = _core.last_own_step(), Changes.latest
            fiber.parent.switch(False)
            if own_step != _core.last_own_step() or latest != Changes.latest:
                example.resumed(own_step, latest)
    elif example.company.is_batched:
        warnings.warn(
            f"[map] an example that has changed {example.changed} is not batched with the others, "
            "which would see it; keep state in local variables, or ask for a batch of 1",
            stacklevel=len(calling_frames()),
        )


class Runner(Generic[_Example]):
    """Batches examples on one thread. A round is `resume`, `start` and then `compute`.

    Args:
        finished: Called with each example as it ends.
        stop: Once it is set, `resume` and `start` raise `Stopped`.
    """

    def __init__(
        self, work: Work, finished: Callable[[_Example], None], stop: threading.Event
    ) -> None:
        self._work, self._size, self._options = work, work.size, work.options
        self._finished, self._stop = finished, stop
        self._thread = _core.thread_number()
        self._company = Company(work.function, work.size, work.threads, work.outer)
        self._cohorts: list[_Cohort] = []
        self._open: _Cohort | None = None  # The one that new examples join.
        self._outer_graph: Graph | None = None
        self._fibers: list[_Fiber] = []
        self._free_fibers: list[_Fiber] = []
        self._active: dict[_Example, _Fiber] = {}  # Those that take turns.
        self._largest: _Example | None = None  # It goes alone, since memory has run out.
        self._turns_alone = 0
        self.is_short_of_memory = False

    @property
    def running(self) -> int:
        return len(self._active)

    @property
    def room(self) -> int:
        """How many examples can start in this round."""
        # A graph with gradients keeps all its values, so it takes one batch and no more.
        is_full = self._active and (self._options["grad"] or self._largest)
        return 0 if is_full else max(self._size - len(self._active), 0)

    @contextlib.contextmanager
    def own_mode(self) -> Iterator[None]:
        """While examples run in the caller's graph, their own `train` applies there."""
        graph = self._work.joined
        assert graph is not None
        before, graph.train = graph.train, self._options["train"]
        try:
            yield
        finally:
            graph.train = before

    def resume(self) -> None:
        """Run each suspended example up to its next read, or to its end."""
        here = greenlet.getcurrent()
        if self._active:
            self._company.watch.refresh()
        if self._fibers and self._fibers[0].parent is not here:
            for fiber in self._fibers:
                fiber.parent = here
        if self._largest is None or self._give_way_to_largest(self._largest):
            self._take_turns(self._due())

    def start(self, examples: Iterable[_Example]) -> None:
        """Run each up to its first read, or to its end. There must be room for them."""
        cohort, torch_modes = None, current_modes()
        for example in examples:
            if self._stop.is_set():
                raise Stopped
            if cohort is None:
                cohort = self._cohort_to_join()
                self._company.watch.refresh()
            cohort.admitted += 1
            cohort.unfinished += 1
            fiber = self._free_fibers.pop() if self._free_fibers else self._new_fiber()
            fiber.example, fiber.cohort, fiber.may_wait = example, cohort, True
            fiber.gr_context, fiber.torch_modes = example.context, torch_modes
            del example.context  # It will lead back to the example, and so would keep its result.
            self._active[example] = fiber
            self._settle(fiber, fiber.switch(self._run_example))
            if example.changed and _core.steps_taken() != cohort.steps:
                cohort = None  # As in a loop, the next example sees this one's step.

    def earlier_than(self, number: int) -> list[_Example]:
        """The suspended examples that have lower numbers."""
        return [example for example in self._active if example.number < number]

    def compute(self) -> None:
        for cohort in self._cohorts:
            if cohort.graph is self._outer_graph:
                wait_for_the_round()
                continue
            cohort.graph._evaluate()
            self.is_short_of_memory |= cohort.graph._take_memory_shortage()
        if self.is_short_of_memory and self._largest is None and self.running > 1:
            held = {each: bytes_held_by(fiber.gr_frame) for each, fiber in self._active.items()}
            self._largest, self._turns_alone = max(held, key=held.__getitem__), 0
        self.is_short_of_memory = False
        self._cohorts = [each for each in self._cohorts if each.unfinished or each is self._open]

    def retire_graph(self) -> None:
        """Give later examples a new graph. This one lets go of its weights once it is unused."""
        self._open = None
        self._company.watch.forget()
        self._cohorts = [cohort for cohort in self._cohorts if cohort.unfinished]

    def close(self) -> None:
        """Stop the suspended examples, whose `finally` blocks run. What they raise is dropped."""
        for fiber in self._fibers:
            # Only its own thread can switch to a greenlet. That thread unwinds it some time later.
            with contextlib.suppress(greenlet.error, ValueError):
                fiber.parent = greenlet.getcurrent()
                if fiber.example is not None and not fiber.example.done:
                    self._interrupt(fiber)
                    fiber.example.take_error()
                fiber.example = fiber.cohort = fiber.runner = None
                fiber.throw()
        self._fibers, self._free_fibers, self._cohorts, self._active = [], [], [], {}
        self._open = self._largest = None
        self._company.watch.forget()

    def _due(self) -> Iterable[_Example]:
        """The examples whose turn it is in this round."""
        return list(self._active)

    def _take_turns(self, examples: Iterable[_Example]) -> None:
        active, stopped = self._active, self._stop.is_set
        for example in examples:
            if stopped():
                raise Stopped
            if (fiber := active.get(example)) is None:  # A later one has waited for its end.
                continue
            must_be_first = self._interrupt(fiber) if example.cancelled else fiber.switch()
            if must_be_first or example.done:
                self._settle(fiber, must_be_first)

    def _settle(self, fiber: _Fiber, must_be_first: object) -> None:
        """After an example has paused or ended."""
        number = fiber.example.number
        while must_be_first is True:
            while earlier := self.earlier_than(number):
                self._take_turns(earlier)
            must_be_first = fiber.switch()
        if fiber.example.done:
            self._vacate(fiber)

    def _give_way_to_largest(self, largest: _Example) -> bool:
        """Gives whether the others may go on, and so try the work that failed once more.

        Whose work meets the pool's limit is chance. The one that has filled the pool should fail.
        """
        self._take_turns([largest])
        self._turns_alone += 1
        if largest not in self._active or self._turns_alone == _TURNS_ALONE:
            self._largest = None
        return self._largest is None

    def _run_example(self) -> None:
        fiber = greenlet.getcurrent()
        example, work = fiber.example, self._work
        example.begin(fiber.cohort.graph, self._company)
        try:
            example_stream.set((work.stream.child(example.number), self._thread, example))
            with fiber.cohort.graph:
                try:
                    example.run(work.function)
                finally:
                    if self._company.watch.pairs and fiber.may_wait:
                        example.end_turn()
        except greenlet.GreenletExit:
            if fiber.may_wait:
                example.error = RuntimeError(f"example {example.number} raised GreenletExit")
        except BaseException as error:
            example.error = error
        example.end()
        example.done = True

    def _new_fiber(self) -> _Fiber:
        fiber = _Fiber(_run_calls)
        fiber.example, fiber.may_wait, fiber.runner = None, False, self
        self._fibers.append(fiber)
        fiber.switch()
        return fiber

    def _vacate(self, fiber: _Fiber) -> None:
        example = fiber.example
        fiber.cohort.unfinished -= 1
        fiber.example = fiber.cohort = fiber.gr_context = None
        self._free_fibers.append(fiber)
        del self._active[example]
        self._finished(example)

    def _interrupt(self, fiber: _Fiber) -> object:
        fiber.may_wait = False
        return fiber.throw()

    def _cohort_to_join(self) -> _Cohort:
        steps, cohort = _core.steps_taken(), self._open
        limit = 1 if self._options["grad"] else _BATCHES_PER_GRAPH * self._size
        if cohort is None or cohort.steps != steps or cohort.admitted >= limit:
            cohort = self._open = _Cohort(self._graph_for(), self._options, steps)
            self._cohorts.append(cohort)
        return cohort

    def _graph_for(self) -> Graph:
        # A map inside an example joins that example's graph, and so batches with the others' maps.
        outer, work = greenlet.getcurrent(), self._work
        cohort: _Cohort | None = outer.cohort if type(outer) is _Fiber else None
        if work.joined:
            self._outer_graph = cohort.graph if cohort else None
            return work.joined
        is_alike = cohort and (cohort.graph, cohort.options) == (work.followed, self._options)
        if cohort and is_alike and not self._options["grad"]:
            self._outer_graph = cohort.graph
            return cohort.graph
        graph = new_graph(self._options)
        graph._before_computing(wait_for_the_round)
        if work.followed:
            graph._share_weights_of(work.followed)
        if self._options["grad"]:
            unfinished.graphs.add(graph)
            graph._advice_on_mixing = (
                f"plait.map(grad=True) starts a new graph after every {self._size} examples, "
                "unless it is called in a graph with its settings; call it inside "
                "`with plait.Graph():`, or take each batch's gradients and add those"
            )
        else:
            graph._advice_on_mixing = (
                "plait.tensor(x) makes a constant that any graph can use. The examples of "
                "plait.map are not all in one graph, so return their values and not their tensors"
            )
        return graph


def graph_options(
    owner: str,
    train: bool,
    grad: bool,
    device: str | None,
    pool: memory.Pool | None,
    precision: Precision,
) -> dict[str, Any]:
    """The arguments of each `Graph`. A bad device or precision is refused before any example."""
    check_precision(owner, precision)
    if device is not None:
        device = device_name(device_number(owner, device))
    return {"train": train, "grad": grad, "device": device, "pool": pool, "precision": precision}


def graph_to_join(options: Mapping[str, Any]) -> Graph | None:
    """The current graph, if examples with gradients can be recorded in it."""
    graph = graph_for()
    if graph is None or not (options["grad"] and graph._allows_gradients):
        return None
    wanted = options["device"], options["pool"], options["precision"]
    defaults, own = (None, None, "float32"), (graph._pool.device, graph._pool, graph.precision)
    if any(one not in (a, b) for one, a, b in zip(wanted, defaults, own, strict=True)):
        return None
    graph._before_computing(wait_for_the_round)
    return graph


def release_values(error: BaseException) -> None:
    """An error that is kept would otherwise keep every tensor that its example was using."""
    seen: list[BaseException | None] = [None]
    while error not in seen:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            # The collector tracks a frame once it has ended. Clearing any other would close a
            # generator that is only suspended, such as the input's.
            if gc.is_tracked(frame):
                frame.clear()
        seen.append(error)
        error = error.__cause__ or error.__context__ or error


def new_graph(options: Mapping[str, Any]) -> Graph:
    # Examples have their own random streams. An unseeded graph would use up a graph number, and
    # so change the random numbers of later graphs.
    return Graph(seed=0, **options)


def stream_for(owner: str, seed: int | None) -> KeyStream:
    if seed is not None:
        return graph_stream(whole_number(owner, "a seed", seed))
    outer = example_stream.get()
    if outer is not None and outer[1] == _core.thread_number():
        return outer[0].next_child()
    return graph_stream(None)


def check_function(owner: str, function: object) -> None:
    if not callable(function):
        raise TypeError(f"[{owner}] expected a function, got {describe(function)}")


def thread_count(owner: str, threads: int) -> int:
    threads = whole_number(owner, "a number of threads", threads, least=1)
    if threads > _MOST_THREADS:
        raise ValueError(f"[{owner}] expected at most {_MOST_THREADS} threads, got {threads}")
    return threads
