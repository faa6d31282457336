"""Norms and determinants."""

import math
from typing import Any, Literal

import numpy as np

from plait._base import Array, real_number
from plait.engine import Tensor
from plait.engine.internal import Axes, TensorLike, as_tensor, axis_numbers, operation, power_norm
from plait.ops._custom import custom_op
from plait.ops._shapes import ones

_rms_norm, _chain_rule = operation("rms_norm"), operation("chain_rule")


def norm(
    x: TensorLike,
    ord: float | Literal["fro"] | None = None,
    axis: Axes = None,
    keepdims: bool = False,
) -> Tensor:
    """`np.linalg.norm`: by default the Euclidean length, whose gradient at zero is zero.

    Along one axis, `ord` is any number or infinity. Along two, it is `"fro"`, or plus or minus 1
    or infinity.
    """
    x = as_tensor("norm", x)
    axes = axis_numbers("norm", axis, x.shape)
    if ord is None or (ord == "fro" and len(axes) == 2) or (ord == 2 and len(axes) == 1):
        return power_norm(x, 2, tuple(axes), keepdims)
    if len(axes) == 1:
        return _vector_norm(x, ord, axes[0], keepdims)
    if len(axes) != 2 or ord not in (1, -1, math.inf, -math.inf):
        raise ValueError(
            '[norm] expected one axis, or two with an ord of "fro", 1, -1, inf or -inf, '
            f"got ord={ord!r} for {len(axes)} axes"
        )
    rows, columns = axis if isinstance(axis, tuple | list) else axes
    summed, compared = (rows, columns) if abs(ord) == 1 else (columns, rows)
    sums = _vector_norm(x, 1, summed, True)
    result = _vector_norm(sums, math.copysign(math.inf, ord), compared, True)
    return result if keepdims else result.squeeze(tuple(axes))


def _vector_norm(x: Tensor, ord: float | str, axis: int, keepdims: bool) -> Tensor:
    sizes = abs(x if x.dtype == np.float32 else x.astype(float))
    if ord == 0:
        return (x != 0).sum(axis, keepdims).astype(float)
    if ord == 1 or (ord == math.inf and not x.shape[axis]):
        return sizes.sum(axis, keepdims)
    if ord in (math.inf, -math.inf):
        return sizes.max(axis, keepdims) if ord == math.inf else sizes.min(axis, keepdims)
    return power_norm(x, real_number("norm", "an ord", ord, -math.inf), (axis,), keepdims)


def rms_norm(x: TensorLike, weight: TensorLike | None = None, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * weight`, with the mean taken along the last axis.

    `weight` is a vector as long as that axis.
    """
    if weight is None:
        x = as_tensor("rms_norm", x)
        if not x.shape:
            raise ValueError("[rms_norm] expected a last axis, got shape ()")
        weight = ones(x.shape[-1])
    return _rms_norm(x, weight, real_number("rms_norm", "eps", eps))


def slogdet(x: TensorLike) -> tuple[Tensor, Tensor]:
    """The sign of a square matrix's determinant, and the logarithm of its absolute value.

    A singular matrix gives 0 and minus infinity. Any axes before the last two list matrices.
    NumPy computes it, in float64, on the host.
    """
    x = as_tensor("slogdet", x)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError(f"[slogdet] expected square matrices, got shape {x.shape}")
    both = _slogdet(x)
    return both[0], both[1]


def _slogdet_forward(x: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.stack(np.linalg.slogdet(x.astype(float)), 1)


def _slogdet_backward(gradient: Array, output: Array, x: Array) -> Array:
    weight = gradient[:, 1, ..., None, None]
    return np.where(weight == 0, 0, weight * _transposed_inverse(x))


def _transposed_inverse(x: Array) -> Array:
    """NaN for a singular matrix."""
    inverse, invertible = np.full(x.shape, np.nan), np.isfinite(_slogdet_forward(x)[:, 1])
    inverse[invertible] = np.linalg.inv(x[invertible].astype(float))
    return inverse.swapaxes(-1, -2)


def _inverse_gradient(gradient: Any, output: Any, x: object) -> Any:
    """For arrays and for tensors."""
    return -output @ gradient.transpose(*range(gradient.ndim - 2), -1, -2) @ output


_inverse = custom_op(
    _transposed_inverse,
    _inverse_gradient,
    shape=lambda shape: shape,
    name="slogdet",
    vjp=_inverse_gradient,
)
_slogdet = custom_op(
    _slogdet_forward,
    _slogdet_backward,
    shape=lambda shape: (2, *shape[:-2]),
    name="slogdet",
    vjp=lambda gradient, output, x: _chain_rule(gradient[1, ..., None, None], _inverse(x)),
)
