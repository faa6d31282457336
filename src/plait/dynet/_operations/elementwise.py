"""Functions of each element, and of pairs of elements."""

import functools
from collections.abc import Callable

from plait.dynet._expressions.arguments import as_number
from plait.dynet._expressions.composed import composed
from plait.dynet._expressions.devices import check_device
from plait.dynet._expressions.expression import Expression, operation
from plait.dynet._expressions.layout import alike
from plait.dynet._expressions.native import shape_of
from plait.engine.internal import shortcut

_to_device = operation("to_device")
# Operations of several operands fuse with their neighbours only if they broadcast as those do.
_elu, _floor = operation("elu", batch_first=True), operation("floor")
_cmult = operation("multiply", batch_first=True, name="cmult", numbers=False)
_cdiv = operation("divide", batch_first=True, name="cdiv", numbers=False)
# Swapped, because at a tie DyNet gives the gradient to the second operand.
_maximum = operation("maximum", batch_first=True, swapped=True)
_minimum = operation("minimum", batch_first=True, swapped=True)

_scale_gradient = operation("scale_gradient", batch_first=True)
_straight_through = operation("straight_through", batch_first=True)
_round = operation("round")

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _native(name: str, primitive: str = "") -> Callable[[Expression], Expression]:
    apply = operation(primitive or name, name=name)

    def function(x: Expression) -> Expression:
        return apply(x)

    function.__name__ = function.__qualname__ = name
    return shortcut(apply)(function)


abs, square, sqrt, exp, log, erf = map(_native, ["abs", "square", "sqrt", "exp", "log", "erf"])
sin, cos, tan, asin, acos, atan = map(_native, ["sin", "cos", "tan", "asin", "acos", "atan"])
sinh, cosh, tanh = map(_native, ["sinh", "cosh", "tanh"])
asinh, acosh, atanh = map(_native, ["asinh", "acosh", "atanh"])
softsign, log_sigmoid, lgamma = map(_native, ["softsign", "log_sigmoid", "lgamma"])
logistic, rectify = _native("logistic", "sigmoid"), _native("rectify", "relu")
nobackprop = _native("nobackprop", "stop_gradient")


def cube(x: Expression) -> Expression:
    return _cmult(square(x), x)


def elu(x: Expression, alpha: float = 1.0) -> Expression:
    return _elu(x, as_number("elu", "an alpha", alpha))


@composed
def selu(x: Expression) -> Expression:
    return elu(x, _SELU_ALPHA) * _SELU_SCALE


@composed
def silu(x: Expression, beta: float = 1.0) -> Expression:
    shape_of("silu", x)
    return _cmult(x, logistic(x * as_number("silu", "a beta", beta)))


@shortcut(_cmult, 2)
def cmult(x: Expression, y: Expression) -> Expression:
    return _cmult(x, y)


@shortcut(_cdiv, 2)
def cdiv(x: Expression, y: Expression) -> Expression:
    return _cdiv(x, y)


@composed
def pow(x: Expression, y: Expression) -> Expression:
    """`y` is one number."""
    shape_of("pow", x), shape_of("pow", y)
    return x**y


@composed
def bmax(x: Expression, y: Expression) -> Expression:
    return _maximum(*alike("bmax", [x, y]))


@composed
def bmin(x: Expression, y: Expression) -> Expression:
    return _minimum(*alike("bmin", [x, y]))


@composed
def emax(xs: list[Expression]) -> Expression:
    return functools.reduce(_maximum, alike("emax", xs))


def scale_gradient(x: Expression, lambd: float = 1.0) -> Expression:
    """`x` itself, with its gradient multiplied by `lambd`."""
    return _scale_gradient(x, as_number("scale_gradient", "a factor", lambd))


def flip_gradient(x: Expression) -> Expression:
    return _scale_gradient(x, -1.0)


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


@composed
def ceil(x: Expression, gradient_mode: str) -> Expression:
    shape_of("ceil", x)
    return with_gradient_mode("ceil", -_floor(-x), x, gradient_mode)


def round(x: Expression, gradient_mode: str) -> Expression:
    """Halves go away from zero."""
    return with_gradient_mode("round", _round(x), x, gradient_mode)


def to_device(e: Expression, device_str: str) -> Expression:
    number = check_device("to_device", device_str)
    shape_of("to_device", e)
    return e if e._device == number else _to_device.apply((e,), device=number)
