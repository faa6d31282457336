"""Functions of each element, and of pairs of elements."""

import functools

from plait.dynet._expressions.arguments import as_number, check_device
from plait.dynet._expressions.expression import Expression
from plait.dynet._expressions.layout import alike
from plait.dynet._expressions.native import numpy_operation, operation, shape_of
from plait.engine.internal import shortcut

_abs, _exp, _log = operation("abs"), operation("exp"), operation("log")
_sqrt, _square, _erf = operation("sqrt"), operation("square"), operation("erf")
_sin, _cos, _tanh = operation("sin"), operation("cos"), operation("tanh")
_logistic, _rectify = operation("sigmoid", name="logistic"), operation("relu", name="rectify")
_log_sigmoid, _floor = operation("log_sigmoid"), operation("floor")
_stop_gradient = operation("stop_gradient", name="nobackprop")
_elu = operation("elu")
_cmult = operation("multiply", batch_first=True, name="cmult", numbers=False)
_cdiv = operation("divide", batch_first=True, name="cdiv", numbers=False)
# Swapped, because at a tie DyNet gives the gradient to the second operand.
_maximum = operation("maximum", batch_first=True, swapped=True)
_minimum = operation("minimum", batch_first=True, swapped=True)

# Sums such as `fixed + (x - fixed) * factor` would turn an infinity into NaN.
_scale_gradient = numpy_operation(
    "scale_gradient", lambda x, factor: x, lambda gradient, output, x, factor: gradient * factor
)
_straight_through = numpy_operation(
    "straight_through", lambda steps, x: steps, lambda gradient, output, steps, x: (None, gradient)
)

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@shortcut(_abs)
def abs(x: Expression) -> Expression:
    return _abs(x)


@shortcut(_exp)
def exp(x: Expression) -> Expression:
    return _exp(x)


@shortcut(_log)
def log(x: Expression) -> Expression:
    return _log(x)


@shortcut(_sqrt)
def sqrt(x: Expression) -> Expression:
    return _sqrt(x)


@shortcut(_square)
def square(x: Expression) -> Expression:
    return _square(x)


def cube(x: Expression) -> Expression:
    return _cmult(_square(x), x)


@shortcut(_erf)
def erf(x: Expression) -> Expression:
    return _erf(x)


@shortcut(_sin)
def sin(x: Expression) -> Expression:
    return _sin(x)


@shortcut(_cos)
def cos(x: Expression) -> Expression:
    return _cos(x)


@shortcut(_tanh)
def tanh(x: Expression) -> Expression:
    return _tanh(x)


@shortcut(_logistic)
def logistic(x: Expression) -> Expression:
    return _logistic(x)


@shortcut(_log_sigmoid)
def log_sigmoid(x: Expression) -> Expression:
    return _log_sigmoid(x)


@shortcut(_rectify)
def rectify(x: Expression) -> Expression:
    return _rectify(x)


def elu(x: Expression, alpha: float = 1.0) -> Expression:
    return _elu(x, as_number("elu", "an alpha", alpha))


def selu(x: Expression) -> Expression:
    return elu(x, _SELU_ALPHA) * _SELU_SCALE


def silu(x: Expression, beta: float = 1.0) -> Expression:
    shape_of("silu", x)
    return _cmult(x, _logistic(x * as_number("silu", "a beta", beta)))


@shortcut(_cmult, 2)
def cmult(x: Expression, y: Expression) -> Expression:
    return _cmult(x, y)


@shortcut(_cdiv, 2)
def cdiv(x: Expression, y: Expression) -> Expression:
    return _cdiv(x, y)


def pow(x: Expression, y: Expression) -> Expression:
    """`y` is one number."""
    shape_of("pow", x), shape_of("pow", y)
    return x**y


def bmax(x: Expression, y: Expression) -> Expression:
    return _maximum(*alike("bmax", [x, y]))


def bmin(x: Expression, y: Expression) -> Expression:
    return _minimum(*alike("bmin", [x, y]))


def emax(xs: list[Expression]) -> Expression:
    return functools.reduce(_maximum, alike("emax", xs))


@shortcut(_stop_gradient)
def nobackprop(x: Expression) -> Expression:
    return _stop_gradient(x)


def scale_gradient(x: Expression, lambd: float = 1.0) -> Expression:
    """`x` itself, with its gradient multiplied by `lambd`."""
    return _scale_gradient(x, factor=as_number("scale_gradient", "a factor", lambd))


def flip_gradient(x: Expression) -> Expression:
    return scale_gradient(x, -1.0)


def with_gradient_mode(owner: str, steps: Expression, x: Expression, mode: str) -> Expression:
    """`steps` is a step function of `x`. Its gradient is zero or straight-through, by `mode`."""
    if mode == "zero_gradient":
        return steps
    if mode == "straight_through_gradient":
        return _straight_through(steps, x)
    raise ValueError(
        f"[{owner}] expected 'zero_gradient' or 'straight_through_gradient', got {mode!r}"
    )


def floor(x: Expression, gradient_mode: str) -> Expression:
    return with_gradient_mode("floor", _floor(x), x, gradient_mode)


def ceil(x: Expression, gradient_mode: str) -> Expression:
    shape_of("ceil", x)
    return with_gradient_mode("ceil", -_floor(-x), x, gradient_mode)


def to_device(e: Expression, device_str: str) -> Expression:
    check_device("to_device", device_str)
    shape_of("to_device", e)
    return e
