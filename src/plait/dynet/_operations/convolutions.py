"""Convolutions and pooling. An image is (height, width, channels)."""

from collections.abc import Sequence

import numpy as np

from plait._base import Array
from plait.dynet._expressions.arguments import Shape, as_whole, core_axis, dim_of
from plait.dynet._expressions.composed import composed
from plait.dynet._expressions.expression import Expression, operation
from plait.dynet._expressions.layout import alike, expect_axes, permute, strided, with_rank
from plait.dynet._expressions.native import numpy_operation, shape_of, view

_pad = operation("pad").apply
_max, _sum = operation("max", axis=-1), operation("sum", axis=-1)

_LOWEST = float(np.finfo(np.float32).min)


def _pair(owner: str, what: str, given: Sequence[int]) -> list[int]:
    """As in DyNet, numbers after the second are ignored."""
    if len(given := list(given)) < 2:
        raise ValueError(f"[{owner}] expected {what} of two numbers, got {given}")
    return [as_whole(owner, what, length, 1) for length in given[:2]]


def _margins(length: int, window: int, step: int) -> tuple[int, int]:
    """With these, a window starts every `step` elements. Odd padding has more at the end."""
    missing = max((length - 1) // step * step + window - length, 0)
    return missing // 2, missing - missing // 2


def _windows(
    owner: str, x: Expression, size: Sequence[int], stride: Sequence[int], fill: float | None
) -> Expression:
    """Every window, as (batch, across, down, channels, window's width, window's height)."""
    (high, wide), (down, across) = _pair(owner, "a window", size), _pair(owner, "a stride", stride)
    image = expect_axes(owner, x, 3)
    if fill is not None:
        width, height = image._shape[2:]
        margins = *_margins(width, wide, across), *_margins(height, high, down)
        image = _pad((image, fill), 0, 0, 0, 0, *margins) if any(margins) else image
    batch, channels, width, height = image._shape
    if high > height or wide > width:
        raise ValueError(f"[{owner}] expected a window that fits {x.dim()}, got {(high, wide)}")
    places = (width - wide) // across + 1, (height - high) // down + 1
    strides = channels * width * height, across * height, down, width * height, height, 1
    return strided(image, 0, (batch, *places, channels, wide, high), strides)


@composed
def conv2d(
    x: Expression, f: Expression, stride: Sequence[int], is_valid: bool = True
) -> Expression:
    """`f` is (height, width, channels in, channels out). Unless `is_valid`, zeros pad the image."""
    filters = expect_axes("conv2d", f, 4)
    filter_batch, count, channels, wide, high = filters._shape
    windows = _windows("conv2d", x, (high, wide), stride, None if is_valid else 0.0)
    batch, across, down, given = windows._shape[:4]
    if given != channels:
        raise ValueError(f"[conv2d] expected an image with {channels} channels, got {x.dim()}")
    weights = permute(view(filters, filter_batch, count, -1), (0, 2, 1))
    responses = weights * view(windows, batch, across * down, -1)
    return view(permute(responses, (0, 2, 1)), -1, count, across, down)


@composed
def conv2d_bias(
    x: Expression, f: Expression, b: Expression, stride: Sequence[int], is_valid: bool = True
) -> Expression:
    image, bias = conv2d(x, f, stride, is_valid), expect_axes("conv2d_bias", b, 1)
    if bias._shape[1] != image._shape[1]:
        raise ValueError(f"[conv2d_bias] expected {image._shape[1]} biases, got {b.dim()}")
    return image + view(bias, *bias._shape, 1, 1)


@composed
def maxpooling2d(
    x: Expression, ksize: Sequence[int], stride: Sequence[int], is_valid: bool = True
) -> Expression:
    windows = _windows("maxpooling2d", x, ksize, stride, None if is_valid else _LOWEST)
    largest = _max(view(windows, *windows._shape[:4], -1))
    return with_rank(permute(largest, (0, 3, 1, 2)), max(len(x._shape), 3))


@composed
def filter1d_narrow(x: Expression, y: Expression) -> Expression:
    """Slide filters (rows, width, filters) along the columns of `x`. Each gives a row."""
    matrix, filters = expect_axes("filter1d_narrow", x, 2), expect_axes("filter1d_narrow", y, 3)
    batch, count, width, rows = filters._shape
    if rows != matrix._shape[2]:
        raise ValueError(f"[filter1d_narrow] expected equal heights, got {x.dim()} and {y.dim()}")
    responses = conv2d(matrix, view(filters, batch, count, 1, width, rows), (1, 1))
    return permute(view(responses, *responses._shape[:3]), (0, 2, 1))


@composed
def kmh_ngram(x: Expression, v: int) -> Expression:
    """The sum of each `v` neighbouring columns."""
    v = as_whole("kmh_ngram", "a length", v, 1)
    batch, columns, rows = expect_axes("kmh_ngram", x, 2)._shape
    if v > columns:
        raise ValueError(f"[kmh_ngram] expected a window that fits {x.dim()}, got {(1, v)}")
    windows = strided(x, 0, (batch, v, columns - v + 1, rows), (columns * rows, rows, rows, 1))
    return _sum.apply((windows,), axis=1)


@composed
def fold_rows(x: Expression, nrows: int = 2) -> Expression:
    """The sum of each `nrows` neighbouring rows."""
    batch, columns, rows = expect_axes("fold_rows", x, 2)._shape
    if rows % (nrows := as_whole("fold_rows", "a number of rows", nrows, 1)):
        raise ValueError(f"[fold_rows] expected a multiple of {nrows} rows, got {x.dim()}")
    return _sum(view(x, batch, columns, rows // nrows, nrows))


def _best_positions(x: Array, k: int, axis: int) -> Array:
    return np.sort(np.argsort(-x, axis, kind="stable").take(range(k), axis), axis)


def _kmax_backward(gradient: Array, output: Array, x: Array, k: int, axis: int) -> Array:
    flow = np.zeros_like(x)
    np.put_along_axis(flow, _best_positions(x, k, axis), gradient, axis)
    return flow


def _kmax_shape(shape: Shape, k: int, axis: int) -> Shape:
    return (*shape[:axis], k, *shape[axis:][1:])


_kmax = numpy_operation(
    "kmax_pooling",
    lambda x, k, axis: np.take_along_axis(x, _best_positions(x, k, axis), axis),
    _kmax_backward,
    _kmax_shape,
)


@composed
def kmax_pooling(x: Expression, k: int, d: int = 1) -> Expression:
    """The `k` largest elements along an axis, in the order that they had."""
    shape = shape_of("kmax_pooling", x)
    axis = core_axis("kmax_pooling", d, shape)
    if (k := as_whole("kmax_pooling", "a count", k, 1)) > shape[axis]:
        raise ValueError(f"[kmax_pooling] expected {k} elements on axis {d}, got {dim_of(shape)}")
    return _kmax(x, k=k, axis=axis - len(shape))


def _convolve(u: Array, v: Array) -> Array:
    return np.fft.irfft(np.fft.rfft(u) * np.fft.rfft(v), u.shape[-1])


def _correlate(u: Array, v: Array) -> Array:
    return np.fft.irfft(np.fft.rfft(u).conj() * np.fft.rfft(v), u.shape[-1])


_circ_conv = numpy_operation(
    "circ_conv", _convolve, lambda g, output, u, v: (_correlate(v, g), _correlate(u, g))
)
_circ_corr = numpy_operation(
    "circ_corr", _correlate, lambda g, output, u, v: (_correlate(g, v), _convolve(u, g))
)


@composed
def circ_conv(u: Expression, v: Expression) -> Expression:
    return _circ_conv(*alike("circ_conv", [expect_axes("circ_conv", u, 1), v]))


@composed
def circ_corr(u: Expression, v: Expression) -> Expression:
    return _circ_corr(*alike("circ_corr", [expect_axes("circ_corr", u, 1), v]))
