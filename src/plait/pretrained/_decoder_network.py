"""The stack of layers that every family of decoders shares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from plait import _core, nn, ops
from plait._base import describe
from plait.engine import Graph, Tensor, compile, get_num_threads, tensor
from plait.engine.internal import CompiledCell, TensorLike, as_indices, graph_for, operation
from plait.nn.internal import Pass, Sources, Store, attend_in, sources_of, unwrapped, with_residual
from plait.ops.internal import turns_at
from plait.parallel.internal import streams_are_waiting

# A long prompt is read in pieces, whose values stay in the processor's cache. They are smaller
# while other requests are waiting for their next tokens.
_SMALL_PIECE, _PIECE_PER_THREAD = 64, 128

_Turns = tuple[Tensor, Tensor] | tuple[()]
_times_transpose = operation("matmul_transposed", name="Decoder")
_linear_cross_entropy = operation("linear_cross_entropy", name="log_probs")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What tells one decoder's network from another's."""

    vocabulary: int
    context: int  # The most tokens in one sequence.
    width: int
    layers: int
    heads: int
    key_heads: int
    head_width: int
    hidden: int  # The width inside the feed-forward network.
    norm: Literal["layer", "rms"]
    eps: float
    activation: Callable[[Tensor], Tensor]
    gated: bool
    # Radians a position, for each rotary pair of a head. With none, positions are learned.
    frequencies: tuple[float, ...] = ()
    rotary_scale: float = 1.0  # Of the cosines and the sines.
    qkv_bias: bool = False
    output_bias: bool = False
    feedforward_bias: bool = False
    query_key_norm: bool = False
    windows: tuple[int | None, ...] = ()  # For each layer, if any layer has one.
    scales: tuple[float, ...] = ()  # Of each layer's scores, if not 1 / sqrt(head_width).
    tied: bool = False


def _norm(form: Architecture, width: int) -> nn.LayerNorm | nn.RMSNorm:
    return (nn.LayerNorm if form.norm == "layer" else nn.RMSNorm)(width, form.eps)


class DecoderLayer(nn.Module):
    """Causal attention and then a feed-forward network, each after a norm and with a residual.

    The columns of `qkv` are the queries, the keys and then the values.
    """

    def __init__(self, form: Architecture) -> None:
        self.attention_norm = _norm(form, form.width)
        columns = (form.heads + 2 * form.key_heads) * form.head_width
        self.qkv = nn.Linear(form.width, columns, form.qkv_bias)
        self.query_norm = _norm(form, form.head_width) if form.query_key_norm else None
        self.key_norm = _norm(form, form.head_width) if form.query_key_norm else None
        self.output = nn.Linear(form.heads * form.head_width, form.width, form.output_bias)
        self.feedforward_norm = _norm(form, form.width)
        self.gate = (
            nn.Linear(form.width, form.hidden, form.feedforward_bias) if form.gated else None
        )
        self.expand = nn.Linear(form.width, form.hidden, form.feedforward_bias)
        self.contract = nn.Linear(form.hidden, form.width, form.feedforward_bias)

    def __call__(
        self,
        x: Tensor,
        form: Architecture,
        number: int,
        turns: _Turns,
        store: Store,
        narrow: bool,
        every: bool,
    ) -> Tensor:
        """The states after layer `number`, of every token or of the last."""
        mixed = self._attend(x, form, number, turns, store, narrow)
        return self._finish(form, x, mixed) if every else self._finish(form, x[-1], mixed[-1])

    def _attend(
        self, x: Tensor, form: Architecture, number: int, turns: _Turns, store: Store, narrow: bool
    ) -> Tensor:
        rows, heads, key_heads = self.qkv(self.attention_norm(x)), form.heads, form.key_heads
        if self.query_norm is not None and self.key_norm is not None:
            rows = rows.reshape(len(x), -1, form.head_width)
            normed = self.query_norm(rows[:, :heads]), self.key_norm(rows[:, heads:-key_heads])
            rows = ops.concat([*normed, rows[:, -key_heads:]], 1).reshape(len(x), -1)
        scale = form.scales[number] if form.scales else form.head_width**-0.5
        window = (form.windows[number] if form.windows else None) or 0
        return attend_in(
            store, number, rows, heads, key_heads, scale, window=window, turns=turns, narrow=narrow
        )

    def _finish(self, form: Architecture, x: Tensor, mixed: Tensor) -> Tensor:
        """The rest of the layer, in which no row depends on another."""
        x = with_residual(x, self.output, mixed)
        normed = self.feedforward_norm(x)
        if self.gate is None:
            return with_residual(x, self.contract, form.activation(self.expand(normed)))
        gate, hidden = self.gate(normed), self.expand(normed)  # As neighbours, they are merged.
        return with_residual(x, self.contract, form.activation(gate) * hidden)


class DecoderNetwork(nn.Module):
    """A causal transformer, from the ids of one sequence to scores for each next token."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = form = architecture
        self._frequencies = tensor(form.frequencies)
        self._cache_form = form.layers, form.key_heads, form.head_width
        self.tokens = nn.Embedding(form.vocabulary, form.width)
        self.positions = None if form.frequencies else nn.Embedding(form.context, form.width)
        self.layers = [DecoderLayer(form) for _ in range(form.layers)]
        self.norm = _norm(form, form.width)
        self.head = None if form.tied else nn.Linear(form.width, form.vocabulary, bias=False)

    def __call__(self, ids: TensorLike) -> Tensor:
        """For each token, the scores of the one after it, in the shape (tokens, vocabulary)."""
        return self._scores(self._states("Decoder", ids, None, every=True)[0])

    def step(
        self, ids: TensorLike, cache: nn.AttentionMemory | None = None, *, every: bool = False
    ) -> tuple[Tensor, nn.AttentionMemory]:
        """The scores of the token after `ids`, and a cache that ends with them.

        Args:
            ids: One token or more, which follow those of `cache`.
            cache: From an earlier step. It does not change, so any number of steps may continue it.
            every: Gives the scores after each of `ids`, in the shape (len(ids), vocabulary).
        """
        states, cache = self._states("step", ids, cache, bool(every))
        return self._scores(states), cache

    def _scores(self, states: Tensor) -> Tensor:
        if self.head is not None:
            return self.head(states)
        return _times_transpose(states, self.tokens.weight)

    def _losses(self, states: Tensor, labels: Tensor, temperature: float) -> Tensor:
        """The cross entropy of each state's scores."""
        head, graph = self.head, graph_for(states)
        if head is not None and (type(head) is not nn.Linear or head.bias is not None):
            return ops.cross_entropy(head(states) / temperature, labels)
        matrix = self.tokens.weight if head is None else head.weight
        is_trained = graph is not None and graph._allows_gradients and states._needs_gradient
        return _linear_cross_entropy.apply(
            (states if temperature == 1 else states / temperature, labels, matrix),
            transposed=head is None,
            saves_slopes=is_trained and not getattr(matrix, "requires_grad", True),
        )

    def _states(
        self, name: str, ids: TensorLike, cache: nn.AttentionMemory | None, every: bool
    ) -> tuple[Tensor, nn.AttentionMemory]:
        """The last layer's normalised states, of every token or of the last, and the new cache."""
        ids = self._checked(name, ids, cache)
        sources = sources_of(self, (self.tokens, self.positions, self.layers))
        if (graph := graph_for(ids)) is not None:
            states, cache = self._read(name, graph, sources, ids, cache, every)
            return self.norm(states), cache
        # Outside a graph, each operation would run alone, and keep its history.
        with Graph(grad=False, seed=0) as graph:
            states, cache = self._read(name, graph, sources, ids, cache, every)
            values = states.numpy()
        if sources.any_trains():
            return self.norm(_core.cut_constant(Tensor, values, "by a decoder")), cache
        return self.norm(values), cache

    def _read(
        self,
        name: str,
        graph: Graph,
        sources: Sources,
        ids: Tensor,
        cache: nn.AttentionMemory | None,
        every: bool,
    ) -> tuple[Tensor, nn.AttentionMemory]:
        """Takes the ids through the layers, and a long prompt in pieces."""
        left, start = len(ids), 0 if cache is None else len(cache)
        if left > _SMALL_PIECE:
            # If it cannot fit, it fails now, and not once its pieces have crowded out the others.
            Pass(name, graph, sources, self._cache_form, cache, left)
        x, done = self.tokens(ids), []
        while True:
            count = left
            if left > _SMALL_PIECE and not graph._allows_gradients:
                large = _PIECE_PER_THREAD * get_num_threads()
                count = min(left, _SMALL_PIECE if streams_are_waiting() else large)
            step = Pass(name, graph, sources, self._cache_form, cache, count)
            piece, positions = x if count == left else x[:count], range(start, start + count)
            arguments = (
                self,
                piece,
                as_indices(name, positions),
                step.store,
                sources.is_narrow,
                every,
            )
            if count > 1 or type(step.store) is list:
                states = _run(*arguments)  # Its work dwarfs its Python.
            elif sources.is_all_plait_s:
                states = _run_unguarded(sources, *arguments)
            else:
                states = _run_guarded(*arguments)
            done.append(states := step.checked(states))
            cache = step.finish(last := states[-1] if every else states)
            if count == left:
                return ops.concat(done) if every and len(done) > 1 else states, cache
            last[0].item()  # A read frees this piece's values, and lets other requests have a turn.
            x, start, left = x[count:], start + count, left - count

    def _checked(self, name: str, ids: TensorLike, cache: nn.AttentionMemory | None) -> Tensor:
        if isinstance(ids, str):
            raise TypeError(f"[{name}] expected ids, got text; pass model.tokenize(text)")
        if cache is not None and not isinstance(cache, nn.AttentionMemory):
            raise TypeError(f"[{name}] expected a cache from step, or None, got {describe(cache)}")
        found: Tensor = as_indices(name, ids)
        if len(shape := found._shape) != 1 or not shape[0]:
            raise ValueError(
                f"[{name}] expected a list of one token's id or more, got shape {shape}"
            )
        end, context = shape[0] + (0 if cache is None else len(cache)), self._architecture.context
        if end > context:
            raise ValueError(
                f"[{name}] expected at most {context:,} tokens, which is the model's context, "
                f"got {end:,}"
            )
        return found


def _run(
    network: DecoderNetwork, x: Tensor, positions: Tensor, store: Store, narrow: bool, every: bool
) -> Tensor:
    form = network._architecture
    turns: _Turns = ()
    if network.positions is not None:
        x = x + network.positions(positions)
    else:
        cosines, sines = turns = turns_at(positions, network._frequencies)
        if form.rotary_scale != 1:
            turns = cosines * form.rotary_scale, sines * form.rotary_scale
    for number, layer in enumerate(network.layers):
        # Pages have no gradients, and so no use for `recompute`, which a trace cannot hold.
        layer = layer if isinstance(store, list) else unwrapped(layer)
        x = layer(x, form, number, turns, store, narrow, every or number < form.layers - 1)
    return x


_run_guarded = compile(_run)
# Any change to the layers gives other sources, and so another trace. A guard would check them all
# again, which costs a small model about 3% of its step.
_run_unguarded = CompiledCell(lambda sources, *arguments: _run(*arguments))
