"""Runs one batch of examples as greenlets that share a graph."""

import contextlib
import contextvars
import reprlib
import threading
from collections.abc import Callable
from typing import Any

import greenlet

from plait import _core
from plait.engine import Graph
from plait.engine.internal import Stream, example_stream


class Stopped(BaseException):
    """Another thread has failed, or the user has pressed Ctrl-C."""


def run_batch(
    function: Callable[[Any], Any],
    examples: list[tuple[int, Any]],
    graph: Graph,
    stream: Stream,
    context: contextvars.Context,
    stop: threading.Event,
) -> list[Any]:
    """Call `function` on each (number, example), and return the results in order.

    An example that reads a value is suspended. Once all are suspended or finished, the graph is
    evaluated, and they resume.
    """
    scheduler, thread = greenlet.getcurrent(), _core.thread_number()
    results: dict[int, Any] = {}

    def run(number: int, example: Any) -> None:
        example_stream.set((stream.child(number), thread))
        try:
            with graph:
                results[number] = function(example)
        except Exception as error:
            error.add_note(f"[map] in example {number}: {reprlib.repr(example)}")
            raise
        except greenlet.GreenletExit:
            if not closing:
                raise RuntimeError(f"[map] example {number} raised GreenletExit") from None

    def suspend() -> None:
        if not closing and greenlet.getcurrent() in members:
            scheduler.switch()

    members = {greenlet.greenlet(run): numbered for numbered in examples}
    for member in members:
        member.gr_context = context.copy()
    closing = False
    graph._before_computing(suspend)
    try:
        waiting = list(members)
        while waiting:
            for member in waiting:
                if stop.is_set():
                    raise Stopped
                member.switch(*(() if member else members[member]))
            graph._evaluate()
            waiting = [member for member in waiting if not member.dead]
    finally:
        closing = True
        graph._before_computing(None)
        for member in members:
            # Suspended examples run their `finally` blocks. Only the original error is raised.
            with contextlib.suppress(Exception):
                member.throw()
    return [results[number] for number, _ in examples]
