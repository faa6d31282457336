"""Attention. It works on one matrix for each sequence, and sequences of any lengths batch."""

from collections.abc import Iterable

import numpy as np

from plait import ops
from plait._base import BOOL, CPU, real_number
from plait.engine import Tensor, tensor
from plait.engine.internal import NarrowParameter, TensorLike, as_tensor, graph_for
from plait.nn import _initial
from plait.nn._cache import AttentionMemory, Pass, append_in, attend_in, joined
from plait.nn._cache_sources import sources_of
from plait.nn._layers import Linear
from plait.nn._module import Module
from plait.nn._sequences import as_matrix, graph_of, is_traced_matrix
from plait.ops.internal import as_bias, attend

_NAME = "MultiHeadAttention"
# The score of a masked key. It is finite, so that a query with no visible key does not give NaN.
_MASKED_SCORE = float(np.finfo(np.float32).min)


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
            queries, step = self._by_head(self.query(rows)), None
            if isinstance(memory, AttentionMemory):
                step = self._pass(queries, memory, 0, in_pieces=True)
                keys = joined(step.store[0])[0]  # type: ignore[arg-type]
            else:
                keys = self._by_head(self.key(self._seen(rows if memory is None else memory)))
            visible = self._mask(len(rows), len(keys), mask, causal)
            if causal:
                past = tensor(np.tri(len(rows), len(keys), len(keys) - len(rows), bool))
                visible = past if visible is None else visible & past
            queries = (step.checked(queries) if step else queries) * queries.shape[-1] ** -0.5
            scores = queries.transpose(1, 0, 2) @ keys.transpose(1, 2, 0)
            if visible is None:
                return ops.softmax(scores)
            return ops.where(visible, ops.softmax(ops.where(visible, scores, _MASKED_SCORE)), 0.0)

    def remember(
        self, inputs: Iterable[TensorLike], earlier: AttentionMemory | None = None
    ) -> AttentionMemory:
        """Project keys and values once, for many calls. They are appended to `earlier`'s."""
        if earlier is not None and not isinstance(earlier, AttentionMemory):
            earlier = self.remember(earlier)
        rows = self._seen(inputs)
        keys, values = self.key(rows), self.value(rows)
        step = self._pass(keys, earlier, len(rows))
        return step.finish(append_in(step.store, 0, keys, values, self._heads))

    def _attend(
        self,
        rows: Tensor,
        memory: Iterable[TensorLike] | AttentionMemory | None,
        mask: TensorLike | None,
        causal: bool,
    ) -> Tensor:
        """A call's outputs, as the rows of one matrix."""
        scale = (self._width // self._heads) ** -0.5
        with graph_of([rows]):
            queries = self.query(rows)
            if not isinstance(memory, AttentionMemory):
                seen, bias = self._seen(rows if memory is None else memory), None
                if mask is not None or memory is not None:
                    bias = as_bias(self._mask(len(rows), len(seen), mask, causal))
                pieces = [(self.key(seen), self.value(seen))]
                # Narrow weights have a cache in bfloat16, and this rounds as that does.
                is_narrow = isinstance(getattr(self.key, "weight", None), NarrowParameter)
                settings = bool(causal), 0, bias, scale, self.dropout, is_narrow
                return self.output(attend(queries, pieces, *settings, heads=self._heads))
            bias = as_bias(self._mask(len(rows), len(memory), mask, causal))
            drops = self.dropout and (graph := graph_for(queries)) and graph.train
            step = self._pass(queries, memory, 0, bool(drops))
            mixed = attend_in(
                step.store,
                0,
                queries,
                self._heads,
                0,
                scale,
                bool(causal),
                0,
                (),
                bias,
                self.dropout,
            )
            return self.output(step.checked(mixed))

    def _pass(
        self, rows: Tensor, memory: AttentionMemory | None, count: int, in_pieces: bool = False
    ) -> Pass:
        graph = graph_for(rows) or (None if memory is None else memory._graph)
        sources = sources_of(self, (self.key, self.value))
        form = 1, self._heads, self._width // self._heads
        in_pieces = in_pieces or rows._device != CPU
        return Pass(_NAME, graph, sources, form, memory, count, in_pieces, inputs_train=True)

    def _seen(self, inputs: Iterable[TensorLike]) -> Tensor:
        if is_traced_matrix(inputs):
            return inputs
        return _not_empty(as_matrix(_NAME, inputs, self._memory_width))

    def _by_head(self, rows: Tensor) -> Tensor:
        return rows.reshape(len(rows), self._heads, -1)

    def _mask(
        self, queries: int, keys: int, mask: TensorLike | None, causal: bool
    ) -> Tensor | None:
        if causal and keys < queries:
            raise ValueError(
                f"[{_NAME}] expected a key for each of {queries} causal queries, got {keys}"
            )
        return None if mask is None else _checked_mask(mask, (self._heads, queries, keys))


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
