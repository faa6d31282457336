"""Expressions made from numbers. `set` changes any of them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from plait import _core
from plait._base import as_array, describe
from plait.dynet._expressions.arguments import Dim, as_dim, as_indices, as_shape, check_device
from plait.dynet._expressions.expression import Expression
from plait.dynet._expressions.native import dim_of, from_core, operation

_as_vector = operation("reshape", shape=[1, -1])


def scalarInput(s: float, device: str = "") -> Expression:
    return inputVector([s], device)


def inputVector(v: Any, device: str = "") -> Expression:
    if device:
        check_device("inputVector", device)
    values = as_array("inputVector", list(v) if isinstance(v, Iterator) else v, np.float32)
    if values.ndim != 1:
        raise TypeError(f"[inputVector] expected a flat list of numbers, got {describe(v)}")
    return _as_vector(_core.constant(Expression, values))


def vecInput(dim: int, device: str = "") -> Expression:
    check_device("vecInput", device)
    return zeros(dim)


def inputTensor(
    arr: Any, batched: bool = False, device: str = "", reusable_expr: bool = False
) -> Expression:
    """With `batched`, the last axis is the batch. A list of arrays is a batch in any case."""
    check_device("inputTensor", device)
    if not isinstance(arr, list | np.ndarray):
        raise TypeError(f"[inputTensor] expected a list or an array, got {describe(arr)}")
    values = as_array("inputTensor", arr, np.float32)
    if isinstance(arr, list) and arr and all(isinstance(member, np.ndarray) for member in arr):
        values, batched = np.moveaxis(values, 0, -1), True
    values = values.T if batched else values.T[None]
    if values.size == 0:
        raise ValueError(f"[inputTensor] expected at least one number, got {describe(arr)}")
    return from_core(np.ascontiguousarray(values if values.ndim > 1 else values.reshape(-1, 1)))


def from_columns(owner: str, v: Any, dim: Dim, batch_size: int = 1) -> Expression:
    """From a flat list in column-major order."""
    values, shape = as_array(owner, v, np.float32), as_shape(owner, dim, batch_size)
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


def from_positions(
    owner: str, positions: Any, values: Any, dim: Dim, batch_size: int, default: float
) -> Expression:
    """`default` everywhere but at some positions, counted in column-major order."""
    dense = np.full(as_shape(owner, dim, batch_size), as_array(owner, default), np.float32)
    given = as_array(owner, values, np.float32)
    if given.shape != (len(positions),):
        raise ValueError(f"[{owner}] expected {len(positions)} values, got shape {given.shape}")
    if given.size:
        dense.reshape(-1)[as_indices(owner, positions, dense.size)] = given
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
    positions: Any = []
    if any(len(indices) for indices in idxs):
        checked = [as_indices(owner, *pair) for pair in zip(idxs, dim, strict=True)]
        positions = np.ravel_multi_index(checked, dim, order="F")
    member, batch_size = (dim[:-1], dim[-1]) if batched else (dim, 1)
    return from_positions(owner, positions, values, member, batch_size, defval)


def one_hot(d: int, idx: int | Sequence[int], device: str = "") -> Expression:
    """A list of indices gives a batch."""
    check_device("one_hot", device)
    indices = as_indices("one_hot", np.atleast_1d(idx), d)
    return from_core((indices[:, None] == np.arange(d)).astype(np.float32))


def constant(dim: Dim, val: float, batch_size: int = 1) -> Expression:
    shape = as_shape("constant", dim, batch_size)
    return from_core(np.full(shape, as_array("constant", val), np.float32))


def zeros(dim: Dim, batch_size: int = 1) -> Expression:
    return from_core(np.zeros(as_shape("zeros", dim, batch_size), np.float32))


def ones(dim: Dim, batch_size: int = 1) -> Expression:
    return from_core(np.ones(as_shape("ones", dim, batch_size), np.float32))


zeroes = zeros
