"""The keys and values of earlier tokens, as a value that any number of continuations can share.

On the CPU, where no gradient is wanted, they lie in the core's pages. Otherwise they are tensors,
in a few pieces for each layer. A cache that is needed in the other form is converted once.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from contextvars import Context
from typing import Any, NoReturn, Self

import numpy as np

from plait import _core, memory, ops
from plait._base import CPU, describe
from plait.engine import Graph, Tensor, tensor
from plait.engine.internal import current_example, operation
from plait.nn._cache_sources import Lineage, Sources
from plait.ops.internal import attend, rotate

_cached_attention = operation("cached_attention", name="attention")

Piece = tuple[Tensor, Tensor]  # Keys and values, of shape (tokens, heads, width).
Pieces = list[tuple[Piece, ...]]  # By layer.
# What the layers pass through. For pages, it is a constant that stands for them, and something that
# is ready only once the earlier tokens are.
Store = tuple[Tensor, Tensor | float] | Pieces
Form = tuple[int, int, int]  # What a cache holds of each token: layers, heads, and their width.

_SHORT_PIECE = 32  # Tokens. Copying so few is quicker than keeping them apart.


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
    _is_cut = False  # Some of its tokens came from another graph, and needed their gradients.
    _is_detached = False

    def __init__(self, _lineage: Lineage, _steps: int, _length: int, _token_bytes: int) -> None:
        self._lineage, self._steps = _lineage, _steps
        self._length, self._token_bytes = _length, _token_bytes

    def __len__(self) -> int:
        return self._length

    @property
    def nbytes(self) -> int:
        """The size of its keys and values, counting those that it shares."""
        return self._length * self._token_bytes

    def __getitem__(self, tokens: slice) -> Self:
        if not isinstance(tokens, slice):
            raise TypeError(f"[AttentionMemory] expected a slice [:n], got {describe(tokens)}")
        kept = range(self._length)[tokens]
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
        # If they cannot be computed, a later use will find that their graph is closed.
        with contextlib.suppress(Exception):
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
        if (last := self._last) is not None and last._graph is graph and self._pages is not None:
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

    _is_cut = False
    store: Store

    def __init__(
        self,
        name: str,
        graph: Graph | None,
        sources: Sources,
        form: Form,
        earlier: AttentionMemory | None,
        count: int,
        in_pieces: bool = False,
        inputs_train: bool = False,
    ) -> None:
        if graph is None or (steps := graph._hold_weights()) is None:
            steps = _core.steps_taken()
        if earlier is not None and (earlier._lineage, earlier._steps) != (sources.lineage, steps):
            _check_weights(name, earlier, sources, steps)
        self._graph, self._lineage, self._steps = graph, sources.lineage, steps
        self._length = count if earlier is None else earlier._length + count
        # Its gradients flow if its pieces are this graph's, or have their history with them.
        own = earlier._pieces if earlier is not None and earlier._graph in (graph, None) else None
        if graph is None or graph._allows_gradients:
            trains = inputs_train or sources.any_trains()
            in_pieces = in_pieces or trains or own is not None
            if earlier is not None:
                is_foreign = own is None and not earlier._is_detached
                self._is_cut = earlier._is_cut or (trains and is_foreign)
        if (
            in_pieces
            or graph is None
            or graph._is_trace
            or graph._pool._device != CPU
            or ((earlier is None or earlier._pages is None) and sources.any_on_a_gpu())
        ):
            self._token_bytes = 8 * math.prod(form)
            self.store = [()] * form[0] if earlier is None else list(own or earlier._as_constants())
            return
        if earlier is None:
            pages, after = _core.Cache(*form, sources.is_narrow), 0.0
        else:
            pages, after = earlier._as_pages(graph, form, sources.is_narrow)
        self._token_bytes = (4 if sources.is_narrow else 8) * math.prod(form)
        try:
            self._pages, use = _extended(pages, count, graph._pool)
        except MemoryError as error:
            raise MemoryError(
                f"[{name}] expected room for a cache of {self._length:,} tokens: {error}"
            ) from None
        self.store = use, after

    def checked(self, result: Tensor) -> Tensor:
        """A result, whose gradient raises if it ought to reach tokens of another graph."""
        if not self._is_cut:
            return result
        how = "or in another: a cache, which cache.detach() makes a constant"
        return result + _core.cut_constant(Tensor, np.zeros((), np.float32), how)

    def finish(self, last: Tensor) -> AttentionMemory:
        """`last` must be computed from what the last layer gave."""
        made = AttentionMemory(self._lineage, self._steps, self._length, self._token_bytes)
        made._is_cut = self._is_cut
        if isinstance(self.store, list):
            made._pieces, made._graph = self.store, self._graph
        else:
            made._pages, made._last = self._pages, last
        made._wait_for_graph()
        return made


def append_in(store: Store, layer: int, keys: Tensor, values: Tensor, heads: int) -> Tensor:
    """For a layer with no queries. A row has its heads side by side. The result is for `finish`."""
    if isinstance(store, tuple):
        return attend_in(store, layer, ops.concat([keys, values], 1), 0, heads)
    shape = len(keys), heads, -1
    store[layer] = _appended(store[layer], (keys.reshape(*shape), values.reshape(*shape)))
    return keys


def attend_in(
    store: Store,
    layer: int,
    rows: Tensor,
    heads: int,
    key_heads: int,
    scale: float = 1.0,
    causal: bool = True,
    window: int = 0,
    turns: tuple[Tensor, Tensor] | tuple[()] = (),
    bias: Tensor | None = None,
    dropout: float = 0.0,
    narrow: bool = False,
) -> Tensor:
    """Appends the rows' keys and values, and gives what their queries make of all the layer's.

    A row has `heads` queries side by side, and then `key_heads` keys and as many values, if any.
    Only pieces take dropout, or a bias together with turns. With `narrow`, they give the same
    result as pages of bfloat16.
    """
    if isinstance(store, tuple):
        operands = (rows, *store, scale, *(turns if bias is None else (bias,)))
        return _cached_attention.apply(
            operands, layer=layer, heads=heads, key_heads=key_heads, causal=causal, window=window
        )
    count = len(rows)
    queries = rows = rows.reshape(count, heads + 2 * key_heads, -1)
    if key_heads:
        turned = rows[:, : heads + key_heads]
        turned = rotate(turned, *turns) if turns else turned
        queries, piece = turned[:, :heads], (turned[:, heads:], rows[:, heads + key_heads :])
        store[layer] = _appended(store[layer], piece)
    mixed = attend(queries, store[layer], causal, window, bias, scale, dropout, narrow)
    return mixed.reshape(count, -1)


def _extended(pages: _core.Cache, count: int, pool: memory.Pool) -> tuple[_core.Cache, Tensor]:
    try:
        return pages.extend(Tensor, count, pool._native)
    except MemoryError:
        if (example := current_example()) is None:
            raise
    example.wait_for_memory()  # Another request may have filled the pool, and should fail first.
    return pages.extend(Tensor, count, pool._native)


def _appended(pieces: tuple[Piece, ...], piece: Piece) -> tuple[Piece, ...]:
    """Pieces join as a binary counter carries, so they are few, and a token is seldom copied."""
    count, length = len(pieces), len(piece[0])
    while count and (last := len(pieces[count - 1][0])) <= max(length, _SHORT_PIECE):
        count, length = count - 1, length + last
    return (*pieces[:count], joined((*pieces[count:], piece)))


def joined(pieces: tuple[Piece, ...]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    return ops.concat([keys for keys, _ in pieces]), ops.concat([values for _, values in pieces])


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
        attend_in((use, 0.0), layer, tensor(rows.reshape(length, -1)), 0, form[1])
    return pages


def _check_weights(name: str, earlier: AttentionMemory, sources: Sources, steps: int) -> None:
    if earlier._lineage.owner() is not sources.lineage.owner():
        raise ValueError(f"[{name}] expected this layer's or model's own cache, got another's")
    if earlier._lineage is not sources.lineage or sources.changed_after(min(earlier._steps, steps)):
        raise _core.GraphError(
            f"[{name}] expected a cache from the weights that are in use, got one from another "
            "version of them; make it again from its inputs"
        )
