"""Attention.

Each position is projected separately, so projections batch across sequences of any length.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from plait import ops
from plait._base import BOOL, real_number
from plait.engine import Tensor, tensor
from plait.engine.internal import TensorLike, as_tensor
from plait.nn import _initial
from plait.nn._layers import Linear
from plait.nn._module import Module
from plait.nn._sequences import as_vectors, graph_of

_NAME = "MultiHeadAttention"
# The score of a masked key. It is finite, so that a query with no visible key does not give NaN.
_MASKED_SCORE = float(np.finfo(np.float32).min)


@dataclass(frozen=True, eq=False)
class AttentionMemory:
    """The keys and values of a sequence, from `MultiHeadAttention.remember`."""

    _layer: "MultiHeadAttention"
    _keys: Tensor  # (heads, width of a head, length)
    _values: Tensor  # (heads, length, width of a head)

    def __len__(self) -> int:
        return self._keys.shape[-1]


class MultiHeadAttention(Module):
    """Scaled dot-product attention with several heads (Vaswani and others, 2017).

    Its projections are the `Linear` layers `query`, `key`, `value` and `output`.

    Args:
        width: The width of the inputs and the outputs, which the heads share equally.
        heads: How many heads there are.
        memory_width: The width of the vectors attended to, if it is not `width`.
        dropout: The rate of dropout on the attention weights.
    """

    def __init__(
        self, width: int, heads: int, *, memory_width: int | None = None, dropout: float = 0.0
    ) -> None:
        memory_width = width if memory_width is None else memory_width
        self._width, self._heads, self._memory_width = _initial.sizes(
            self, width=width, heads=heads, memory_width=memory_width
        )
        if width % heads:
            raise ValueError(f"[{_NAME}] expected a width that {heads} heads divide, got {width}")
        self.dropout = real_number(_NAME, "a dropout rate", dropout, 0, 1)
        self.query = Linear(width, width)
        self.key, self.value = Linear(memory_width, width), Linear(memory_width, width)
        self.output = Linear(width, width)

    def __call__(
        self,
        inputs: Iterable[TensorLike],
        memory: Iterable[TensorLike] | AttentionMemory | None = None,
        *,
        mask: TensorLike | None = None,
        causal: bool = False,
    ) -> list[Tensor]:
        """An output for each vector of a list, or for each row of a matrix.

        Args:
            inputs: What the queries are made from.
            memory: What they attend to: other vectors, the result of `remember`, or else `inputs`.
            mask: Bools that broadcast to (heads, queries, keys), true where a query may see a key.
                A query that may see none attends to zeros.
            causal: Hides from each query the keys after it. The last query is at the last key.
        """
        vectors = as_vectors(_NAME, inputs, self._width)
        if not vectors:
            return []
        with graph_of(vectors):
            memory = self._memory(vectors if memory is None else memory)
            weights = ops.dropout(self._weights(vectors, memory, mask, causal), self.dropout)
            mixed = (weights @ memory._values).transpose(1, 0, 2).reshape(-1, self._width)
            return list(map(self.output.__call__, mixed))

    def weights(
        self,
        inputs: Iterable[TensorLike],
        memory: Iterable[TensorLike] | AttentionMemory | None = None,
        *,
        mask: TensorLike | None = None,
        causal: bool = False,
    ) -> Tensor:
        """The weights that a call would use, before dropout, of shape (heads, queries, keys)."""
        vectors = as_vectors(_NAME, inputs, self._width)
        with graph_of(vectors):
            return self._weights(
                vectors, self._memory(vectors if memory is None else memory), mask, causal
            )

    def remember(
        self, inputs: Iterable[TensorLike], earlier: AttentionMemory | None = None
    ) -> AttentionMemory:
        """Project keys and values once, for many calls. They are appended to `earlier`'s."""
        vectors = as_vectors(_NAME, inputs, self._memory_width)
        keys = self._by_head(self.key, vectors).transpose(1, 2, 0)
        values = self._by_head(self.value, vectors).transpose(1, 0, 2)
        if earlier is not None:
            earlier = self._memory(earlier)
            keys = ops.concat([earlier._keys, keys], 2)
            values = ops.concat([earlier._values, values], 1)
        return AttentionMemory(self, keys, values)

    def _memory(self, given: Iterable[TensorLike] | AttentionMemory) -> AttentionMemory:
        if not isinstance(given, AttentionMemory):
            return self.remember(given)
        if given._layer is not self:
            raise ValueError(f"[{_NAME}] expected what this layer remembered, got another's")
        return given

    def _by_head(self, projection: Linear, vectors: list[Tensor]) -> Tensor:
        """The projected vectors, in the shape (length, heads, width of a head)."""
        if not vectors:
            raise ValueError(f"[{_NAME}] expected at least one vector, got none")
        return ops.stack(list(map(projection.__call__, vectors))).reshape(
            len(vectors), self._heads, -1
        )

    def _weights(
        self, vectors: list[Tensor], memory: AttentionMemory, mask: TensorLike | None, causal: bool
    ) -> Tensor:
        queries = self._by_head(self.query, vectors).transpose(1, 0, 2)
        scores = (queries @ memory._keys) * queries.shape[-1] ** -0.5
        earlier = len(memory) - len(vectors)
        if causal and earlier < 0:
            raise ValueError(
                f"[{_NAME}] expected a key for each of {len(vectors)} causal queries, "
                f"got {len(memory)}"
            )
        visible = None if mask is None else _checked_mask(mask, scores.shape)
        if causal and len(vectors) > 1:
            past = tensor(np.tri(len(vectors), len(memory), earlier, bool))
            visible = past if visible is None else visible & past
        if visible is None:
            return ops.softmax(scores)
        weights = ops.softmax(ops.where(visible, scores, _MASKED_SCORE))
        return weights if mask is None else ops.where(visible, weights, 0.0)


def _checked_mask(given: TensorLike, shape: tuple[int, ...]) -> Tensor:
    mask = as_tensor(_NAME, given)
    if mask._dtype != BOOL:
        raise TypeError(
            f"[{_NAME}] expected a mask of bools, true where a key may be seen, got {mask.dtype}"
        )
    lengths = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.ndim > len(shape) or any(own not in (1, wanted) for own, wanted in lengths):
        raise ValueError(
            f"[{_NAME}] expected a mask that broadcasts to (heads, queries, keys) = {shape}, "
            f"got shape {mask.shape}"
        )
    return mask
