"""Expressions made from numbers. `set` changes any of them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from plait import _core
from plait._base import describe
from plait.dynet._expressions.arguments import (
    Dim,
    Shape,
    as_dim,
    as_floats,
    as_shape,
    as_whole,
    dim_of,
    listed,
)
from plait.dynet._expressions.devices import check_device
from plait.dynet._expressions.expression import Expression, from_core, frontend
from plait.dynet._expressions.native import index_constant


def scalarInput(s: float, device: str = "") -> Expression:
    made = None if device else _core.filled_input(frontend, 1, 1, s)
    return inputVector([s], device) if made is None else made


def inputVector(v: Any, device: str = "") -> Expression:
    if device:
        check_device("inputVector", device)
    if (vector := _core.read_vector(frontend, v)) is not None:
        return _core.input(frontend, vector)
    values = as_floats("inputVector", v)
    if values.ndim != 1:
        raise TypeError(f"[inputVector] expected a flat list of numbers, got {describe(v)}")
    return from_core(values[None])


def vecInput(dim: int, device: str = "") -> Expression:
    check_device("vecInput", device)
    return zeros(dim)


def inputTensor(
    arr: Any, batched: bool = False, device: str = "", reusable_expr: bool = False
) -> Expression:
    """With `batched`, the last axis is the batch. A list of arrays is a batch in any case."""
    if device:
        check_device("inputTensor", device)
    if type(arr) is np.ndarray and arr.dtype.kind in "fiub" and bool(batched) < arr.ndim < 8:
        return from_core((arr.T if batched else arr.T[None]).astype(np.float32, "C", copy=False))
    if not isinstance(arr, list | np.ndarray):
        raise TypeError(f"[inputTensor] expected a list or an array, got {describe(arr)}")
    values = as_floats("inputTensor", arr)
    if isinstance(arr, list) and arr and all(isinstance(member, np.ndarray) for member in arr):
        values, batched = np.moveaxis(values, 0, -1), True
    values = values.T if batched else values.T[None]
    return from_core(np.ascontiguousarray(values if values.ndim > 1 else values.reshape(-1, 1)))


def from_columns(owner: str, v: Any, dim: Dim, batch_size: int = 1) -> Expression:
    """From a flat list in column-major order."""
    values, shape = as_floats(owner, v), as_shape(owner, dim, batch_size)
    if values.shape != (math.prod(shape),):
        raise ValueError(
            f"[{owner}] expected a flat list of {math.prod(shape)} numbers for {dim_of(shape)}, "
            f"got shape {values.shape}"
        )
    return from_core(values.reshape(shape))


class inputTensorTranspose(Expression):
    """An input from a flat array in column-major order."""

    def __new__(cls, val: Any, dim: Dim | None = None, batch_size: int = 1) -> Any:
        return from_columns(cls.__name__, val, len(val) if dim is None else dim, batch_size)


def inputMatrix(v: Sequence[float], d: tuple[int, ...]) -> Expression:
    return from_columns("inputMatrix", v, d)


def matInput(d1: int, d2: int) -> Expression:
    return zeros((d1, d2))


def from_indices(
    owner: str, idxs: Sequence[Any], dim: Sequence[int], values: Any, shape: Shape, default: float
) -> Expression:
    """`default` everywhere but at some indices into `dim`, whose elements are those of `shape`."""
    positions: Any = []
    if any(map(len, idxs)):
        checked = [index_constant(owner, *pair)._read() for pair in zip(idxs, dim, strict=True)]
        positions = np.ravel_multi_index(checked, dim, order="F")
    dense, given = np.empty(shape, np.float32), as_floats(owner, values)
    if given.shape != (len(positions),):
        raise ValueError(f"[{owner}] expected {len(positions)} values, got shape {given.shape}")
    dense[...] = as_floats(owner, default)
    dense.put(positions, given)
    return from_core(dense)


def sparse_inputTensor(
    idxs: Sequence[Any],
    values: Any,
    shape: tuple[int, ...],
    batched: bool = False,
    defval: float = 0,
    device: str = "",
) -> Expression:
    """`idxs` has a list of indices for each axis of `shape`, whose last may be the batch."""
    owner = "sparse_inputTensor"
    check_device(owner, device)
    dim = as_dim(owner, tuple(shape))
    if len(idxs) != len(dim):
        raise ValueError(f"[{owner}] expected {len(dim)} lists of indices, got {len(idxs)}")
    core_shape = as_shape(owner, dim[:-1], dim[-1]) if batched else (1, *dim[::-1])
    return from_indices(owner, idxs, dim, values, core_shape, defval)


def one_hot(d: int, idx: int | Sequence[int], device: str = "") -> Expression:
    """A list of indices gives a batch."""
    check_device("one_hot", device)
    length = as_whole("one_hot", "a length", d, 1)
    if type(idx) is int and 0 <= idx < length:
        values = np.zeros((1, length), np.float32)
        values[0, idx] = 1
        return from_core(values)
    indices = index_constant("one_hot", np.atleast_1d(listed(idx)), length, length)._read()
    values = np.zeros((len(indices), length), np.float32)
    values.put(indices, 1)
    return from_core(values)


def _filled(owner: str, dim: Dim, value: float, batch_size: int) -> Expression:
    return from_core(np.full(as_shape(owner, dim, batch_size), as_floats(owner, value)))


def constant(dim: Dim, val: float, batch_size: int = 1) -> Expression:
    made = _core.filled_input(frontend, dim, batch_size, val)
    return made or _filled("constant", dim, val, batch_size)


def zeros(dim: Dim, batch_size: int = 1) -> Expression:
    made = _core.filled_input(frontend, dim, batch_size, 0.0)
    return made or _filled("zeros", dim, 0.0, batch_size)


def ones(dim: Dim, batch_size: int = 1) -> Expression:
    made = _core.filled_input(frontend, dim, batch_size, 1.0)
    return made or _filled("ones", dim, 1.0, batch_size)


zeroes = zeros
