"""One thread of a batcher: which requests take a turn in each round.

A stream that is far ahead of its reader *stands aside*, and leaves its place to another request.

While streams are flowing, a round has a budget of work, so that they keep their pace. Short turns,
such as a token's, are taken in every round. Long ones, such as a piece of a prompt's, share the
budget and go in rotation. New requests, whose work is known only afterwards, have a budget too.
"""

import contextlib
import statistics
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from plait.engine.internal import Company, current_example
from plait.parallel._requests import Request, RequestQueue, StreamRequest
from plait.parallel._runner import Runner, Work, release_values

# As multiples of the work of a typical stream's turn.
_LONGEST_SHORT_TURN, _LEAST_BUDGET = 4, 32
_LEAST_TYPICAL = 1 << 19  # In multiply-adds. Less takes no longer than recording it does.

_thread = threading.local()


class _ServingRunner(Runner[Request]):
    def __init__(self, requests: RequestQueue, work: Work) -> None:
        super().__init__(work, self._note_end, threading.Event())
        self._requests = requests
        self._ended: list[Request] = []
        self._aside: dict[StreamRequest, Any] = {}  # With their fibers.
        self._starting: Request | None = None
        self._turns = 0  # In this round.

    def serve(self) -> None:
        requests = self._requests
        while self._active or requests.wait(self._aside.keys()):
            self._turns = 0
            self._bring_back()
            self.resume()
            requests.answer(self._ended)
            self.start(self._admitted())
            requests.count_round(self._turns)
            self._set_aside()
            try:
                self.compute()
            except BaseException:
                # Each request that needs the failed work meets the error again when it reads.
                self.retire_graph()
            if self._open is not None and not (self._active or self._open.unfinished):
                self.retire_graph()  # An idle batcher must not hold on to old weights.
            requests.answer(self._ended)

    def give_up(self, error: BaseException) -> None:
        """Its thread cannot go on. The callers get the error, or they would wait for ever."""
        self._requests.close()
        own = {*self._active, *self._aside, *filter(None, [self._starting])} - {*self._ended}
        self.close()
        while waiting := [*self._requests.take(1)]:
            own.update(waiting)
        for request in own:
            request.error = error
        self._requests.answer([*self._ended, *own])

    def flowing(self) -> list[Request]:
        return [request for request in self._active if request.has_yielded]

    def _note_end(self, request: Request) -> None:
        if request.error is not None:
            release_values(request.error)  # The next request may need that memory.
        self._ended.append(request)

    def _limits(self) -> tuple[int, int] | None:
        """The most work of a short turn, and the budget. There are none unless streams flow."""
        if not (works := [request.last_work for request in self.flowing()]):
            return None
        typical = max(statistics.median_low(works), _LEAST_TYPICAL)
        return _LONGEST_SHORT_TURN * typical, max(len(works), _LEAST_BUDGET) * typical

    def _due(self) -> Iterator[Request]:
        limits, long = self._limits(), []
        for request in list(self._active):
            if limits and request.last_work > limits[0] and not request.cancelled:
                long.append(request)
            elif request in self._active:
                request.work_before = request.graph._work()
                yield request
                self._count_turn(request)
        for request in _within(limits[1], long) if limits else ():
            if request in self._active:
                self._active[request] = self._active.pop(request)  # It goes to the back.
                request.work_before = request.graph._work()
                yield request
                self._count_turn(request)

    def _admitted(self) -> Iterator[Request]:
        arrivals = self._requests.take(self.room)
        limits = self._limits() if self._requests.has_waiting else None
        for request in _within(limits[1], arrivals) if limits else arrivals:
            if self._company.is_alone and type(request) is StreamRequest:
                # Even in a batch of one, others run while a stream stands aside.
                self._company = Company(self._work.function, 2, 1, None)
                self._company.is_batched = False
            self._starting = request
            yield request
            self._starting = None
            self._count_turn(request)
            self._turns += request.done

    def _count_turn(self, request: Request) -> None:
        if not request.done:
            request.last_work = request.graph._work() - request.work_before
            request.turns += 1
            self._turns += 1

    def _set_aside(self) -> None:
        for request in self._active.copy():
            if type(request) is StreamRequest and request.is_aside:
                self._aside[request] = self._active.pop(request)
                self._requests.note_aside(request)

    def _bring_back(self) -> None:
        for request in [each for each in self._aside if each.can_go_on]:
            if self.room or request.cancelled:
                self._active[request], request.is_aside = self._aside.pop(request), False
                self._requests.note_aside(request)

    def earlier_than(self, number: int) -> list[Request]:
        self._set_aside()
        return super().earlier_than(number)


def _within(budget: int, requests: Iterable[Request]) -> Iterator[Request]:
    """At least one. Each is to take its turn before the next is asked for."""
    for request in requests:
        yield request
        if (budget := budget - request.last_work) <= 0:
            return


def serve(requests: RequestQueue, work: Work) -> None:
    with contextlib.closing(_ServingRunner(requests, work)) as _thread.runner:
        try:
            _thread.runner.serve()
        except BaseException as error:
            _thread.runner.give_up(error)


def streams_are_waiting() -> bool:
    """Whether other requests' streams wait for this turn, so that long work is best cut small."""
    runner, own = getattr(_thread, "runner", None), current_example()
    return runner is not None and any(request is not own for request in runner.flowing())
