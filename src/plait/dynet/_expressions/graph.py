"""The implicit graph, which DyNet's programs use without naming it.

A thread that has called `renew_cg` has its own, and any other goes on with the latest. A current
`plait.Graph`, such as that of `plait.map`, takes precedence over both.
"""

import functools
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from plait import _core
from plait._base import device_name
from plait._core import current_graph as entered_graph
from plait._core import graph_in
from plait.dynet._expressions.devices import default_device
from plait.dynet._expressions.errors import not_an_expression
from plait.engine import Graph
from plait.engine.internal import KeyStream, Precision, example_stream, shortcut

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Holds (graph, the number of the thread that made it, a weak reference to the context that did).
own_graph: ContextVar[Any] = ContextVar("plait.dynet.graph", default=None)
# True while an operation makes infinities on purpose, which `check_validity` then lets pass.
expecting_infinity = ContextVar("plait.dynet.expecting_infinity", default=False)


class GraphState:
    """The state that DyNet's API keeps for the lifetime of a graph.

    It must hold no expression: the garbage collector cannot see the cycle that one would make.
    """

    __slots__ = ("checkpoints", "examples", "initial_states")

    def __init__(self) -> None:
        self.checkpoints: list[int] = []
        self.initial_states: dict[int, Any] = {}  # By builder's id. They hold no expression.
        # Examples of a `plait.map` share a graph, but not a state. The graph outlives them.
        self.examples: weakref.WeakKeyDictionary[KeyStream, GraphState] | None = None


def start_graph(is_renewal: bool = False, precision: Precision = "float32") -> Graph:
    graph = Graph(device=device_name(default_device()), precision=precision)
    graph._advice_on_mixing = (
        "a thread that has called renew_cg() has a graph of its own, so call it only in the thread "
        "that begins the work"
    )
    # Every lookup reads this variable, and Python caches only the values that have been set.
    entered_graph.set(entered_graph.get())
    own_graph.set((graph, _core.thread_number(), weakref.ref(_core.current_context())))
    _core.note_start(graph, is_renewal)
    return graph


def _graph_to_go_on_with() -> Graph:
    followed: Graph | None = _core.followed_graph(frontend)
    return start_graph() if followed is None or followed._closed() else followed


def _coerce(owner: str, value: object) -> object:
    if isinstance(value, np.integer):
        return int(value)
    if isinstance(value, np.floating):
        return float(value)
    raise not_an_expression(owner, value)


frontend: "_core.Frontend[Any]" = _core.Frontend(_coerce, own_graph, _graph_to_go_on_with)
existing_graph: Callable[[], Graph | None] = frontend.existing_graph
current_graph: Callable[[], Graph] = frontend.current_graph


def done_natively(native: Callable[..., Any], arity: int) -> Callable[[_Function], _Function]:
    """A `shortcut` to a function of the core that takes the frontend first."""
    return shortcut(functools.partial(native, frontend), arity)


@done_natively(_core.graph_version, 0)
def cg_version() -> int:
    """How many calls of `renew_cg`, on any thread, came before this thread's graph."""
    return _core.graph_version(frontend)


def renew_graph(precision: Precision | None = None) -> Graph | None:
    """Start the thread's next graph. Inside a `plait.Graph`, only reset its `GraphState`."""
    if (entered := graph_in(entered_graph)) is not None:
        _reset_state(entered, precision)
        return None
    old: Graph | None = graph_in(own_graph)
    if old is not None:
        old._close("the expression is stale: it was made before the last renew_cg()")
    return start_graph(True, precision or "float32")


def _reset_state(graph: Graph, precision: Precision | None) -> None:
    if precision not in (None, graph.precision):
        raise ValueError(
            f"[renew_cg] expected the current plait.Graph's precision, {graph.precision}, "
            f"got {precision}; give it to that Graph, or to plait.map"
        )
    _core.forget_loss(graph)
    state = graph_state()
    state.checkpoints, state.initial_states = [], {}


@done_natively(_core.current_state, 0)
def graph_state() -> GraphState:
    """That of the current example, in the current graph."""
    notes = _core.notes_of(current_graph())
    state: GraphState | None = notes.state
    if state is None:
        state = notes.state = GraphState()
    if (example := example_stream.get()) is None:
        return state
    if state.examples is None:
        state.examples = weakref.WeakKeyDictionary()
    return state.examples.get(example[0]) or state.examples.setdefault(example[0], GraphState())


def release_weights() -> None:
    """Call it before weights change, so that the graph sees those that it has not read yet."""
    _core.release_weights(frontend)
