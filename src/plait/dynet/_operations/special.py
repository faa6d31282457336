"""The logarithm of the gamma function, which is too rare to have a kernel, in NumPy."""

import math

import numpy as np

from plait._base import Array
from plait.dynet._expressions.expression import Expression
from plait.dynet._expressions.native import composed, numpy_operation, shape_of


def _log_gamma(x: Array) -> Array:
    poles = (x <= 0) & (x == np.floor(x))
    finite = np.fromiter(map(math.lgamma, np.where(poles, 1, x).ravel().tolist()), float, x.size)
    return np.where(poles, np.inf, finite.reshape(x.shape))


def _digamma(x: Array) -> Array:
    """Reflect to the right of 1/2, step up by 6, and there use the asymptotic series."""
    right = np.where(x < 0.5, 1 - x, x)
    far = right + 6
    series = np.log(far) - 1 / (2 * far) - far**-2 / 12 + far**-4 / 120 - far**-6 / 252
    value = series - sum(1 / (right + step) for step in range(6))
    reflected: Array = np.where(x < 0.5, value - np.pi / np.tan(np.pi * x), value)
    return reflected


_lgamma = numpy_operation(
    "lgamma", _log_gamma, lambda gradient, y, x: gradient * _digamma(x.astype(float))
)


@composed
def lgamma(x: Expression) -> Expression:
    shape_of("lgamma", x)
    return _lgamma(x)
