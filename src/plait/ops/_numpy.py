"""NumPy's functions in plait's operations, for tensors that are being trained.

Each has NumPy's names and defaults. A call with any other option is left to NumPy.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from plait.engine.internal import as_tensor, numpy_equivalents
from plait.ops import _activations, _arithmetic, _einsum, _linear_algebra, _shapes


def _on_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*[as_tensor(function.__name__, x) for x in operands])


def _concatenate(arrays: Any, /, axis: int | None = 0) -> Any:
    if axis is None:
        return _shapes.concat([_shapes.reshape(x, -1) for x in arrays])
    return _shapes.concat(list(arrays), axis)


def _dot(a: Any, b: Any) -> Any:
    a, b = as_tensor("dot", a), as_tensor("dot", b)
    if not a.ndim or not b.ndim:
        return a * b
    return a @ b if b.ndim <= 2 else None


def _norm(x: Any, *, axis: Any = None, keepdims: bool = False) -> Any:
    return _linear_algebra.norm(x, axis=axis, keepdims=keepdims)


_SAME_NAMES = "abs cos exp expm1 log log1p logaddexp maximum minimum sin sqrt square"

numpy_equivalents.update(
    {
        **{getattr(np, name): getattr(_arithmetic, name) for name in _SAME_NAMES.split()},
        np.tanh: _activations.tanh,
        np.add: _on_tensors(operator.add),
        np.subtract: _on_tensors(operator.sub),
        np.multiply: _on_tensors(operator.mul),
        np.divide: _on_tensors(operator.truediv),
        np.power: _on_tensors(operator.pow),
        np.negative: _on_tensors(operator.neg),
        np.matmul: _on_tensors(operator.matmul),
        np.concatenate: _concatenate,
        np.dot: _dot,
        np.linalg.norm: _norm,
        np.stack: lambda arrays, axis=0: _shapes.stack(list(arrays), axis),
        np.where: lambda condition, x, y, /: _arithmetic.where(np.asarray(condition) != 0, x, y),
        np.clip: lambda a, a_min, a_max: _arithmetic.clip(a, a_min, a_max),
        np.outer: lambda a, b: _shapes.reshape(a, (-1, 1)) * _shapes.reshape(b, (1, -1)),
        np.ravel: lambda a: a.reshape(-1),
        np.reshape: lambda a, /, shape: a.reshape(shape),
        np.squeeze: lambda a, axis=None: a.squeeze(axis),
        np.expand_dims: lambda a, axis: _shapes.expand_dims(a, axis),
        np.broadcast_to: lambda array, shape: _shapes.broadcast_to(array, shape),
        np.cumsum: lambda a, axis=None: a.cumsum(axis),
        np.var: lambda a, axis=None, *, ddof=0, keepdims=False: a.var(axis, keepdims, ddof=ddof),
        np.std: lambda a, axis=None, *, ddof=0, keepdims=False: a.std(axis, keepdims, ddof=ddof),
        np.einsum: lambda spec, *xs: _einsum.einsum(spec, *xs) if isinstance(spec, str) else None,
    }
)
