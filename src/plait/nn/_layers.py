from plait import ops
from plait._base import real_number
from plait.engine import Tensor
from plait.engine.internal import TensorLike, as_tensor, layer_shortcut, operation
from plait.nn import _initial
from plait.nn._module import Module

_affine = operation("affine", name="Linear")
_standardize = operation("standardize", name="LayerNorm")


class Linear(Module):
    """`x @ weight + bias`, on the last axis. The weight has shape (inputs, outputs)."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        inputs, outputs = _initial.sizes(self, inputs=inputs, outputs=outputs)
        self.weight = _initial.glorot(inputs, outputs)
        self.bias = _initial.constant(outputs) if bias else None

    @layer_shortcut(_affine, 1, "weight", "bias")
    def __call__(self, x: TensorLike) -> Tensor:
        """The outputs for a vector, or for each row of a larger tensor."""
        return _affine(x, self.weight) if self.bias is None else _affine(x, self.weight, self.bias)


class LayerNorm(Module):
    """Gives the last axis zero mean and unit variance, and then a learned scale and shift."""

    def __init__(self, width: int, eps: float = 1e-5) -> None:
        (width,) = _initial.sizes(self, width=width)
        self.eps = real_number("LayerNorm", "eps", eps)
        self.weight = _initial.constant(width, 1)
        self.bias = _initial.constant(width)

    def __call__(self, x: TensorLike) -> Tensor:
        """`x` normalised, with the same shape."""
        x, width = as_tensor("LayerNorm", x), self.weight.size
        if x.shape[-1:] != (width,):
            raise ValueError(f"[LayerNorm] expected a last axis of {width}, got shape {x.shape}")
        return _standardize(x, self.eps) * self.weight + self.bias


class Dropout(Module):
    """`plait.dropout` at a fixed rate. The graph, not the layer, says whether it is on."""

    def __init__(self, rate: float = 0.5) -> None:
        self.rate = real_number("Dropout", "a rate", rate, 0, 1)

    def __call__(self, x: TensorLike) -> Tensor:
        """`x` with some elements zeroed, if its graph is for training."""
        return ops.dropout(x, self.rate)
