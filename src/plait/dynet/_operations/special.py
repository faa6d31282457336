"""Functions of each element that are too rare to have a kernel, in NumPy."""

import math
from collections.abc import Callable

import numpy as np

from plait._base import Array
from plait.dynet._expressions.expression import Expression
from plait.dynet._expressions.native import numpy_operation
from plait.dynet._operations.elementwise import with_gradient_mode

_Function = Callable[[Array], Array]


def _function(name: str, value: _Function, slope: _Function) -> Callable[..., Expression]:
    # In float32, a slope such as 1 / sqrt(1 - x * x) cancels or overflows.
    apply = numpy_operation(name, value, lambda gradient, y, x: gradient * slope(x.astype(float)))

    def function(x: Expression) -> Expression:
        return apply(x)

    function.__name__ = function.__qualname__ = name
    return function


def _log_gamma(x: Array) -> Array:
    poles = (x <= 0) & (x == np.floor(x))
    finite = np.vectorize(math.lgamma, otypes=[float])(np.where(poles, 1, x))
    return np.where(poles, np.inf, finite)


def _digamma(x: Array) -> Array:
    """Reflect to the right of 1/2, step up by 6, and there use the asymptotic series."""
    right = np.where(x < 0.5, 1 - x, x)
    far = right + 6
    series = np.log(far) - 1 / (2 * far) - far**-2 / 12 + far**-4 / 120 - far**-6 / 252
    value = series - sum(1 / (right + step) for step in range(6))
    reflected: Array = np.where(x < 0.5, value - np.pi / np.tan(np.pi * x), value)
    return reflected


tan = _function("tan", np.tan, lambda x: 1 / np.cos(x) ** 2)
sinh = _function("sinh", np.sinh, np.cosh)
cosh = _function("cosh", np.cosh, np.sinh)
asin = _function("asin", np.arcsin, lambda x: 1 / np.sqrt(1 - x * x))
acos = _function("acos", np.arccos, lambda x: -1 / np.sqrt(1 - x * x))
atan = _function("atan", np.arctan, lambda x: 1 / (1 + x * x))
asinh = _function("asinh", np.arcsinh, lambda x: 1 / np.sqrt(x * x + 1))
acosh = _function("acosh", np.arccosh, lambda x: 1 / np.sqrt(x * x - 1))
atanh = _function("atanh", np.arctanh, lambda x: 1 / (1 - x * x))
softsign = _function("softsign", lambda x: x / (1 + abs(x)), lambda x: (1 + abs(x)) ** -2)
lgamma = _function("lgamma", _log_gamma, _digamma)

_round = numpy_operation("round", lambda x: np.trunc(x.astype(float) + np.copysign(0.5, x)), None)


def round(x: Expression, gradient_mode: str) -> Expression:
    """Halves go away from zero."""
    return with_gradient_mode("round", _round(x), x, gradient_mode)
