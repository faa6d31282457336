"""Each thread's implicit graph, which DyNet's programs use without naming it.

A current `plait.Graph`, such as that of `plait.map`, takes precedence over it.
"""

import warnings
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from plait import _core
from plait._base import device_name
from plait.dynet._expressions.devices import default_device
from plait.engine import Graph
from plait.engine.internal import Precision, Stream, check_precision, example_stream, graph_stream

# Holds (graph, the number of the thread that made it).
own_graph: ContextVar[Any] = ContextVar("plait.dynet.graph", default=None)
# Holds (loss, full) of the latest `backward`, for `gradient`.
last_backward: ContextVar[Any] = ContextVar("plait.dynet.backward", default=None)
# True while an operation makes infinities on purpose, which `check_validity` then lets pass.
expecting_infinity = ContextVar("plait.dynet.expecting_infinity", default=False)


@dataclass
class GraphState:
    """The state that DyNet's API keeps for the lifetime of a graph.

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


def start_graph(version: int = 0, precision: Precision = "float32") -> Graph:
    graph = Graph(device=device_name(default_device()), precision=precision)
    vars(graph)["_dynet_version"] = version
    own_graph.set((graph, _core.thread_number()))
    return graph


def graph_version() -> int:
    """How many times this thread has renewed its graph."""
    graph = _core.graph_in(own_graph)
    return vars(graph)["_dynet_version"] if graph else 0


def renew_graph(precision: Precision | None = None) -> Graph | None:
    """Start the thread's next graph. Inside a `plait.Graph`, only reset its `GraphState`."""
    if precision is not None:
        check_precision("renew_cg", precision)
    last_backward.set(None)
    if (borrowed := _core.graph_in(_core.current_graph)) is not None:
        if precision not in (None, borrowed.precision):
            raise ValueError(
                f"[renew_cg] expected the current plait.Graph's precision, {borrowed.precision}, "
                f"got {precision}; give it to that Graph, or to plait.map"
            )
        _states_by_example(borrowed).pop(_example_key(borrowed), None)
        return None
    old: Graph | None = _core.graph_in(own_graph)
    precision = precision or "float32"
    if old is None:
        return start_graph(1, precision)
    attributes = old.__dict__
    version = attributes["_dynet_version"] + 1
    # A builder's states know their graph by its identity, so a graph that has any is not reused.
    if "_dynet_states" not in attributes and old._precision == precision and old._restart():
        old._stream, attributes["_dynet_version"] = graph_stream(None), version
        return old
    old._close("the expression is stale: it was made before the last renew_cg()")
    return start_graph(version, precision)


def graph_state(graph: Graph) -> GraphState:
    """The current example's state. Examples of a `plait.map` share a graph, but not a state."""
    states, key = _states_by_example(graph), _example_key(graph)
    return states.get(key) or states.setdefault(key, GraphState(key is not graph._stream))


def _example_key(graph: Graph) -> Stream:
    example = example_stream.get()
    return graph._stream if example is None else example[0]


def _states_by_example(graph: Graph) -> WeakKeyDictionary[Stream, GraphState]:
    """Its keys are weak, since a graph outlives the examples that pass through it."""
    states: WeakKeyDictionary[Stream, GraphState] | None = vars(graph).get("_dynet_states")
    if states is None:
        states = vars(graph)["_dynet_states"] = WeakKeyDictionary()
    return states


def release_weights() -> None:
    """Call it before weights change, so that only later expressions see the new ones."""
    graph = _core.graph_in(_core.current_graph) or _core.graph_in(own_graph)
    if graph and not graph._release_weights(True):
        warnings.warn(
            "[dynet] the weights have changed so often in one graph that it keeps no more of "
            "their versions, and backward through earlier expressions may meet newer weights; "
            "call renew_cg() for each step",
            RuntimeWarning,
            stacklevel=1,
        )
