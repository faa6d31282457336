"""Making tensors, joining them and rearranging them."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from plait._base import (
    DTYPES,
    as_array,
    axis_number,
    check_size,
    describe,
    dtype_number,
    whole_number,
)
from plait.engine import Tensor, tensor
from plait.engine.internal import (
    Axes,
    TensorLike,
    as_indices,
    as_tensor,
    axis_numbers,
    operation,
    positions,
    shortcut,
)
from plait.engine.internal import layout as _layout

_concat, _stack, _take = (
    operation("concat", axis=0),
    operation("stack", axis=0),
    operation("take", wrap_negative=True),
)
_checked_class = operation("take", name="one_hot")  # Picking from a range checks the indices.
_take_elements = operation("take", wrap_negative=True, name="take_along_axis")
_take_along_axis, _pad = operation("take_along_axis"), operation("pad")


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


def one_hot(indices: TensorLike, count: int) -> Tensor:
    """For each index, `count` float32 zeros with a one at that position, along a new last axis."""
    classes: Tensor = positions(whole_number("one_hot", "a number of classes", count, least=0))
    checked = _checked_class(classes, as_indices("one_hot", indices))
    return (expand_dims(checked, -1) == classes).astype(float)


@shortcut(_concat, list)
def concat(tensors: Iterable[TensorLike], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they have."""
    return _concat.apply(tensors, axis=axis)


@shortcut(_stack, list)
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
    """The entries of `x` at `indices` along an axis.

    The default is the first axis, where `np.take` flattens `x`.
    """
    return _take.apply((x, as_indices("take", indices)), axis=axis)


def take_along_axis(x: TensorLike, indices: TensorLike, axis: int = -1) -> Tensor:
    """From each line of `x` along an axis, the elements that the same line of `indices` names.

    The two have as many axes, and the other axes broadcast. PyTorch calls this `gather`.
    """
    x, indices = as_tensor("take_along_axis", x), as_indices("take_along_axis", indices)
    axis = axis_number("take_along_axis", axis, x.shape)
    if indices.ndim != x.ndim or any(
        at != axis and a != b and 1 not in (a, b)
        for at, (a, b) in enumerate(zip(x.shape, indices.shape, strict=True))
    ):
        raise ValueError(
            f"[take_along_axis] expected indices that match shape {x.shape} except along axis "
            f"{axis}, got {indices.shape}"
        )
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if (before, after) == (indices.shape[:axis], indices.shape[axis + 1 :]):
        return pick_along_axis(x, indices, axis, distinct=False)
    # Stretching `x` would copy it, so each element is picked by its place in the whole.
    inner = math.prod(after)
    starts = np.arange(math.prod(before))[:, None] * (length * inner) + np.arange(inner)
    checked = _take_elements(positions(length), indices)
    return _take_elements(x.reshape(-1), checked * inner + starts.reshape(*before, 1, *after))


def reshape(x: TensorLike, shape: int | Sequence[int]) -> Tensor:
    """The same elements in another shape, one of whose lengths may be -1. It costs no copy."""
    return as_tensor("reshape", x).reshape(shape)


def squeeze(x: TensorLike, axis: Axes = None) -> Tensor:
    """`x` without the given axes, whose length must be 1, or else without all such axes."""
    return as_tensor("squeeze", x).squeeze(axis)


def expand_dims(x: TensorLike, axis: int | tuple[int, ...]) -> Tensor:
    """`x` with new axes of length 1, at these places in the result."""
    x, given = as_tensor("expand_dims", x), _layout.as_shape("expand_dims", axis, None)
    shape = list(x.shape)
    for new in axis_numbers("expand_dims", given, x.shape + (1,) * len(given)):
        shape.insert(new, 1)
    return x.reshape(shape)


def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """The axes in the order given, or else reversed."""
    return _layout.transpose(as_tensor("transpose", x), axes)


def broadcast_to(x: TensorLike, shape: int | Sequence[int]) -> Tensor:
    """`x`, repeated to fill `shape`."""
    return _layout.broadcast_to(
        as_tensor("broadcast_to", x), _layout.as_shape("broadcast_to", shape)
    )


def repeat(x: TensorLike, repeats: ArrayLike, axis: int | None = None) -> Tensor:
    """Each entry along an axis, or else each element, several times in a row, as `np.repeat`.

    `repeats` is one count, or a count for each entry. PyTorch calls this `repeat_interleave`.
    """
    x = as_tensor("repeat", x)
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis_number("repeat", axis, x.shape))
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    # A few copies need no indices. The gradient of many is summed more accurately by `take`.
    if type(repeats) is int and 0 <= repeats <= 128:
        entries, width = math.prod(before) * length, math.prod(after)
        check_size("repeat", shape := (*before, length * repeats, *after))
        return _layout.strided(x, 0, (entries, repeats, width), (width, 0, 1)).reshape(shape)
    counts = as_indices("repeat", repeats).numpy()
    if counts.dtype != np.int64 or counts.shape not in ((), (1,), (length,)) or (counts < 0).any():
        raise ValueError(
            f"[repeat] expected one count of 0 or more, or {length} such, got {describe(repeats)}"
        )
    check_size("repeat", (sum(np.broadcast_to(counts, length).tolist()),))
    return take(x, np.repeat(np.arange(length), counts), axis)


def pad(
    x: TensorLike,
    pad_width: ArrayLike,
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    *,
    constant_values: ArrayLike = 0,
) -> Tensor:
    """`x` with more elements at the ends of its axes, as `np.pad` adds them.

    Args:
        pad_width: A pair (before, after) for each axis, the first axis first. One pair, or one
            number, serves all axes.
        mode: Where the new elements come from. All but `"constant"` repeat elements of `x`.
        constant_values: What `"constant"` adds, in any of the forms of `pad_width`.
    """
    x = as_tensor("pad", x)
    if mode not in (modes := ("constant", "edge", "reflect", "symmetric", "wrap")):
        raise ValueError(f"[pad] expected a mode among {', '.join(modes)}, got {describe(mode)}")
    fills = _pairs("constant_values", constant_values, x.ndim)
    widths = [
        whole_number("pad", "a width", n, least=0) for n in _pairs("pad_width", pad_width, x.ndim)
    ]
    if mode != "constant" and any(fills):
        raise ValueError(f'[pad] expected constant_values only with "constant", got {mode!r}')
    ends = zip(widths[::2], x.shape, widths[1::2], strict=True)
    check_size("pad", tuple(map(sum, ends)))
    if mode == "constant":
        # One node adds a run of margins that have the same value.
        margins = [(at, fill) for at, fill in enumerate(fills) if widths[at]]
        for fill, run in itertools.groupby(margins, operator.itemgetter(1)):
            places = dict(run)
            added = [width if at in places else 0 for at, width in enumerate(widths)]
            x = _pad.apply((x, np.array(fill).astype(x.dtype).item()), *added)
        return x
    for axis, length in enumerate(x.shape):
        if any(pair := widths[2 * axis : 2 * axis + 2]):
            if not length:
                raise ValueError(f"[pad] expected elements to repeat, got shape {x.shape}")
            x = take(x, _padded_positions(length, tuple(pair), mode), axis)
    return x


@functools.lru_cache(64)
def _padded_positions(length: int, widths: tuple[int, int], mode: Any) -> Tensor:
    return tensor(np.pad(np.arange(length), widths, mode))


def _pairs(name: str, given: Any, rank: int) -> list[Any]:
    """What goes before and after each axis, as one flat list."""
    if type(given) in (int, float):
        return [given] * (2 * rank)
    array = as_array("pad", given)
    try:
        pairs = array if array.shape == (rank, 2) else np.broadcast_to(array, (rank, 2))
    except ValueError:
        raise ValueError(
            f"[pad] expected {name} to be a number, a pair, or a pair for each of {rank} axes, "
            f"got {describe(given)}"
        ) from None
    return list(pairs.ravel().tolist())


def pick_along_axis(x: Tensor, indices: Tensor, axis: int, distinct: bool = True) -> Tensor:
    """`take_along_axis` with no broadcasting. If `distinct`, no line repeats an index."""
    # A parameter that is read by elements gets a gradient only for those.
    if x.ndim == 1 and not (distinct and indices.size == x.size):
        return _take_elements(x, indices)
    return _take_along_axis.apply((x, indices), axis=axis, distinct=distinct)
