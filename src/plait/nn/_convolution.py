from collections.abc import Iterable
from typing import Literal

from plait import ops
from plait._base import whole_number
from plait.engine import Tensor
from plait.engine.internal import TensorLike, operation
from plait.nn import _initial
from plait.nn._module import Module
from plait.nn._sequences import as_vectors, graph_of

_affine = operation("affine", name="Conv1d")


class Conv1d(Module):
    """A convolution along a sequence. The windows of all examples run as one product.

    The weight has shape (window * inputs, outputs), with the earliest position's rows first.

    Args:
        inputs, outputs: The widths of the vectors.
        window: How many positions each output sees.
        stride: How far apart the outputs are.
        dilation: How far apart the positions of a window are.
        padding: Where zeros are added. `"same"` centres a window on each position, `"causal"` ends
            one there, `"valid"` adds none, and a number adds that many at both ends.
        bias: Whether a learned vector is added.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        window: int,
        *,
        stride: int = 1,
        dilation: int = 1,
        padding: Literal["same", "causal", "valid"] | int = "same",
        bias: bool = True,
    ) -> None:
        inputs, outputs, window, self._stride, self._dilation = _initial.sizes(
            self, inputs=inputs, outputs=outputs, window=window, stride=stride, dilation=dilation
        )
        self._span = (window - 1) * self._dilation + 1
        self._before, self._after = _margins(padding, self._span - 1)
        self.weight = _initial.glorot(window * inputs, outputs)
        self.bias = _initial.constant(outputs) if bias else None
        self._zero = ops.zeros(inputs)

    def __call__(self, inputs: Iterable[TensorLike]) -> list[Tensor]:
        """A vector for each window over a list of vectors, or over the rows of a matrix."""
        vectors = as_vectors("Conv1d", inputs, self._zero.size)
        if not vectors:
            return []
        padded = [self._zero] * self._before + vectors + [self._zero] * self._after
        if len(padded) < self._span:
            raise ValueError(
                f"[Conv1d] expected at least {self._span - self._before - self._after} positions, "
                f'got {len(vectors)}; padding="same" takes any number'
            )
        weights = [self.weight] if self.bias is None else [self.weight, self.bias]
        with graph_of(vectors):
            return [
                _affine(ops.concat(padded[start : start + self._span : self._dilation]), *weights)
                for start in range(0, len(padded) - self._span + 1, self._stride)
            ]


def _margins(padding: str | int, reach: int) -> tuple[int, int]:
    """How many zeros go before and after. A window spans `reach` positions beyond its first."""
    if not isinstance(padding, str):
        zeros = whole_number("Conv1d", "a padding", padding, least=0)
        return zeros, zeros
    named = {"same": (reach // 2, reach - reach // 2), "causal": (reach, 0), "valid": (0, 0)}
    if padding not in named:
        raise ValueError(
            f'[Conv1d] expected padding "same", "causal", "valid" or a number, got {padding!r}'
        )
    return named[padding]
