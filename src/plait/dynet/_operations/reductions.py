"""Sums, means, moments, extremes and norms."""

import math
from collections.abc import Sequence

from plait._base import describe
from plait.dynet._expressions.arguments import as_whole, core_axis
from plait.dynet._expressions.composed import composed
from plait.dynet._expressions.expression import Expression, operation
from plait.dynet._expressions.layout import alike, flat, move_axis
from plait.dynet._expressions.native import shape_of, view
from plait.dynet._operations.elementwise import abs, cdiv, cmult, nobackprop, square
from plait.engine.internal import shortcut

_add_n = operation("add_n", name="esum", numbers=False)
_stack = operation("stack", name="logsumexp", numbers=False).apply
_sum, _max, _min = operation("sum", axis=-1, keep_axis=True), operation("max"), operation("min")
_as_vector = operation("reshape", shape=[1, -1])
_sum_batches = operation("sum", axis=0, keep_axis=True)
_logsumexp = operation("logsumexp")
_cumsum, _norm = operation("cumsum"), operation("norm", axis=-1, keep_axis=True)


@composed
def _sum_broadcast(xs: list[Expression]) -> Expression:
    return _add_n.apply(alike("esum", xs))


@shortcut(_add_n, list, one_batch=True)
def esum(xs: list[Expression]) -> Expression:
    return _sum_broadcast(xs)


def average(xs: list[Expression]) -> Expression:
    return esum(xs) / len(xs)


@shortcut(operation("stack", axis=-1, numbers=False), list, one_batch=True)
def _side_by_side(xs: list[Expression]) -> Expression:
    return _stack(alike("logsumexp", xs), axis=-1)


def logsumexp(xs: list[Expression]) -> Expression:
    """The log of the sum of exponentials over the list, element by element."""
    return _logsumexp(_side_by_side(xs))


@composed
def logsumexp_dim(x: Expression, d: int = 0) -> Expression:
    shape = shape_of("logsumexp_dim", x)
    if d:
        x = move_axis(x, core_axis("logsumexp_dim", d, shape), -1)
    return _logsumexp.apply((x,), keep_axis=len(shape) == 2)


@composed
def max_dim(x: Expression, d: int = 0) -> Expression:
    shape = shape_of("max_dim", x)
    return _max.apply((x,), axis=core_axis("max_dim", d, shape), keep_axis=len(shape) == 2)


@composed
def min_dim(x: Expression, d: int = 0) -> Expression:
    shape = shape_of("min_dim", x)
    return _min.apply((x,), axis=core_axis("min_dim", d, shape), keep_axis=len(shape) == 2)


@composed
def cumsum(x: Expression, d: int = 0) -> Expression:
    shape = shape_of("cumsum", x)
    if as_whole("cumsum", "an axis", d, 0) >= len(shape) - 1:  # That axis has length 1.
        return x
    return _cumsum.apply((x,), axis=core_axis("cumsum", d, shape))


def _axes(owner: str, x: Expression, d: Sequence[int], with_batch: bool) -> set[int]:
    if not isinstance(d, list):
        raise TypeError(f"[{owner}] expected a list of axes, got {describe(d)}")
    shape = shape_of(owner, x)
    return {core_axis(owner, each, shape) for each in d} | ({0} if with_batch else set())


def _sum_keeping(x: Expression, axes: set[int]) -> Expression:
    for axis in axes:
        x = _sum.apply((x,), axis=axis)
    return x


def _mean_keeping(x: Expression, axes: set[int], count: int = 0) -> Expression:
    shape = x._shape
    return _sum_keeping(x, axes) / (count or math.prod(shape[axis] for axis in axes))


def _centred(x: Expression, axes: set[int]) -> Expression:
    """`x` less its mean. The second pass removes the first mean's rounding error."""
    x = x - nobackprop(_mean_keeping(x, axes))
    return x - _mean_keeping(x, axes)


def _root_mean_square(x: Expression, axes: set[int]) -> Expression:
    count = math.prod(x._shape[axis] for axis in axes)
    for axis in axes:
        x = _norm.apply((x,), axis=axis)
    return x / math.sqrt(count) if axes else abs(x)


def _drop(x: Expression, axes: set[int]) -> Expression:
    shape = x._shape
    rest = [shape[axis] for axis in range(1, len(shape)) if axis not in axes]
    return view(x, shape[0], *(rest or [1]))


@composed
def sum_dim(x: Expression, d: list[int], b: bool = False, n: int = 0) -> Expression:
    """Over the axes `d`, and with `b` over the batch too."""
    axes = _axes("sum_dim", x, d, b)
    return _drop(_sum_keeping(x, axes), axes)


@composed
def mean_dim(x: Expression, d: list[int], b: bool, n: int = 0) -> Expression:
    """A positive `n` is the divisor, in place of the number of elements."""
    axes = _axes("mean_dim", x, d, b)
    return _drop(_mean_keeping(x, axes, as_whole("mean_dim", "a divisor", n, 0)), axes)


@composed
def moment_dim(x: Expression, d: list[int], r: int, b: bool, n: int = 0) -> Expression:
    shape_of("moment_dim", x)
    order = as_whole("moment_dim", "an order", r, 1)
    return mean_dim(square(x) if order == 2 else x**order, d, b, n)


@composed
def std_dim(x: Expression, d: list[int], b: bool, n: int = 0) -> Expression:
    """As in DyNet, `n` has no effect."""
    axes = _axes("std_dim", x, d, b)
    return _drop(_root_mean_square(_centred(x, axes), axes), axes)


def sum_elems(x: Expression) -> Expression:
    shape = x._shape if type(x) is Expression else shape_of("sum_elems", x)
    if len(shape) == 2:
        return _sum(x)
    return _sum(_as_vector(x) if shape[0] == 1 else view(x, shape[0], -1))


@composed
def mean_elems(x: Expression) -> Expression:
    return mean_dim(flat("mean_elems", x), [0], False)


@composed
def moment_elems(x: Expression, r: int) -> Expression:
    return moment_dim(flat("moment_elems", x), [0], r, False)


@composed
def std_elems(x: Expression) -> Expression:
    return std_dim(flat("std_elems", x), [0], False)


@shortcut(_sum_batches)
def sum_batches(x: Expression) -> Expression:
    return _sum_batches(x)


@composed
def mean_batches(x: Expression) -> Expression:
    return sum_batches(x) / x._shape[0]


@composed
def moment_batches(x: Expression, r: int) -> Expression:
    return moment_dim(x, [], r, True)


@composed
def std_batches(x: Expression) -> Expression:
    return std_dim(x, [], True)


def squared_norm(x: Expression) -> Expression:
    return sum_elems(square(x))


@composed
def l2_norm(x: Expression) -> Expression:
    return _norm(flat("l2_norm", x))


@composed
def layer_norm(x: Expression, g: Expression, b: Expression) -> Expression:
    axes = set(range(1, len(shape_of("layer_norm", x))))
    centred = _centred(x, axes)
    return cmult(g, cdiv(centred, _root_mean_square(centred, axes) + 1e-8)) + b


@composed
def weight_norm(w: Expression, g: Expression) -> Expression:
    if math.prod(shape_of("weight_norm", g)[1:]) != 1:
        raise ValueError(f"[weight_norm] expected one number as the gain, got {g.dim()}")
    return cmult(w, cdiv(flat("weight_norm", g), l2_norm(w)))
