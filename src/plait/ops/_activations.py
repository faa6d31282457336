"""Activation functions, element by element."""

from typing import Literal

from plait._base import describe
from plait.engine import Tensor
from plait.engine.internal import TensorLike, operation, shortcut

_tanh, _sigmoid = operation("tanh"), operation("sigmoid")
_relu, _softplus = operation("relu"), operation("softplus")
_log_sigmoid, _gelu, _silu = operation("log_sigmoid"), operation("gelu"), operation("silu")
_gelu_tanh = operation("gelu_tanh", name="gelu")
_leaky_relu, _elu = operation("leaky_relu"), operation("elu")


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


@shortcut(_softplus)
def softplus(x: TensorLike) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    return _softplus(x)


@shortcut(_log_sigmoid)
def log_sigmoid(x: TensorLike) -> Tensor:
    """`log(sigmoid(x))`, without underflow."""
    return _log_sigmoid(x)


def leaky_relu(x: TensorLike, slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `slope * x` elsewhere."""
    return _leaky_relu(x, slope)


def elu(x: TensorLike, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return _elu(x, alpha)


@shortcut(_gelu)
def gelu(x: TensorLike, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`x` times the normal distribution function at `x`.

    With `approximate="tanh"` it is `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`, the
    form that GPT-2 and Gemma were trained with.
    """
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise ValueError(
            f'[gelu] expected approximate to be "none" or "tanh", got {describe(approximate)}'
        )
    return _gelu(x) if approximate == "none" else _gelu_tanh(x)


@shortcut(_silu)
def silu(x: TensorLike) -> Tensor:
    """`x * sigmoid(x)`."""
    return _silu(x)
