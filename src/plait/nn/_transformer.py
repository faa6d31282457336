from collections.abc import Callable, Iterable

from plait import ops
from plait._base import describe, real_number
from plait.engine import Tensor
from plait.engine.internal import TensorLike, operation
from plait.nn import _initial
from plait.nn._attention import MultiHeadAttention
from plait.nn._layers import LayerNorm, Linear
from plait.nn._low_rank import AdaptedLinear
from plait.nn._module import Module
from plait.nn._sequences import as_matrix, is_traced_matrix

_NAME = "TransformerEncoderLayer"
_affine = operation("affine", name="Linear")


class TransformerEncoderLayer(Module):
    """Self-attention and then a feed-forward network, each with a residual and a layer norm.

    It takes one sequence, with no padding. Sequences of different lengths batch together. Its parts
    are `attention`, `attention_norm`, the `Linear` layers `expand` and `contract`, and
    `feedforward_norm`.

    Args:
        width: The width of the inputs and the outputs.
        heads: How many heads the attention has.
        hidden: The width inside the feed-forward network. By default it is `4 * width`.
        dropout: The rate of dropout on the output of each of the two halves.
        attention_dropout: The rate on the attention weights, if it is not `dropout`.
        activation: The function inside the feed-forward network.
        norm_first: Normalises the input of each half. By default, as in BERT, it is the sum of the
            input and the output that is normalised.
        eps: What the layer norms add to the variance.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        hidden: int | None = None,
        *,
        dropout: float = 0.1,
        attention_dropout: float | None = None,
        activation: Callable[[Tensor], Tensor] = ops.gelu,
        norm_first: bool = False,
        eps: float = 1e-5,
    ) -> None:
        (self._width,) = _initial.sizes(self, width=width)
        (hidden,) = _initial.sizes(self, hidden=4 * width if hidden is None else hidden)
        if not callable(activation):
            raise TypeError(
                f"[{_NAME}] expected an activation such as plait.relu, got {describe(activation)}"
            )
        self.dropout = real_number(_NAME, "a dropout rate", dropout, 0, 1)
        self.activation, self.norm_first = activation, bool(norm_first)
        self.attention = MultiHeadAttention(
            width, heads, dropout=dropout if attention_dropout is None else attention_dropout
        )
        self.attention_norm = LayerNorm(width, eps)
        self.expand, self.contract = Linear(width, hidden), Linear(hidden, width)
        self.feedforward_norm = LayerNorm(width, eps)

    def __call__(
        self, inputs: Iterable[TensorLike], *, mask: TensorLike | None = None, causal: bool = False
    ) -> Tensor:
        """A matrix of shape (length, width), from one of that shape or from a list of vectors.

        Args:
            mask, causal: As for `MultiHeadAttention`.
        """
        if is_traced_matrix(inputs):
            x = inputs
        elif not len(x := as_matrix(_NAME, inputs, self._width)):
            return x
        if self.norm_first:
            x = x + self._attend(self.attention_norm(x), mask, causal)
            return x + self._feed_forward(self.feedforward_norm(x))
        x = self.attention_norm(x + self._attend(x, mask, causal))
        return self.feedforward_norm(x + self._feed_forward(x))

    def _attend(self, x: Tensor, mask: TensorLike | None, causal: bool) -> Tensor:
        return ops.dropout(self.attention._attend(x, None, mask, causal), self.dropout)

    def _feed_forward(self, x: Tensor) -> Tensor:
        return ops.dropout(self.contract(self.activation(self.expand(x))), self.dropout)


def with_residual(x: Tensor, layer: Linear, inputs: Tensor) -> Tensor:
    """`x + layer(inputs)`, as one operation if `x` can take the place of a bias."""
    if type(layer) is Linear and layer.bias is None:
        return _affine(inputs, layer.weight, x)
    if type(layer) is AdaptedLinear and layer.bias is None:
        return layer._plus(inputs, x)
    return x + layer(inputs)
