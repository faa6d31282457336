"""LSTMs and GRUs.

A cell multiplies its input and its state separately. The input's products do not wait for earlier
steps, so those of a whole sequence run as one batch.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar, cast

import numpy as np

from plait import _core, ops
from plait._base import describe, real_number
from plait.engine import Parameter, Tensor
from plait.engine.internal import CompiledCell, TensorLike, as_tensor, frontend, operation
from plait.nn import _initial
from plait.nn._module import Module

_State = TypeVar("_State")

_lstm_affine, _gru_affine = operation("affine", name="LSTM"), operation("affine", name="GRU")
_lstm_cell = cast(Callable[..., tuple[Tensor, Tensor]], operation("lstm_cell", name="LSTM"))
_join = operation("concat", axis=-1)
_FORGET_BIAS = 0.0  # It is part of the learned bias instead.


class LSTMCell(Module):
    """One step of an LSTM. Its gates lie in the order input, forget, output, candidate."""

    def __init__(self, inputs: int, width: int) -> None:
        inputs, width = _initial.sizes(self, inputs=inputs, width=width)
        self.input_weight = _initial.glorot(inputs, width, gates=4)
        self.state_weight = _initial.glorot(width, width, gates=4)
        # The forget gate starts mostly open, so that a new cell keeps its state.
        self.bias = Parameter(np.repeat([0, 1, 0, 0], width))

    def __call__(
        self, x: TensorLike, state: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The next state, (h, c). Without `state`, it starts from zeros."""
        gates = _lstm_affine(x, self.input_weight, self.bias)
        if state is None:
            return _lstm_cell(gates, _FORGET_BIAS, 0.0)
        if not isinstance(state, (tuple, list)) or len(state) != 2:
            raise TypeError(f"[LSTM] expected a state (h, c), got {describe(state)}")
        return _lstm_cell(_lstm_affine(state[0], self.state_weight, gates), _FORGET_BIAS, state[1])

    def _scan(self, xs: list[Tensor], state: Any) -> tuple[list[Tensor], Any]:
        weights = self.input_weight, self.state_weight, self.bias
        if isinstance(state, (tuple, list)) and len(state) == 2 and xs:
            state = tuple([as_tensor("LSTM", part) for part in state])
        if found := _core.lstm_states(frontend, *weights, _FORGET_BIAS, xs, state):
            return found[0], (found[0][-1], found[1])
        return [(state := self(x, state))[0] for x in xs], state


class GRUCell(Module):
    """One step of a GRU. Its gates lie in the order reset, update, candidate.

    The reset gate applies after the state's product, as in cuDNN and PyTorch.
    """

    def __init__(self, inputs: int, width: int) -> None:
        inputs, width = _initial.sizes(self, inputs=inputs, width=width)
        self.input_weight = _initial.glorot(inputs, width, gates=3)
        self.state_weight = _initial.glorot(width, width, gates=3)
        self.input_bias = _initial.constant(3 * width)
        self.state_bias = _initial.constant(3 * width)

    def __call__(self, x: TensorLike, state: Tensor | None = None) -> Tensor:
        """The next state. Without `state`, it starts from zeros."""
        state = None if state is None else as_tensor("GRU", state)
        return cast(Tensor, _gru_step(*self._weights(), as_tensor("GRU", x), state))

    def _scan(self, xs: list[Tensor], state: Any) -> tuple[list[Tensor], Any]:
        return _gru_step._scan(
            xs, None if state is None else as_tensor("GRU", state), *self._weights()
        )

    def _weights(self) -> tuple[Tensor, ...]:
        return self.input_weight, self.input_bias, self.state_weight, self.state_bias


@CompiledCell
def _gru_step(
    input_weight: Tensor,
    input_bias: Tensor,
    state_weight: Tensor,
    state_bias: Tensor,
    x: Tensor,
    state: Tensor | None,
) -> Tensor:
    x_reset, x_update, x_candidate = ops.split(_gru_affine(x, input_weight, input_bias), 3, -1)
    if state is None:
        # These zeros are computed from the input, so that they belong to the input's graph.
        state = ops.where(False, x_reset, 0.0)
    h_reset, h_update, h_candidate = ops.split(_gru_affine(state, state_weight, state_bias), 3, -1)
    if state.shape != x_reset.shape:
        raise ValueError(f"[GRU] expected a state of shape {x_reset.shape}, got {state.shape}")
    candidate = ops.tanh(x_candidate + ops.sigmoid(x_reset + h_reset) * h_candidate)
    return candidate + ops.sigmoid(x_update + h_update) * (state - candidate)


class _Recurrent(Module, Generic[_State]):
    _cell_class: Callable[[int, int], Callable[[Any, _State | None], _State]]

    def __init__(
        self,
        inputs: int,
        width: int,
        layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0.0,
    ) -> None:
        inputs, width, layers = _initial.sizes(self, inputs=inputs, width=width, layers=layers)
        self.dropout = real_number(type(self).__name__, "a dropout rate", dropout, 0, 1)
        self._directions = 2 if bidirectional else 1
        self.cells = [
            type(self)._cell_class(self._directions * width if layer else inputs, width)
            for layer in range(layers)
            for _ in range(self._directions)
        ]

    def __call__(
        self, inputs: Iterable[TensorLike], states: Sequence[_State | None] | None = None
    ) -> tuple[list[Tensor], list[_State | None]]:
        """Run over a list of vectors, or over the rows of a matrix.

        Gives the top layer's output at each position, with both directions joined, and each
        cell's last state: layer by layer, forward before backward. `states` has the same order.
        """
        name = type(self).__name__
        if not isinstance(inputs, Iterable):
            raise TypeError(f"[{name}] expected a sequence of inputs, got {describe(inputs)}")
        if states is not None and not isinstance(states, tuple | list):
            raise TypeError(f"[{name}] expected a list of states, got {describe(states)}")
        last = [None] * len(self.cells) if states is None else list(states)
        if len(last) != len(self.cells):
            raise ValueError(f"[{name}] expected {len(self.cells)} states, got {len(last)}")
        sequence: list[Any] = list(inputs)
        for first in range(0, len(self.cells), self._directions):
            if first and self.dropout:
                sequence = [ops.dropout(x, self.dropout) for x in sequence]
            outputs = self._run(first, sequence, last)
            if self._directions == 2:
                back = self._run(first + 1, sequence[::-1], last)
                outputs = list(map(_join, outputs, reversed(back)))
            sequence = outputs
        return sequence, last

    def _run(self, index: int, sequence: list[Any], last: list[_State | None]) -> list[Tensor]:
        cell, state = self.cells[index], last[index]
        # A cell of the user's own may do anything, so only plait's take a whole sequence.
        if type(cell) in (LSTMCell, GRUCell):
            if set(map(type, sequence)) != {Tensor}:
                sequence = [as_tensor(type(self).__name__, x) for x in sequence]
            outputs, last[index] = cast(LSTMCell, cell)._scan(sequence, state)
            return outputs
        states = [state := cell(x, state) for x in sequence]
        last[index] = state
        return self._outputs(states)

    def _outputs(self, states: list[_State]) -> list[Tensor]:
        raise NotImplementedError


class LSTM(_Recurrent[tuple[Tensor, Tensor]]):
    """An LSTM over a sequence, with `dropout` between its layers. A cell's state is (h, c)."""

    _cell_class = LSTMCell

    def _outputs(self, states: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
        return [h for h, _ in states]


class GRU(_Recurrent[Tensor]):
    """A GRU over a sequence, with `dropout` between its layers."""

    _cell_class = GRUCell

    def _outputs(self, states: list[Tensor]) -> list[Tensor]:
        return states
