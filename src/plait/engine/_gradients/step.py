"""What a rule of `create_graph` is given, and what it gives."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from plait.engine import _layout
from plait.engine._tensor import Tensor, operation

_multiply, _concat, _add_n = operation("multiply"), operation("concat"), operation("add_n")
_segment_sum = operation("segment_sum")
where = operation("where")


class Step(NamedTuple):
    """One node of a tape, with tensors for its values."""

    primitive: str
    custom_rule: Any
    attributes: list[Any]
    operands: list[Tensor]
    wanted: list[bool]  # By operand: whether its gradient is of any use.
    results: list[Tensor]


class Outer(NamedTuple):
    """`left.T @ right`. All such terms of a matrix's gradient make one product."""

    left: Tensor
    right: Tensor


class Rows(NamedTuple):
    """`segment_sum(rows, ids, count)`. All such terms of a table's gradient make one sum."""

    rows: Tensor
    ids: Tensor
    count: int  # type: ignore[assignment]


# A term of a gradient. It has the operand's elements in their order, in any shape.
Flow: TypeAlias = Tensor | Outer | Rows
# From a step, an operand's slot and the result's gradient. None is no gradient, which is not zero.
Rule: TypeAlias = Callable[[Step, int, Tensor], Flow | None]


def total_of(flows: Sequence[Flow], shape: tuple[int, ...]) -> Tensor:
    if len(flows) == 1 and isinstance(flows[0], Tensor):
        return shaped(flows[0], shape)
    terms = [flow for flow in flows if isinstance(flow, Tensor)]
    alike: dict[tuple[type, int], list[Any]] = {}
    for flow in flows:
        if not isinstance(flow, Tensor):
            alike.setdefault((type(flow), flow[0].shape[1]), []).append(flow)
    for (kind, _), group in alike.items():
        first, second = (concat([flow[at] for flow in group]) for at in (0, 1))
        if kind is Outer:
            terms.append(first.T @ second)
        else:
            terms.append(_segment_sum.apply((first, second), count=group[0].count))
    return add_n([shaped(term, shape) for term in terms])


def shaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Even a reshape that changes nothing would copy a parameter."""
    return x if x._shape == tuple(shape) else x.reshape(tuple(shape))


def summed_to(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The reverse of a broadcast from `shape`."""
    if x._shape == shape:
        return x
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(padded) if length != x._shape[axis])
    return shaped(x.sum(axes) if axes else x, shape)


def filled(shape: tuple[int, ...], number: float) -> Tensor:
    """A tensor of the current graph. A constant might be taken for the result of NumPy's work."""
    return _layout.broadcast_to(_multiply(number, 1.0), shape)


def concat(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else _concat.apply(parts, axis=axis)


def add_n(terms: Sequence[Tensor]) -> Tensor:
    if len(terms) > 2:
        return _add_n.apply(terms)
    return terms[0] + terms[1] if len(terms) == 2 else terms[0]  # This one can be fused.
