"""Each thread's own graph, which DyNet's programs never name."""

from contextvars import ContextVar
from typing import Any

from plait import _core
from plait.engine import Graph

# Holds (graph, the number of the thread that made it).
own_graph: ContextVar[Any] = ContextVar("plait.dynet.graph", default=None)


def start_graph() -> Graph:
    graph = Graph()
    own_graph.set((graph, _core.thread_number()))
    return graph


def renew_cg() -> None:
    """End the calling thread's graph, and start another. Other threads' graphs go on."""
    if (old := _core.graph_in(own_graph)) is not None:
        old._close("the expression is stale: it was made before the last renew_cg()")
    start_graph()
