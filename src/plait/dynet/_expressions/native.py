"""What the operations on expressions are made of."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait import _core
from plait.dynet._expressions.arguments import Shape, as_indices
from plait.dynet._expressions.errors import not_an_expression
from plait.dynet._expressions.expression import Expression, frontend, operation
from plait.dynet._expressions.expression import from_core as from_core  # Pickles look for it here.
from plait.dynet._expressions.graph import done_natively
from plait.ops.internal import CustomOperation

_reshape = operation("reshape")


@done_natively(_core.shape_of, 2)
def shape_of(owner: str, x: Expression) -> Shape:
    if not isinstance(x, Expression):
        raise not_an_expression(owner, x)
    return x._shape


def view(x: Expression, *shape: int) -> Expression:
    return _reshape.apply((x,), *shape)


@done_natively(_core.read_indices, 3)
def index_constant(owner: str, given: Any, limit: int, stride: int = 0) -> Expression:
    """As `as_indices`, but as an operand. The index at position i has `i * stride` added."""
    found = _core.read_indices(frontend, owner, given, limit, stride)
    if found is not NotImplemented:
        return found
    indices = as_indices(owner, given, limit)
    return _core.constant(Expression, indices + stride * np.arange(len(indices)))


def same_shape(*shapes: Shape, **settings: object) -> Shape:
    return shapes[0]


def numpy_operation(
    name: str,
    forward: Callable[..., Any],
    backward: Callable[..., Any] | None,
    shape: Callable[..., Sequence[int]] = same_shape,
) -> Callable[..., Expression]:
    """A `plait.custom_op` on expressions. As in DyNet, a NaN comes without a warning."""
    quietly = np.errstate(all="ignore")
    return CustomOperation(frontend, name, quietly(forward), backward and quietly(backward), shape)
