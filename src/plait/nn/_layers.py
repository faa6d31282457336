import math
from collections.abc import Iterable
from typing import overload

import numpy as np

from plait import ops
from plait._base import Array, describe, real_number
from plait.engine import Tensor
from plait.engine.internal import TensorLike, as_tensor, operation, shortcut
from plait.nn import _initial
from plait.nn._module import Module
from plait.nn._sequences import graph_of

_affine = operation("affine", name="Linear")
_layer_norm = operation("layer_norm", name="LayerNorm")
_rms_norm = operation("rms_norm", name="RMSNorm")


class Linear(Module):
    """`x @ weight + bias`, on the last axis. The weight has shape (inputs, outputs)."""

    _transposed_in_pytorch = ("weight",)

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        inputs, outputs = _initial.sizes(self, inputs=inputs, outputs=outputs)
        self.weight = _initial.glorot(inputs, outputs)
        self.bias = _initial.constant(outputs) if bias else None

    @shortcut(_affine, 2, picks=(1, "weight", "bias"))
    def __call__(self, x: TensorLike) -> Tensor:
        """The outputs for a vector, or for each row of a larger tensor."""
        return _affine(x, self.weight) if self.bias is None else _affine(x, self.weight, self.bias)


class Bilinear(Module):
    """For each output, `a @ matrix @ b + bias`, with a matrix of its own.

    The weight has shape (left, outputs * right): the outputs' matrices lie side by side.
    """

    def __init__(self, left: int, right: int, outputs: int, bias: bool = True) -> None:
        left, self._right, outputs = _initial.sizes(self, left=left, right=right, outputs=outputs)
        bound = math.sqrt(3 / (left * self._right))
        self.weight = _initial.uniform((left, outputs * self._right), bound)
        self.bias = _initial.constant(outputs) if bias else None

    def __call__(self, a: TensorLike, b: TensorLike) -> Tensor:
        """The outputs for two vectors, or for each pair of rows. Other axes broadcast."""
        a, b = as_tensor("Bilinear", a), as_tensor("Bilinear", b)
        (left, columns), right = self.weight.shape, self._right
        if a.shape[-1:] != (left,) or b.shape[-1:] != (right,):
            raise ValueError(
                f"[Bilinear] expected last axes of {left} and {right}, "
                f"got shapes {a.shape} and {b.shape}"
            )
        with graph_of([a, b]):
            matrices = (a @ self.weight).reshape(*a.shape[:-1], columns // right, right)
        outputs = (matrices @ b.reshape(*b.shape, 1)).squeeze(-1)
        return outputs if self.bias is None else outputs + self.bias


class LayerNorm(Module):
    """Gives the last axis zero mean and unit variance, and then a learned scale and shift."""

    def __init__(self, width: int, eps: float = 1e-5, bias: bool = True) -> None:
        (width,) = _initial.sizes(self, width=width)
        self.eps = real_number("LayerNorm", "eps", eps)
        self.weight = _initial.constant(width, 1)
        self.bias = _initial.constant(width) if bias else None

    @shortcut(_layer_norm, 2, picks=(1, "weight", "eps", "bias"))
    def __call__(self, x: TensorLike) -> Tensor:
        """`x` normalised, with the same shape."""
        bias = [] if self.bias is None else [self.bias]
        return _layer_norm(x, self.weight, self.eps, *bias)


class RMSNorm(Module):
    """Divides the last axis by its root mean square, and then gives it a learned scale."""

    def __init__(self, width: int, eps: float = 1e-6) -> None:
        (width,) = _initial.sizes(self, width=width)
        self.eps = real_number("RMSNorm", "eps", eps)
        self.weight = _initial.constant(width, 1)

    @shortcut(_rms_norm, 2, picks=(1, "weight", "eps"))
    def __call__(self, x: TensorLike) -> Tensor:
        """`x` normalised, with the same shape."""
        return _rms_norm(x, self.weight, self.eps)


class Dropout(Module):
    """`plait.dropout` at a fixed rate. The graph, not the layer, says whether it is on."""

    def __init__(self, rate: float = 0.5) -> None:
        self.rate = real_number("Dropout", "a rate", rate, 0, 1)

    def __call__(self, x: TensorLike) -> Tensor:
        """`x` with some elements zeroed, if its graph is for training."""
        return ops.dropout(x, self.rate)


class SequenceDropout(Module):
    """Dropout that zeroes the same elements at every position of a sequence.

    Each call draws a new mask. Gal and Ghahramani (2016) call this variational dropout.
    """

    def __init__(self, rate: float = 0.5) -> None:
        self.rate = real_number("SequenceDropout", "a rate", rate, 0, 1)

    @overload
    def __call__(self, sequence: Tensor | Array) -> Tensor: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, sequence: Iterable[TensorLike]) -> list[Tensor]: ...
    def __call__(self, sequence: Iterable[TensorLike]) -> Tensor | list[Tensor]:
        """A list for a list of vectors, or a matrix for a matrix with a row for each position."""
        if isinstance(sequence, Tensor | np.ndarray):
            matrix = as_tensor("SequenceDropout", sequence)
            if matrix.ndim < 2:
                raise ValueError(
                    f"[SequenceDropout] expected a row for each position, got shape {matrix.shape}"
                )
            return self._masked([matrix], matrix.shape[1:])[0]
        if not isinstance(sequence, Iterable):
            raise TypeError(f"[SequenceDropout] expected a sequence, got {describe(sequence)}")
        vectors = [x if type(x) is Tensor else as_tensor("SequenceDropout", x) for x in sequence]
        if len(shapes := {x._shape for x in vectors}) > 1:
            raise ValueError(f"[SequenceDropout] expected one shape, got {sorted(shapes)}")
        return self._masked(vectors, *shapes) if vectors else []

    def _masked(self, tensors: list[Tensor], shape: tuple[int, ...]) -> list[Tensor]:
        ones = ops.ones(shape)
        with graph_of(tensors):
            mask = ops.dropout(ones, self.rate)
        return tensors if mask is ones else [x * mask for x in tensors]
