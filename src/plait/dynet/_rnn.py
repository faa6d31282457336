from collections.abc import Callable, Iterable
from typing import Any

from plait.dynet._expression import Expression, operation
from plait.dynet._parameters import ParameterCollection

_affine = operation("column_affine", name="LSTMBuilder", numbers=False)
_cell: Callable[..., Any] = operation("lstm_cell", 1.0, name="LSTMBuilder", numbers=False)

_Layers = list[tuple[Expression, Expression] | None]


class VanillaLSTMBuilder:
    def __init__(
        self, layers: int, input_dim: int, hidden_dim: int, model: ParameterCollection
    ) -> None:
        self._layers = [
            (
                model.add_parameters((4 * hidden_dim, hidden_dim if layer else input_dim)),
                model.add_parameters((4 * hidden_dim, hidden_dim)),
                model.add_parameters(4 * hidden_dim, init=0.0),
            )
            for layer in range(layers)
        ]

    def initial_state(self) -> "RNNState":
        return RNNState(self, [None] * len(self._layers))

    def _run(
        self, inputs: Iterable[Expression], states: _Layers
    ) -> tuple[list[Expression], _Layers]:
        """The top layer's outputs, and each layer's last (h, c)."""
        sequence, last = list(inputs), []
        for (w, u, b), state in zip(self._layers, states, strict=True):
            for at, x in enumerate(sequence):
                gates = _affine(w, x, b)
                state = _cell(_affine(u, state[0], gates), state[1]) if state else _cell(gates)
                sequence[at] = state[0]
            last.append(state)
        return sequence, last


LSTMBuilder = VanillaLSTMBuilder


class RNNState:
    def __init__(self, builder: VanillaLSTMBuilder, layers: _Layers) -> None:
        self._builder, self._layers = builder, layers

    def add_input(self, x: Expression) -> "RNNState":
        return RNNState(self._builder, self._builder._run([x], self._layers)[1])

    def transduce(self, xs: Iterable[Expression]) -> list[Expression]:
        return self._builder._run(xs, self._layers)[0]

    def output(self) -> Expression | None:
        return self._layers[-1] and self._layers[-1][0]
