"""Making tensors, joining them and rearranging them."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from plait._base import DTYPES, axis_number, check_size, dtype_number, whole_number
from plait.engine import Tensor, tensor
from plait.engine.internal import TensorLike, as_indices, as_tensor, list_shortcut, operation
from plait.engine.internal import layout as _layout

_concat, _stack, _take = (
    operation("concat", axis=0),
    operation("stack", axis=0),
    operation("take", wrap_negative=True),
)


def zeros(shape: int | Sequence[int], dtype: DTypeLike = float) -> Tensor:
    """A constant of zeros."""
    return _filled("zeros", shape, 0, dtype)


def ones(shape: int | Sequence[int], dtype: DTypeLike = float) -> Tensor:
    """A constant of ones."""
    return _filled("ones", shape, 1, dtype)


def _filled(owner: str, shape: int | Sequence[int], value: int, dtype: DTypeLike) -> Tensor:
    shape = _layout.as_shape(owner, shape)
    check_size(owner, shape)
    return tensor(np.full(shape, value, DTYPES[dtype_number(owner, dtype)]))


@list_shortcut(_concat)
def concat(tensors: Iterable[TensorLike], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they have."""
    return _concat.apply(tensors, axis=axis)


@list_shortcut(_stack)
def stack(tensors: Iterable[TensorLike], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    return _stack.apply(tensors, axis=axis)


def split(x: TensorLike, parts: int, axis: int = 0) -> list[Tensor]:
    """Cut `x` into equal parts along an axis."""
    x, parts = as_tensor("split", x), whole_number("split", "a number of parts", parts, least=1)
    axis = axis_number("split", axis, x.shape)
    shape, strides = list(x.shape), _layout.strides_of(x.shape)
    if shape[axis] % parts:
        raise ValueError(f"[split] expected a length that {parts} divides, got {shape[axis]}")
    shape[axis] //= parts
    step = shape[axis] * strides[axis]
    return [_layout.strided(x, part * step, shape, strides) for part in range(parts)]


def take(x: TensorLike, indices: TensorLike, axis: int = 0) -> Tensor:
    """The entries of `x` at `indices` along an axis."""
    return _take.apply((x, as_indices("take", indices)), axis=axis)


def reshape(x: TensorLike, shape: int | Sequence[int]) -> Tensor:
    """The same elements in another shape, one of whose lengths may be -1. It costs no copy."""
    return as_tensor("reshape", x).reshape(shape)


def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """The axes in the order given, or else reversed."""
    return _layout.transpose(as_tensor("transpose", x), axes)


def broadcast_to(x: TensorLike, shape: int | Sequence[int]) -> Tensor:
    """`x`, repeated to fill `shape`."""
    return _layout.broadcast_to(
        as_tensor("broadcast_to", x), _layout.as_shape("broadcast_to", shape)
    )
