"""Activation functions, element by element."""

import math

from plait.engine import Tensor
from plait.engine.internal import TensorLike, as_tensor, operation, shortcut
from plait.ops._arithmetic import erf, exp, minimum, where

_tanh, _sigmoid = operation("tanh"), operation("sigmoid")
_relu, _softplus = operation("relu"), operation("softplus")


@shortcut(_tanh)
def tanh(x: TensorLike) -> Tensor:
    """The hyperbolic tangent."""
    return _tanh(x)


@shortcut(_sigmoid)
def sigmoid(x: TensorLike) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _sigmoid(x)


@shortcut(_relu)
def relu(x: TensorLike) -> Tensor:
    """`maximum(x, 0)`."""
    return _relu(x)


def softplus(x: TensorLike) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    return _softplus(x)


def log_sigmoid(x: TensorLike) -> Tensor:
    """`log(sigmoid(x))`, without underflow."""
    return -_softplus(-as_tensor("log_sigmoid", x))


def leaky_relu(x: TensorLike, slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `slope * x` elsewhere."""
    x = as_tensor("leaky_relu", x)
    return where(x > 0.0, x, x * slope)


def elu(x: TensorLike, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    x = as_tensor("elu", x)
    return where(x > 0.0, x, (exp(minimum(x, 0.0)) - 1.0) * alpha)


def gelu(x: TensorLike) -> Tensor:
    """`x` times the normal distribution function at `x`."""
    x = as_tensor("gelu", x)
    return x * (erf(x * math.sqrt(0.5)) * 0.5 + 0.5)


def silu(x: TensorLike) -> Tensor:
    """`x * sigmoid(x)`."""
    x = as_tensor("silu", x)
    return x * _sigmoid(x)
