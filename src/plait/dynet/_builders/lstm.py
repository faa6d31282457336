"""The LSTMs that have four gates, side by side in one pair of matrices."""

from collections.abc import Callable
from typing import Any

import numpy as np

from plait import _core
from plait._base import real_number
from plait.dynet._builders.rnn import LayerState, MaskedRNNBuilder, Run, Weights, affine
from plait.dynet._expressions.arguments import as_number, as_rate
from plait.dynet._expressions.expression import Expression, frontend, operation
from plait.dynet._expressions.layout import common_batch, with_batch
from plait.dynet._model.collection import ParameterCollection
from plait.dynet._model.parameters import Parameters
from plait.dynet._operations.elementwise import cmult, logistic, nobackprop, tanh
from plait.dynet._operations.lstm_steps import split_gates
from plait.dynet._operations.random import noise
from plait.dynet._operations.reductions import layer_norm

# It takes the gates, the forget bias and the old cell, and gives (h, c).
_cell: Callable[..., Any] = operation("lstm_cell", name="add_input")


class _FusedLSTMBuilder(MaskedRNNBuilder):
    _has_cell = True
    _forget_bias = 1.0

    def _add_layer(self, inputs: int) -> list[Parameters]:
        return self._add_gate(4 * self._hidden, inputs, self._hidden)

    def _weights(self, run: Run, layer: int) -> Weights:
        return run.weights(self._layers[layer])

    def _scan(self, run: Run, layer: int, xs: list[Expression], old: LayerState) -> Any:
        w, u, b = self._weights(run, layer)
        found = _core.lstm_states(frontend, w, u, b, self._forget_bias, xs, old)
        return found[0] if found else super()._scan(run, layer, xs, old)

    def _step(self, run: Run, layer: int, x: Expression, old: LayerState) -> Any:
        (w, u, b), bias = self._weights(run, layer), self._forget_bias
        x = run.drop(x, self._input_rate, layer, "x")
        if not old:
            return _cell(affine(w, x, b), bias, 0.0)
        h, c = run.drop(old[0], self._state_rate, layer, "h"), old[1]
        gates = affine(u, h, affine(w, x, b))
        try:
            return _cell(gates, bias, c)
        except ValueError:  # One of the two may need broadcasting to the other's batch.
            batch = common_batch("add_input", gates._shape[0], c._shape[0])
        return _cell(with_batch(gates, batch), bias, with_batch(c, batch))


class CompactVanillaLSTMBuilder(_FusedLSTMBuilder):
    _collection_name = "compact-vanilla-lstm-builder"
    _weight_noise = 0.0

    def set_weightnoise(self, std: float) -> None:
        """Add Gaussian noise to the weights at each step."""
        self._weight_noise = real_number("set_weightnoise", "a deviation", std)

    def _is_deterministic(self) -> bool:
        return super()._is_deterministic() and not self._weight_noise

    def _weights(self, run: Run, layer: int) -> Weights:
        weights = super()._weights(run, layer)
        return [noise(p, self._weight_noise) for p in weights] if self._weight_noise else weights


class VanillaLSTMBuilder(_FusedLSTMBuilder):
    """`ln_lstm` adds layer norms. `forget_bias` is added at run time, and is not a weight."""

    _collection_name = "vanilla-lstm-builder"

    def __init__(
        self,
        layers: int,
        input_dim: int,
        hidden_dim: int,
        model: ParameterCollection,
        ln_lstm: bool = False,
        forget_bias: float = 1.0,
    ) -> None:
        self._forget_bias = as_number(self.whoami(), "a forget bias", forget_bias)
        # As in DyNet, the norms go in the parent collection, so that saved files agree.
        self._norm_collection = model if ln_lstm else None
        self._layer_norms: list[list[Parameters]] = []
        super().__init__(layers, input_dim, hidden_dim, model)
        self._spec += (bool(ln_lstm), self._forget_bias)

    def _add_layer(self, inputs: int) -> list[Parameters]:
        weights = self._add_weights(inputs)
        if (model := self._norm_collection) is not None:
            sizes = 4 * self._hidden, 4 * self._hidden, self._hidden
            self._layer_norms.append([model.add_parameters(n, at) for n in sizes for at in (1, 0)])
        return weights

    def _add_weights(self, inputs: int) -> list[Parameters]:
        return super()._add_layer(inputs)

    def _norms(self) -> list[Parameters]:
        return [parameter for layer in self._layer_norms for parameter in layer]

    def _step(self, run: Run, layer: int, x: Expression, old: LayerState) -> Any:
        if not self._layer_norms:
            return super()._step(run, layer, x, old)
        w, u, b = self._weights(run, layer)
        h_gain, h_bias, x_gain, x_bias, c_gain, c_bias = run.weights(self._layer_norms[layer])
        sums = b + layer_norm(w * run.drop(x, self._input_rate, layer, "x"), x_gain, x_bias)
        if old:
            sums += layer_norm(u * run.drop(old[0], self._state_rate, layer, "h"), h_gain, h_bias)
        admit, forget, emit, fresh = split_gates("add_input", sums)
        c = cmult(logistic(admit), tanh(fresh))
        if old:
            c += cmult(logistic(forget + self._forget_bias), old[1])
        return cmult(logistic(emit), tanh(layer_norm(c, c_gain, c_bias))), c


LSTMBuilder = VanillaLSTMBuilder


class SparseLSTMBuilder(VanillaLSTMBuilder):
    """A vanilla LSTM with a mask, of zeros and ones, over each matrix."""

    def _add_weights(self, inputs: int) -> list[Parameters]:
        add, rows = self._collection.add_parameters, 4 * self._hidden
        dims = (rows, inputs), (rows, self._hidden)
        matrices, masks = [add(dim) for dim in dims], [add(dim, 1) for dim in dims]
        return [*matrices, add(rows, 0), *masks]

    def _weights(self, run: Run, layer: int) -> Weights:
        w, u, b, w_mask, u_mask = super()._weights(run, layer)
        return cmult(w, nobackprop(w_mask)), cmult(u, nobackprop(u_mask)), b

    def set_sparsity(self, sparsity: float) -> None:
        """Mask that fraction of the matrices' weights: those of least magnitude, in any layer."""
        fraction = as_rate("set_sparsity", sparsity)
        masks = [mask for layer in self._layers for mask in layer[3:]]
        matrices = [matrix for layer in self._layers for matrix in layer[:2]]
        sizes = [np.abs(w.as_array() * m.as_array()) for w, m in zip(matrices, masks, strict=True)]
        ascending = np.sort(np.concatenate(sizes, axis=None))
        pruned = int(len(ascending) * fraction)
        for size, mask in zip(sizes, masks, strict=True):
            mask.set_value(size > (ascending[pruned - 1] if pruned else -1))
