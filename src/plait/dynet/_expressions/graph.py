"""Each thread's own graph, which DyNet's programs never name.

A current `plait.Graph`, such as that of `plait.map`, takes precedence over it.
"""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from plait import _core
from plait.engine import Graph
from plait.engine.internal import example_stream

# Holds (graph, the number of the thread that made it, how many graphs that thread made before).
own_graph: ContextVar[Any] = ContextVar("plait.dynet.graph", default=None)
# Holds (loss, full) of the latest `backward`, for `gradient`.
last_backward: ContextVar[Any] = ContextVar("plait.dynet.backward", default=None)


@dataclass
class Notes:
    """What DyNet keeps for as long as a graph lasts.

    It must hold no expression: the garbage collector cannot see the cycle that one would make.
    """

    shares_graph: bool
    checkpoints: list[int] = field(default_factory=list)
    builders: dict[object, Any] = field(default_factory=dict)


def existing_graph() -> Graph | None:
    graph: Graph | None = _core.graph_in(_core.current_graph) or _core.graph_in(own_graph)
    return graph


def current_graph() -> Graph:
    return existing_graph() or start_graph()


def start_graph(version: int = 0) -> Graph:
    graph = Graph()
    own_graph.set((graph, _core.thread_number(), version))
    return graph


def graph_version() -> int:
    return own_graph.get()[2] if _core.graph_in(own_graph) else 0


def renew_graph() -> Graph | None:
    """The thread's new graph. A `plait.Graph` is its maker's to end, so it only loses its notes."""
    last_backward.set(None)
    if (borrowed := _core.graph_in(_core.current_graph)) is not None:
        _notes_by_example(borrowed).pop(example_stream.get(), None)
        return None
    if (old := _core.graph_in(own_graph)) is not None:
        old._close("the expression is stale: it was made before the last renew_cg()")
    return start_graph(graph_version() + 1)


def notes_of(graph: Graph) -> Notes:
    """The examples of a `plait.map` share a graph, yet each must behave as if it had its own."""
    notes, example = _notes_by_example(graph), example_stream.get()
    return notes.get(example) or notes.setdefault(example, Notes(example is not None))


def _notes_by_example(graph: Graph) -> dict[object, Notes]:
    notes: dict[object, Notes] = vars(graph).setdefault("_dynet_notes", {})
    return notes


def release_weights() -> None:
    """Before a change of weights: finish what is pending, so that what follows sees the change."""
    if (graph := existing_graph()) is not None:
        graph._release_weights(True)
