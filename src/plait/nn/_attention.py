"""Attention. It works on one matrix for each sequence, and sequences of any lengths batch."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from plait import ops
from plait._base import BOOL, real_number
from plait.engine import Tensor, tensor
from plait.engine.internal import TensorLike, as_tensor, draw_key, graph_for, operation
from plait.nn import _initial
from plait.nn._layers import Linear
from plait.nn._module import Module
from plait.nn._sequences import as_matrix, graph_of

_NAME = "MultiHeadAttention"
# The score of a masked key. It is finite, so that a query with no visible key does not give NaN.
_MASKED_SCORE = float(np.finfo(np.float32).min)
_attention = operation("attention", name=_NAME)


@dataclass(frozen=True, eq=False)
class AttentionMemory:
    """The keys and values of a sequence, from `MultiHeadAttention.remember`."""

    _layer: "MultiHeadAttention"
    _keys: Tensor  # (length, width), as are the values.
    _values: Tensor

    def __len__(self) -> int:
        return len(self._keys)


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
        rows = as_matrix(_NAME, inputs, self._width)
        return list(self._attend(rows, memory, mask, causal)) if len(rows) else []

    def weights(
        self,
        inputs: Iterable[TensorLike],
        memory: Iterable[TensorLike] | AttentionMemory | None = None,
        *,
        mask: TensorLike | None = None,
        causal: bool = False,
    ) -> Tensor:
        """The weights that a call would use, before dropout, of shape (heads, queries, keys)."""
        rows = _not_empty(as_matrix(_NAME, inputs, self._width))
        with graph_of([rows]):
            queries, memory = self._project(rows, memory)
            visible = self._visible(len(rows), len(memory), mask, causal)
            scores = self._by_head(queries) @ self._by_head(memory._keys).transpose(0, 2, 1)
            if visible is None:
                return ops.softmax(scores)
            return ops.where(visible, ops.softmax(ops.where(visible, scores, _MASKED_SCORE)), 0.0)

    def remember(
        self, inputs: Iterable[TensorLike], earlier: AttentionMemory | None = None
    ) -> AttentionMemory:
        """Project keys and values once, for many calls. They are appended to `earlier`'s."""
        rows = _not_empty(as_matrix(_NAME, inputs, self._memory_width))
        keys, values = self.key(rows), self.value(rows)
        if earlier is not None:
            earlier = self._memory(earlier)
            keys, values = ops.concat([earlier._keys, keys]), ops.concat([earlier._values, values])
        return AttentionMemory(self, keys, values)

    def _attend(
        self,
        rows: Tensor,
        memory: Iterable[TensorLike] | AttentionMemory | None,
        mask: TensorLike | None,
        causal: bool,
    ) -> Tensor:
        """A call's outputs, as the rows of one matrix."""
        with graph_of([rows]):
            queries, memory = self._project(rows, memory)
            visible = self._visible(len(rows), len(memory), mask, causal)
            operands: tuple[TensorLike, ...] = (queries, memory._keys, memory._values)
            graph = graph_for(queries) or graph_for(memory._keys)
            if self.dropout and graph is not None and graph.train:
                operands += (True if visible is None else visible, self.dropout, draw_key(graph))
            elif visible is not None:
                operands += (visible, 0.0, 0)
            return self.output(_attention.apply(operands, heads=self._heads))

    def _project(
        self, rows: Tensor, memory: Iterable[TensorLike] | AttentionMemory | None
    ) -> tuple[Tensor, AttentionMemory]:
        """The scaled queries, and what they attend to."""
        # The scaling comes last, since the engine merges only neighbouring products of one input.
        queries, memory = self.query(rows), self._memory(rows if memory is None else memory)
        return queries * (self._width // self._heads) ** -0.5, memory

    def _memory(self, given: Iterable[TensorLike] | AttentionMemory) -> AttentionMemory:
        if not isinstance(given, AttentionMemory):
            return self.remember(given)
        if given._layer is not self:
            raise ValueError(f"[{_NAME}] expected what this layer remembered, got another's")
        return given

    def _by_head(self, rows: Tensor) -> Tensor:
        """The rows in the shape (heads, length, width of a head)."""
        return rows.reshape(len(rows), self._heads, -1).transpose(1, 0, 2)

    def _visible(
        self, queries: int, keys: int, mask: TensorLike | None, causal: bool
    ) -> Tensor | None:
        """Which keys each query may see, or None if all may see all."""
        if causal and keys < queries:
            raise ValueError(
                f"[{_NAME}] expected a key for each of {queries} causal queries, got {keys}"
            )
        visible = None if mask is None else _checked_mask(mask, (self._heads, queries, keys))
        if causal and queries > 1:
            past = tensor(np.tri(queries, keys, keys - queries, bool))
            return past if visible is None else visible & past
        return visible


def _not_empty(rows: Tensor) -> Tensor:
    if not len(rows):
        raise ValueError(f"[{_NAME}] expected at least one vector, got none")
    return rows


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
