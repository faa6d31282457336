"""The keys and values of earlier tokens, as a value that any number of continuations can share.

On the CPU, where no gradient is wanted, they lie in the core's pages. Otherwise they are tensors,
in a few pieces for each layer. A cache that is needed in the other form is converted once.
"""

import copy
from collections.abc import Callable, Iterator
from contextvars import Context
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from plait import _core, memory, ops
from plait._base import CPU, describe
from plait.engine import Graph, Tensor, tensor
from plait.engine.internal import operation
from plait.nn._cache_sources import Lineage, Sources
from plait.ops.internal import attend, rotate

_cached_attention = operation("cached_attention", name="attention")

Piece = tuple[Tensor, Tensor]  # Keys and values, of shape (tokens, heads, width).
Pieces = list[tuple[Piece, ...]]  # By layer.
# What the layers pass through. For pages, it is a constant that stands for them, and something that
# is ready only once the earlier tokens are.
Store = tuple[Tensor, Tensor | float] | Pieces


class Form(NamedTuple):
    """What a cache holds of each token."""

    layers: int
    heads: int
    width: int


class AttentionMemory:
    """The keys and values of a sequence, from `MultiHeadAttention.remember` or a decoder's `step`.

    It never changes. Any number of continuations share it, in any graph and on any thread, until
    the weights that made it change. `len(memory)` counts its tokens, and `memory[:n]` is the memory
    of the first n.
    """

    _pages: _core.Cache | None = None
    _last: Tensor | None = None  # Until this has been computed, the pages are not all written.
    _pieces: Pieces | None = None  # In `_graph`, or made outside any. Gradients flow through them.
    _graph: Graph | None = None
    _constants: Pieces | None = None
    _had_gradients = False  # Of its inputs, perhaps, even if its weights are frozen.
    _is_cut = False  # Some of its tokens came from another graph, and needed their gradients.
    _is_detached = False

    def __init__(self, _lineage: Lineage, _steps: int, _length: int) -> None:
        self._lineage, self._steps, self._length = _lineage, _steps, _length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, tokens: slice) -> Self:
        kept = range(self._length)[tokens] if isinstance(tokens, slice) else None
        if not kept or kept != range(len(kept)):
            raise IndexError(
                f"[AttentionMemory] expected [:n], to keep from 1 to {self._length} of its first "
                f"tokens, got {describe(tokens)}"
            )
        prefix = self._with_pieces(lambda pieces: tuple(_first_tokens(pieces, len(kept))))
        prefix._length, prefix._pages = len(kept), prefix._pages and prefix._pages.first(len(kept))
        return prefix

    def detach(self) -> Self:
        """The same memory as a constant, through which no gradient is meant to flow."""
        stop = ops.stop_gradient
        detached = self._with_pieces(lambda pieces: tuple((stop(k), stop(v)) for k, v in pieces))
        detached._is_cut, detached._is_detached = False, True
        return detached

    def __repr__(self) -> str:
        return f"<AttentionMemory of {self._length:,} tokens>"

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self).copy())
        twin._wait_for_graph()
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "[AttentionMemory] a memory cannot be pickled, since it holds only with the weights "
            "that made it; keep its inputs, and make it again"
        )

    def _with_pieces(self, change: Callable[[tuple[Piece, ...]], tuple[Piece, ...]]) -> Self:
        twin = copy.copy(self)
        # In another graph that is current, work on constants would join that graph.
        twin._pieces, twin._constants = (
            each and [Context().run(change, pieces) for pieces in each]
            for each in (twin._pieces, twin._constants)
        )
        return twin

    def _wait_for_graph(self) -> None:
        last = self._last
        if graph := (self._graph if last is None else last._graph):
            graph._add_dependant(self, until_computed=last is not None)

    def _graph_has_computed(self) -> bool:
        """Lets go of the graph, unless there is still something to wait for."""
        if self._pages and self._pages.is_complete:
            self._last = None
        return self._last is None

    def _graph_will_close(self) -> None:
        if self._pieces and not self._pages:
            self._as_constants()
        self._pieces = self._graph = None

    def _written_pages(self) -> _core.Cache | None:
        if (last := self._last) is not None and not self._graph_has_computed():
            last.numpy()
        return self._pages

    def _as_constants(self) -> Pieces:
        if self._constants is None:
            if own := self._pieces:
                self._constants = [Context().run(_copied_out, pieces) for pieces in own]
            elif pages := self._written_pages():
                self._constants = [(pages.read(Tensor, layer),) for layer in range(pages.layers)]
        assert self._constants is not None
        return self._constants

    def _as_pages(self, graph: Graph, form: Form, narrow: bool) -> tuple[_core.Cache, Any]:
        """Also gives what the graph must compute before it reads them."""
        if (last := self._last) is not None and last._graph is graph and self._pages:
            return self._pages, last
        if (pages := self._written_pages()) is None:
            pool = graph._pool if self._graph is None else self._graph._pool
            pieces = self._pieces or self._as_constants()
            pages = self._pages = Context().run(_paged, pieces, form, narrow, pool)
        return pages, 0.0


class Pass:
    """Some new tokens, or none, on their way through all the layers of a cache.

    Each layer calls `attend_in(store, ...)` once, and then `finish` gives the longer cache.

    Args:
        name: The caller's, for errors.
        in_pieces: Whether the caller cannot use pages.
        inputs_train: Whether a gradient may be wanted even if the sources are frozen.
    """

    def __init__(
        self,
        name: str,
        graph: Graph | None,
        sources: Sources,
        form: Form,
        earlier: AttentionMemory | None,
        count: int,
        *,
        in_pieces: bool = False,
        inputs_train: bool = False,
    ) -> None:
        steps = graph and graph._hold_weights()
        steps = _core.steps_taken() if steps is None else steps
        if earlier is not None and (earlier._lineage, earlier._steps) != (sources.lineage, steps):
            _check_weights(name, earlier, sources, steps)
        self._memory = made = AttentionMemory(sources.lineage, steps, len(earlier or ()) + count)
        has_gradients = graph is None or graph._allows_gradients
        trains = has_gradients and sources.any_trains()
        flows = earlier is not None and earlier._pieces and earlier._graph in (graph, None)
        self.store: Store
        if (
            graph is None
            or graph._is_trace
            or graph._pool._device != CPU
            or in_pieces
            or trains
            or (has_gradients and (inputs_train or flows))
            or (not (earlier and earlier._pages) and sources.any_on_a_gpu())
        ):
            made._graph, made._had_gradients = graph, has_gradients and (trains or inputs_train)
            self.store = [()] * form.layers
            if earlier is not None:
                self.store = list((flows and earlier._pieces) or earlier._as_constants())
                is_cut = not (flows or earlier._is_detached) and (trains or earlier._had_gradients)
                made._is_cut = has_gradients and (is_cut or earlier._is_cut)
            return
        if earlier is None:
            pages, after = _core.Cache(*form, sources.is_narrow), 0.0
        else:
            pages, after = earlier._as_pages(graph, form, sources.is_narrow)
        try:
            made._pages, use = pages.extend(Tensor, count, graph._pool._native)
        except MemoryError as error:
            raise MemoryError(
                f"[{name}] expected room for a cache of {len(made):,} tokens: {error}"
            ) from None
        self.store = use, after

    def checked(self, result: Tensor) -> Tensor:
        """A result, whose gradient raises if it ought to reach tokens of another graph."""
        if not self._memory._is_cut:
            return result
        how = "or in another: a cache, which cache.detach() makes a constant"
        return result + _core.cut_constant(Tensor, np.zeros((), np.float32), how)

    def finish(self, last: Tensor) -> AttentionMemory:
        """`last` must be computed from what the last layer gave."""
        made = self._memory
        if isinstance(self.store, list):
            made._pieces = self.store
        else:
            made._last = last
        made._wait_for_graph()
        return made


def attend_in(
    store: Store,
    layer: int,
    rows: Tensor,
    heads: int,
    key_heads: int,
    scale: float = 1.0,
    *,
    causal: bool = True,
    window: int = 0,
    turns: tuple[Tensor, Tensor] | tuple[()] = (),
    bias: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Appends the rows' keys and values, and gives what their queries make of all the layer's.

    A row has `heads` queries side by side, and then `key_heads` keys and as many values. Either
    count may be zero. Only pieces take dropout, or a bias together with rotary turns.
    """
    if isinstance(store, tuple):
        operands = (rows, *store, scale, *(turns if bias is None else (bias,)))
        return _cached_attention.apply(
            operands, layer=layer, heads=heads, key_heads=key_heads, causal=causal, window=window
        )
    rows = rows.reshape(len(rows), heads + 2 * key_heads, -1)
    turned = rows[:, : heads + key_heads] if key_heads else rows
    turned = rotate(turned, *turns) if turns else turned
    if key_heads:
        piece = turned[:, heads:] if heads else turned, rows[:, heads + key_heads :]
        store[layer] = _appended(store[layer], piece)
    if not heads:
        return rows
    queries = turned[:, :heads] if key_heads else turned
    mixed = attend(queries, store[layer], causal, window, bias, scale, dropout)
    return mixed.reshape(len(rows), -1)


def _appended(pieces: tuple[Piece, ...], piece: Piece) -> tuple[Piece, ...]:
    """Pieces join as a binary counter carries, so they are few, and a token is seldom copied."""
    count, length = len(pieces), len(piece[0])
    while count and len(pieces[count - 1][0]) <= length:
        count -= 1
        length += len(pieces[count][0])
    return (*pieces[:count], joined((*pieces[count:], piece)))


def joined(pieces: tuple[Piece, ...]) -> Piece:
    keys, values = zip(*pieces, strict=True)
    return pieces[0] if len(pieces) == 1 else (ops.concat(keys), ops.concat(values))


def _first_tokens(pieces: tuple[Piece, ...], count: int) -> Iterator[Piece]:
    for keys, values in pieces:
        if count > 0:
            yield (keys, values) if len(keys) <= count else (keys[:count], values[:count])
        count -= len(keys)


def _copied_out(pieces: tuple[Piece, ...]) -> tuple[Piece, ...]:
    return tuple((tensor(k).to(k.device), tensor(v).to(v.device)) for k, v in pieces)


def _paged(layers: Pieces, form: Form, narrow: bool, pool: memory.Pool) -> _core.Cache:
    """It runs outside any graph, and so at once."""
    length = sum(len(keys) for keys, _ in layers[0])
    pool = pool if pool._device == CPU else memory.default_pool()
    pages, use = _core.Cache(*form, narrow).extend(Tensor, length, pool._native)
    for layer, pieces in enumerate(layers):
        rows = np.concatenate([np.concatenate([k.numpy(), v.numpy()], 1) for k, v in pieces])
        attend_in((use, 0.0), layer, tensor(rows.reshape(length, -1)), 0, form.heads)
    return pages


def _check_weights(name: str, earlier: AttentionMemory, sources: Sources, steps: int) -> None:
    if earlier._lineage.owner() is not sources.lineage.owner():
        raise ValueError(f"[{name}] expected what this layer or model remembered, got another's")
    if earlier._lineage is not sources.lineage or sources.changed_after(min(earlier._steps, steps)):
        raise _core.GraphError(
            f"[{name}] expected a cache from the weights that are in use, got one from another "
            "version of them; make it again from its inputs"
        )
