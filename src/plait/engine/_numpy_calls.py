"""What happens when NumPy is given a tensor that is being trained.

Where plait has the same function, it runs that, and the gradient flows. Otherwise NumPy reads the
tensor, and the graph notes it: a float that enters the graph later may have come from that read, so
a loss that depends on one has no gradient that can be trusted. With no graph open, the result is
marked instead.
"""

import dis
import inspect
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait import _core
from plait._base import FLOAT32, Array, calling_frames, describe_line
from plait.engine._graph import Graph, graph_for
from plait.engine._isolation import current_example
from plait.engine._numpy_results import KEEP_NO_MARK, USE_ONLY_THE_SHAPE, marked, note_if_listed

# By NumPy's function: one with its signature, written in plait's operations. `plait.ops` fills it.
equivalents: dict[Callable[..., Any], Callable[..., Any]] = {}

# NumPy would call the tensor's method of the same name, and so return a tensor.
_READ_FIRST = {np.all, np.any, np.cumsum, np.squeeze, np.std, np.var}
_STORE_ITEM = dis.opmap["STORE_SUBSCR"]
_clock = itertools.count()


class _Read(NamedTuple):
    time: int
    tensor: object  # Its `_identity`, since it may be gone by the time of backward.
    position: int  # The graph's length at the time.
    trains: bool  # Whether the tensor depends on parameters. If not, it may on those in `wrt`.
    node: int | None
    path: str
    line: int


class _Unfinished(threading.local):
    """The graphs of `plait.map` whose losses this thread may finish outside any graph."""

    def __init__(self) -> None:
        self.graphs: weakref.WeakSet[Graph] = weakref.WeakSet()


unfinished = _Unfinished()


def note_read(tensor: _core.Handle) -> None:
    for graph in _graphs_with_gradients(tensor):
        user, node = calling_frames()[-1], tensor._place and tensor._place[0]
        what = tensor._identity, graph._length(), tensor._needs_gradient, node
        read = _Read(next(_clock), *what, user.f_code.co_filename, user.f_lineno)
        vars(graph).setdefault("_numpy_reads", []).append(read)


def note_float(tensor: _core.Handle) -> None:
    """`float(x)` asks for the value alone. `array[i] = x` and `np.mean([x, y])` call it unasked."""
    caller = sys._getframe(2)
    if caller.f_code.co_code[caller.f_lasti] == _STORE_ITEM:
        note_read(tensor)
    elif tensor._graph is None and _trains_outside_graphs(tensor):
        note_if_listed(calling_frames()[1:])


def refuse_if_cut(
    owner: str, graph: Graph, outputs: Sequence[_core.Handle], targets: Sequence[_core.Handle]
) -> None:
    reads: Sequence[_Read] = graph._numpy_reads
    nodes = [read.node for read in reads if read.node is not None]
    ids = {target._identity for target in targets}
    on_the_way = bool(targets) and graph._any_depends_on(nodes, targets)
    cuts = [r for r in reads if r.trains or r.tensor in ids or (on_the_way and r.node is not None)]
    if cuts and graph._uses_constant_from((first := min(cuts)).position, outputs):
        raise _core.GraphError(
            f"[{owner}] expected no gradient to pass through NumPy or another library, which read "
            f"a tensor that is being trained at {describe_line(first.path, first.line)}; use "
            "plait's operations, such as plait.stack for a list, or pass x.numpy() if only the "
            "value is meant"
        )


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors = list(_tensors_in([*args, *kwargs.values()]))
    if (result := _in_plait(function, tensors, args, kwargs)) is not None:
        return result
    start = next(_clock)
    if function in _READ_FIRST:
        args, kwargs = tuple(map(_read, args)), {key: _read(x) for key, x in kwargs.items()}
    result = np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)
    if function in USE_ONLY_THE_SHAPE or not _may_hold_floats(result):
        for tensor in _tensors_in(args[:1]) if function in USE_ONLY_THE_SHAPE else tensors:
            _forget_reads(tensor, since=start)
    return result if function in KEEP_NO_MARK else _mark_if_needed(result, tensors)


def finish_ufunc(tensor: _core.Handle, context: Any, result: Array) -> Any:
    """NumPy has read the operands and computed `result`. Gives what the caller is to get."""
    if context is None:
        return _mark_if_needed(result[()] if result.ndim == 0 else result, [tensor])
    ufunc, operands = context[:2]
    tensors = [x for x in operands if isinstance(x, _core.Handle)]
    try:
        replacement = _in_plait(ufunc, tensors, operands, {})
    except ValueError:
        replacement = None
    if replacement is not None and replacement._shape != result.shape:
        replacement = None  # As with that error, the call was one such as `np.add.outer`.
    if replacement is not None or not _may_hold_floats(result):
        for each in tensors:
            _forget_reads(each)
    if replacement is not None:
        return replacement
    return _mark_if_needed(result[()] if result.ndim == 0 else result, tensors)


def _mark_if_needed(result: Any, tensors: list[_core.Handle]) -> Any:
    return marked(result) if any(map(_trains_outside_graphs, tensors)) else result


def _trains_outside_graphs(tensor: _core.Handle) -> bool:
    return graph_for(tensor) is None and tensor._needs_gradient


def _in_plait(
    function: Callable[..., Any], tensors: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """None unless a graph that trains needs it, and plait has the function with these options."""
    equivalent = equivalents.get(function)
    graphs = [graph_for(x) for x in tensors if _graphs_with_gradients(x) and x._needs_gradient]
    # `plait.map` has gradients only if it is asked for them, so it trains whatever its `train`.
    if equivalent is None or not any(g and (g.train or current_example()) for g in graphs):
        return None
    try:
        if not isinstance(function, np.ufunc):
            inspect.signature(equivalent).bind(*args, **kwargs)
    except TypeError:
        return None
    return equivalent(*args, **kwargs)


def _graphs_with_gradients(tensor: _core.Handle) -> list[Graph]:
    if tensor._dtype != FLOAT32:
        return []
    own = graph_for(tensor)
    graphs = [own] if own else list(unfinished.graphs)
    return [graph for graph in graphs if graph._allows_gradients and not graph._closed()]


def _forget_reads(tensor: _core.Handle, since: int | None = None) -> None:
    """The tensor's latest read, or all of them since some time, cut no gradient."""
    for graph in _graphs_with_gradients(tensor):
        reads: list[_Read] = vars(graph).get("_numpy_reads", [])
        for at in reversed(range(len(reads))):
            if since is not None and reads[at].time < since:
                break
            if reads[at].tensor == tensor._identity:
                del reads[at]
                if since is None:
                    break


def _read(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, _core.Handle) else value


def _tensors_in(value: Any) -> Iterator[_core.Handle]:
    if isinstance(value, _core.Handle):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


def _may_hold_floats(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return any(map(_may_hold_floats, result))
    if isinstance(result, np.ndarray | np.generic):
        return result.dtype.kind not in "biu"
    return not isinstance(result, int | str | np.dtype)  # None may stand for a write to an array.
