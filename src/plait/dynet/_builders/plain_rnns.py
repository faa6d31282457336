"""The recurrent builders that have no cell."""

from plait.dynet._builders.rnn import LayerState, MaskedRNNBuilder, RNNBuilder, Run, affine
from plait.dynet._expressions.expression import Expression
from plait.dynet._model.parameters import Parameters
from plait.dynet._operations.elementwise import cmult, logistic, tanh
from plait.dynet._operations.random import dropout


class SimpleRNNBuilder(MaskedRNNBuilder):
    """h' = tanh(W x + U h + b)"""

    _collection_name = "simple-rnn-builder"

    def set_dropouts(self, d: float, d_h: float) -> None:
        super().set_dropouts(d, d_h)

    def _add_layer(self, inputs: int) -> list[Parameters]:
        return self._add_gate(self._hidden, inputs, self._hidden)

    def _step(self, run: Run, layer: int, x: Expression, old: LayerState) -> LayerState:
        w, u, b = run.weights(self._layers[layer])
        total = affine(w, run.drop(x, self._input_rate, layer, "x"), b)
        if old:
            total = affine(u, run.drop(old[0], self._state_rate, layer, "h"), total)
        return (tanh(total),)


class GRUBuilder(RNNBuilder):
    """Its dropout draws new masks at each step, for each layer's input and for the output."""

    _collection_name = "gru-builder"

    def _add_layer(self, inputs: int) -> list[Parameters]:
        return [p for _ in range(3) for p in self._add_gate(self._hidden, inputs, self._hidden)]

    def _step(self, run: Run, layer: int, x: Expression, old: LayerState) -> LayerState:
        wz, uz, bz, wr, ur, br, wh, uh, bh = run.weights(self._layers[layer])
        if self._input_rate:
            x = dropout(x, self._input_rate)
        if not old:
            return (cmult(logistic(affine(wz, x, bz)), tanh(affine(wh, x, bh))),)
        h = old[0]
        change = logistic(affine(uz, h, affine(wz, x, bz)))
        reset = logistic(affine(ur, h, affine(wr, x, br)))
        fresh = tanh(affine(uh, cmult(reset, h), affine(wh, x, bh)))
        return (h + cmult(change, fresh - h),)

    def _output(self, run: Run, h: Expression) -> Expression:
        return dropout(h, self._input_rate) if self._input_rate else h
