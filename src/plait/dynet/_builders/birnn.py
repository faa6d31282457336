"""A forward and a backward builder at each layer."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from plait.dynet._builders.rnn import MOST_LAYERS, RNNBuilder, RNNState
from plait.dynet._expressions.expression import Expression
from plait.dynet._model.collection import ParameterCollection, expect_collection
from plait.dynet._operations.shapes import concatenate

_Pair = tuple[RNNBuilder, RNNBuilder]


class BiRNNBuilder:
    """Each direction has half of `hidden_dim`. `builder_layers` gives ready pairs instead."""

    def __init__(
        self,
        num_layers: int,
        input_dim: int,
        hidden_dim: int,
        model: ParameterCollection,
        rnn_builder_factory: Callable[..., RNNBuilder],
        builder_layers: Sequence[_Pair] | None = None,
    ) -> None:
        self.spec = num_layers, input_dim, hidden_dim, rnn_builder_factory, builder_layers
        self.model = expect_collection("BiRNNBuilder", model).add_subcollection("birnn")
        if builder_layers is not None:
            self.builder_layers = list(builder_layers)
            return
        if not 0 < num_layers <= MOST_LAYERS or hidden_dim % 2:
            raise AssertionError(
                f"[BiRNNBuilder] expected 1 to {MOST_LAYERS} layers and an even hidden_dim, "
                f"got {num_layers} and {hidden_dim}"
            )

        def one_way(layer: int) -> RNNBuilder:
            inputs = hidden_dim if layer else input_dim
            return rnn_builder_factory(1, inputs, hidden_dim // 2, self.model)

        self.builder_layers = [(one_way(layer), one_way(layer)) for layer in range(int(num_layers))]

    @classmethod
    def from_spec(cls, spec: Sequence[Any], model: ParameterCollection) -> Self:
        num_layers, input_dim, hidden_dim, factory, builder_layers = spec
        return cls(num_layers, input_dim, hidden_dim, model, factory, builder_layers)

    def param_collection(self) -> ParameterCollection:
        return self.model

    def whoami(self) -> str:
        return "BiRNNBuilder"

    def set_dropout(self, p: float) -> None:
        for pair in self.builder_layers:
            for builder in pair:
                builder.set_dropout(p)

    def disable_dropout(self) -> None:
        self.set_dropout(0)

    def transduce(self, es: Iterable[Expression]) -> list[Expression]:
        """At each position, the forward output and then the backward one, as one vector."""
        return _through(self.builder_layers, list(es))

    def add_inputs(self, es: Iterable[Expression]) -> list[tuple[RNNState, RNNState]]:
        """At each position, the top layer's forward and backward states."""
        *lower, (forward, backward) = self.builder_layers
        inputs = _through(lower, list(es))
        ahead = forward.initial_state().add_inputs(inputs)
        back = backward.initial_state().add_inputs(inputs[::-1])
        return list(zip(ahead, back[::-1], strict=True))


def _through(layers: Sequence[_Pair], xs: list[Expression]) -> list[Expression]:
    for forward, backward in layers:
        ahead = forward.initial_state().transduce(xs)
        back = backward.initial_state().transduce(xs[::-1])
        xs = [concatenate([a, b]) for a, b in zip(ahead, back[::-1], strict=True)]
    return xs
