"""Arithmetic that has no operator. Operands broadcast as in NumPy."""

import math
from collections.abc import Iterable

from plait.engine import Tensor
from plait.engine.internal import TensorLike, as_tensor, operation, shortcut

_add_n, _matmul, _where = operation("add_n"), operation("matmul"), operation("where")
_maximum, _minimum = operation("maximum"), operation("minimum")
_exp, _log, _sqrt = operation("exp"), operation("log"), operation("sqrt")
_square, _sin, _cos = operation("square"), operation("sin"), operation("cos")
_erf, _floor = operation("erf"), operation("floor")
_expm1, _log1p = operation("expm1"), operation("log1p")
_stop_gradient, _logaddexp = operation("stop_gradient"), operation("logaddexp")


@shortcut(_add_n, list)
def add_n(tensors: Iterable[TensorLike]) -> Tensor:
    """The sum of tensors of one shape, as one node however many there are."""
    return _add_n.apply(tensors)


@shortcut(_matmul, 2)
def matmul(a: TensorLike, b: TensorLike) -> Tensor:
    """`a @ b`."""
    return _matmul(a, b)


@shortcut(_maximum, 2)
def maximum(a: TensorLike, b: TensorLike) -> Tensor:
    """The larger of each pair. On a tie, the gradient goes to `a`."""
    return _maximum(a, b)


@shortcut(_minimum, 2)
def minimum(a: TensorLike, b: TensorLike) -> Tensor:
    """The smaller of each pair. On a tie, the gradient goes to `a`."""
    return _minimum(a, b)


def clip(x: TensorLike, low: TensorLike | None = None, high: TensorLike | None = None) -> Tensor:
    """`x`, held between the bounds that are given."""
    x = as_tensor("clip", x)
    x = x if low is None else _maximum(x, low)
    return x if high is None else _minimum(x, high)


def where(condition: TensorLike, a: TensorLike, b: TensorLike) -> Tensor:
    """`a` where the bool `condition` holds, and `b` elsewhere."""
    return _where(condition, a, b)


def stop_gradient(x: TensorLike) -> Tensor:
    """The value of `x`, through which no gradient flows."""
    return _stop_gradient(x)


def abs(x: TensorLike) -> Tensor:
    """The absolute value."""
    return as_tensor("abs", x).__abs__()


@shortcut(_square)
def square(x: TensorLike) -> Tensor:
    """`x * x`."""
    return _square(x)


@shortcut(_sqrt)
def sqrt(x: TensorLike) -> Tensor:
    """The square root."""
    return _sqrt(x)


@shortcut(_exp)
def exp(x: TensorLike) -> Tensor:
    """The exponential."""
    return _exp(x)


@shortcut(_log)
def log(x: TensorLike) -> Tensor:
    """The natural logarithm."""
    return _log(x)


@shortcut(_expm1)
def expm1(x: TensorLike) -> Tensor:
    """`exp(x) - 1`, which keeps its digits when `x` is near zero."""
    return _expm1(x)


@shortcut(_log1p)
def log1p(x: TensorLike) -> Tensor:
    """`log(1 + x)`, which keeps its digits when `x` is near zero."""
    return _log1p(x)


@shortcut(_logaddexp, 2)
def logaddexp(a: TensorLike, b: TensorLike) -> Tensor:
    """`log(exp(a) + exp(b))`, without overflow."""
    return _logaddexp(a, b)


def sin(x: TensorLike) -> Tensor:
    """The sine."""
    return _sin(x)


def cos(x: TensorLike) -> Tensor:
    """The cosine."""
    return _cos(x)


def erf(x: TensorLike) -> Tensor:
    """The error function."""
    return _erf(x)


def floor(x: TensorLike) -> Tensor:
    """The largest whole number not above `x`. Floats stay floats."""
    return _floor(x)


def isnan(x: TensorLike) -> Tensor:
    """Whether each element is NaN."""
    x = as_tensor("isnan", x)
    return x != x


def isfinite(x: TensorLike) -> Tensor:
    """Whether each element is neither NaN nor infinite."""
    x = as_tensor("isfinite", x)
    return (x > -math.inf) & (x < math.inf)
