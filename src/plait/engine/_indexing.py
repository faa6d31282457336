"""`tensor[key]`, by NumPy's rules."""

import functools
import math
from typing import Any

import numpy as np

from plait import _core
from plait._base import BOOL, FLOAT32, describe
from plait.engine import _layout
from plait.engine._native import T, as_indices, as_tensor, operation

_take = operation("take", wrap_negative=True, name="index")


def index(x: T, key: Any) -> T:
    if type(key) is slice and x._shape:
        return _slice(x, [key])
    if type(key) is list and (key := _entry(key))._dtype != BOOL:
        return _take(x, key)
    given = [_entry(entry) for entry in (key if isinstance(key, tuple) else (key,))]
    if len(given) == 1 and _is_mask(mask := given[0]) and mask.ndim > 1 and mask._shape == x._shape:
        return _take(_layout.reshape.apply((x,), -1), np.flatnonzero(mask._read()))
    if any(map(_is_mask, given)):
        given = _without_masks(given, x._shape)
    if len(given) == 1 and _picks(given[0]):
        return _take(x, given[0])  # A parameter is read by rows.
    entries = _without_ellipsis(given, x._shape)
    if not any(isinstance(entry, _core.Handle) for entry in entries):
        return _slice(x, entries)

    # Beside an array, integers count as arrays too.
    axes = [axis for axis, entry in enumerate(entries) if _picks(entry)]
    x = _slice(x, [slice(None) if _picks(entry) else entry for entry in entries])
    places = [place for place, entry in enumerate(given) if _picks(entry)]
    first = axes[0]
    if places[-1] - places[0] >= len(places):  # They are apart, so their axes go to the front.
        x = _layout.transpose(x, axes + [axis for axis in range(len(x._shape)) if axis not in axes])
        first = 0
    return _pick(x, first, [entries[axis] for axis in axes])


def _picks(entry: object) -> bool:
    return isinstance(entry, int | _core.Handle)


def _entry(entry: Any) -> Any:
    if entry is None or entry is Ellipsis or isinstance(entry, slice) or type(entry) is int:
        return entry
    if isinstance(entry, np.integer):
        return int(entry)
    if not isinstance(entry, _core.Handle | list | tuple | range | np.ndarray):
        raise TypeError(f"[index] expected integers, slices or arrays, got {describe(entry)}")
    indices = as_indices("index", entry)
    if indices._dtype == FLOAT32 or (indices._dtype == BOOL and not indices._shape):
        raise TypeError(f"[index] expected integer indices, got {indices.dtype}")
    if indices._dtype == BOOL and indices._graph is not None:
        raise TypeError(
            "[index] expected integer indices or a constant mask, got a mask computed in a graph; "
            "use where, which keeps the shape, or read the mask with x[mask.numpy()]"
        )
    return indices


def _is_mask(entry: object) -> bool:
    return isinstance(entry, _core.Handle) and entry._dtype == BOOL


def _without_masks(entries: list[Any], shape: tuple[int, ...]) -> list[Any]:
    """In place of a mask, the positions where it is true: an array for each axis that it covers."""
    spread = [
        each for entry in entries for each in [entry] * (entry.ndim if _is_mask(entry) else 1)
    ]
    by_axis = [entry for entry in _without_ellipsis(spread, shape) if entry is not None]
    covered = tuple(length for length, entry in zip(shape, by_axis, strict=True) if _is_mask(entry))
    given = tuple(length for mask in filter(_is_mask, entries) for length in mask._shape)
    if given != covered:
        raise IndexError(f"[index] expected a mask of shape {covered}, got {given}")
    return [
        _entry(each)
        for entry in entries
        for each in (entry._read().nonzero() if _is_mask(entry) else [entry])
    ]


def _without_ellipsis(entries: list[Any], shape: tuple[int, ...]) -> list[Any]:
    """One entry for each axis, besides any None."""
    ellipses = [place for place, entry in enumerate(entries) if entry is Ellipsis]
    used = sum(entry is not None for entry in entries) - len(ellipses)
    if len(ellipses) > 1:
        raise IndexError(f"[index] expected at most one ellipsis, got {len(ellipses)}")
    if used > len(shape):
        raise IndexError(
            f"[index] expected at most {len(shape)} indices for shape {shape}, got {used}"
        )
    place = ellipses[0] if ellipses else len(entries)
    return [*entries[:place], *[slice(None)] * (len(shape) - used), *entries[place + 1 :]]


def _slice(x: T, entries: list[Any]) -> T:
    """The axes beyond the last entry stay whole."""
    lengths, steps = x._shape, _layout.strides_of(x._shape)
    axis, offset, shape, strides = 0, 0, [], []
    for entry in entries:
        if entry is None:
            shape.append(1)
            strides.append(0)
            continue
        length, stride = lengths[axis], steps[axis]
        axis += 1
        if isinstance(entry, int):
            if not -length <= entry < length:
                raise IndexError(
                    f"[index] expected an index from {-length} to {length - 1}, got {entry}"
                )
            offset += entry % length * stride
            continue
        try:
            chosen = range(length)[entry]
        except (TypeError, ValueError) as error:
            raise type(error)(f"[index] {error}, got {entry}") from None
        offset += chosen.start * stride
        shape.append(len(chosen))
        strides.append(chosen.step * stride if len(chosen) > 1 else 0)
    return _layout.strided(x, offset, [*shape, *lengths[axis:]], [*strides, *steps[axis:]])


@functools.lru_cache(16)
def positions(length: int) -> Any:
    """Kept, so that picking a few elements of a tall tensor does not cost its whole height."""
    return as_tensor("index", np.arange(length))


def _pick(x: T, first: int, indices: list[Any]) -> T:
    """Index neighbouring axes together, by treating them as one."""
    if len(indices) == 1:
        return _take.apply((x, indices[0]), axis=first)
    end = first + len(indices)
    lengths = x._shape[first:end]
    flat: Any = 0
    for entry, length in zip(indices, lengths, strict=True):
        # Picking from a range checks each index against its own axis, and makes it positive.
        flat = flat * length + _take(positions(length), entry)
    merged = _layout.reshape.apply((x,), *x._shape[:first], math.prod(lengths), *x._shape[end:])
    return _take.apply((merged, flat), axis=first)
