"""Renewing, reverting, reading and printing the calling thread's graph."""

import contextlib
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from plait import _core
from plait._base import Array
from plait.dynet._expressions.arguments import Dim, as_shape, dim_of
from plait.dynet._expressions.devices import check_device
from plait.dynet._expressions.expression import Expression, frontend
from plait.dynet._expressions.graph import (
    cg_version,
    current_graph,
    expecting_infinity,
    graph_state,
    renew_graph,
)
from plait.dynet._expressions.native import shape_of
from plait.dynet._operations.inputs import from_columns, from_indices
from plait.engine.internal import Precision, check_precision, example_stream, graph_streams

_Node = int | Expression


def renew_cg(
    immediate_compute: bool = False,
    check_validity: bool = False,
    autobatching: bool | None = None,
    *,
    precision: Precision | None = None,
) -> "ComputationGraph":
    """End the calling thread's graph, and start another. Other threads' graphs go on.

    With `immediate_compute`, each expression is computed as it is made. With `check_validity`
    too, NaN or infinity is a RuntimeError on the line that makes it.

    `precision` is as for `plait.Graph`, and lasts until the next call. DyNet has no such argument.
    """
    narrow = precision is not None and check_precision("renew_cg", precision) == "bfloat16"
    if not immediate_compute and _core.reuse_graph(frontend, graph_streams(), narrow):
        return _the_graph
    graph = renew_graph(precision)
    if immediate_compute and graph is not None:
        graph._after_recording(_check_validity if check_validity else _compute)
    return _the_graph


def _compute(made: Expression | tuple[Expression, ...]) -> list[Array]:
    return [part._read() for part in (made if isinstance(made, tuple) else [made])]


def _check_validity(made: Expression | tuple[Expression, ...]) -> None:
    for array in _compute(made):
        if (np.isnan(array) if expecting_infinity.get() else ~np.isfinite(array)).any():
            raise RuntimeError(
                f"[check_validity] expected finite values, got NaN or infinity in an expression "
                f"of {dim_of(array.shape)}"
            )


def cg() -> "ComputationGraph":
    return _the_graph


def cg_checkpoint() -> None:
    graph_state().checkpoints.append(current_graph()._checkpoint())


def cg_revert() -> None:
    """Drop what was made since the latest checkpoint. Those expressions become stale."""
    state = graph_state()
    if not state.checkpoints:
        return
    length = state.checkpoints.pop()
    # In a graph that examples share, the others' nodes would be dropped too.
    if example_stream.get() is None:
        current_graph()._truncate(length)


def forward(exps: Iterable[Expression], recalculate: bool = False) -> None:
    for at, expression in enumerate(exps):
        shape_of("forward", expression)
        expression.forward(recalculate and at == 0)


def values(exps: Sequence[Expression], recalculate: bool = False) -> list[Any]:
    forward(exps, recalculate)
    return [expression.value() for expression in exps]


def npvalues(exps: Sequence[Expression], recalculate: bool = False) -> list[Array]:
    forward(exps, recalculate)
    return [expression.npvalue() for expression in exps]


def _expression_at(index: _Node) -> Expression:
    if isinstance(index, Expression):
        return index
    return _core.tensor_at(Expression, current_graph(), index)


def _braces(shape: tuple[int, ...]) -> str:
    dim, batch = dim_of(shape or (1,))
    return "{" + ",".join(map(str, dim)) + (f"X{batch}" if batch > 1 else "") + "}"


def _graphviz_lines() -> Iterator[str]:
    leaves, batches = current_graph()._export()
    labels, sources = {}, {}
    for node, (array, parameter) in leaves.items():
        kind = "constant" if parameter is None else "parameters"
        labels[node] = f"{kind}({_braces(array.shape)})" if array.ndim else str(array)
    for name, _, _, nodes, slots, *_ in batches:
        for member, node in enumerate(nodes):
            sources[node] = [slot[member][0] for slot in slots]
            labels[node] = f"{name}({', '.join(f'v{source}' for source in sources[node])})"
    yield from ("digraph G {", "  rankdir=LR;", "  nodesep=.05;")
    for node in sorted(labels):
        yield f'  N{node} [label="v{node} = {labels[node]}"];'
        yield from (f"  N{source} -> N{node};" for source in sources.get(node, ()))
    yield "}"


def print_text_graphviz() -> None:
    """Write the graph in the DOT language, to standard error as DyNet does."""
    print("\n".join(_graphviz_lines()), file=sys.stderr)


def print_graphviz(**kwarge: object) -> None:
    print_text_graphviz()


def _gradient_or_none(expression: Expression) -> Array | None:
    with contextlib.suppress(RuntimeError):
        return expression.gradient()
    return None


def dump_cg(
    filename: str = "",
    show_values: bool = True,
    show_gradients: bool = True,
    nan_check_only: bool = False,
) -> None:
    """Write each computed node's value and gradient, or only whether they are finite."""
    lines = []
    for node in sorted(node for batch in current_graph()._export()[1] for node in batch[3]):
        expression = _expression_at(node)
        shown: dict[str, Array | None] = {}
        if show_values:
            shown["Value"] = expression._read().T.squeeze()
        if show_gradients:
            shown["Gradient"] = _gradient_or_none(expression)
        lines.append(f"Node {node}")
        for title, array in shown.items():
            if array is None:
                lines.append(f"{title}: (not computed)")
            elif nan_check_only:
                lines.append(f"{title}: {'finite' if np.isfinite(array).all() else 'NaN or Inf'}")
            else:
                lines.append(f"{title}:\n{array}")
    with open(filename, "w") if filename else contextlib.nullcontext(sys.stdout) as file:
        print("\n".join(lines), file=file)


class ComputationGraph:
    """Stands for the calling thread's graph. `cg` and `renew_cg` give the only instance.

    An `index` is an expression, or the node number that its `repr` shows.
    """

    def __init__(self) -> None:
        raise RuntimeError("[ComputationGraph] expected a call of renew_cg() or cg() instead")

    def renew(
        self,
        immediate_compute: bool = False,
        check_validity: bool = False,
        autobatching: bool | None = None,
    ) -> "ComputationGraph":
        return renew_cg(immediate_compute, check_validity, autobatching)

    def version(self) -> int:
        return cg_version()

    def checkpoint(self) -> None:
        cg_checkpoint()

    def revert(self) -> None:
        cg_revert()

    def forward(self, index: _Node) -> None:
        _expression_at(index).forward(True)

    def forward_scalar(self, index: _Node) -> float:
        return _expression_at(index).scalar_value(True)

    def forward_vec(self, index: _Node) -> list[float]:
        return _expression_at(index).vec_value(True)

    def inc_forward(self, index: _Node) -> None:
        _expression_at(index).forward()

    def inc_forward_scalar(self, index: _Node) -> float:
        return _expression_at(index).scalar_value()

    def inc_forward_vec(self, index: _Node) -> list[float]:
        return _expression_at(index).vec_value()

    def backward(self, index: _Node, full: bool = False) -> None:
        _expression_at(index).backward(full)

    def print_graphviz(self) -> None:
        print_text_graphviz()

    def dump(
        self, filename: str, show_values: bool, show_gradients: bool, nan_check_only: bool
    ) -> None:
        dump_cg(filename, show_values, show_gradients, nan_check_only)

    def inputMatrixLiteral(
        self, v: Sequence[float], d: Dim, batch_size: int = 1, device: str = ""
    ) -> Expression:
        check_device("inputMatrixLiteral", device)
        return from_columns("inputMatrixLiteral", v, d, batch_size)

    def inputSparseTensor(
        self,
        idxs: Sequence[int],
        v: Sequence[float],
        dim: Dim,
        batch_size: int = 1,
        defval: float = 0.0,
        device: str = "",
    ) -> Expression:
        check_device("inputSparseTensor", device)
        shape = as_shape("inputSparseTensor", dim, batch_size)
        return from_indices("inputSparseTensor", [idxs], [math.prod(shape)], v, shape, defval)


_the_graph = object.__new__(ComputationGraph)
