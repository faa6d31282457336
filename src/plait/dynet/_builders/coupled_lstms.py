"""The LSTMs whose forget gate is one minus the input gate."""

from typing import ClassVar

from plait.dynet._builders.rnn import LayerState, RNNBuilder, Run, affine
from plait.dynet._expressions.expression import Expression
from plait.dynet._model.parameters import Parameters
from plait.dynet._operations.elementwise import cmult, logistic, tanh


class _CoupledGatesBuilder(RNNBuilder):
    _has_cell = True
    _has_peepholes: ClassVar[bool]

    def _add_layer(self, inputs: int) -> list[Parameters]:
        hidden, peephole = self._hidden, self._hidden if self._has_peepholes else 1
        gates = (inputs, hidden, peephole), (inputs, hidden, peephole), (inputs, hidden)
        return [p for columns in gates for p in self._add_gate(hidden, *columns)]

    def _step(self, run: Run, layer: int, x: Expression, old: LayerState) -> LayerState:
        def peep(weights: Expression, c: Expression, total: Expression) -> Expression:
            if not self._has_peepholes:
                return total
            return affine(weights, run.drop(c, self._state_rate, layer, "c"), total)

        wi, ui, ci, bi, wo, uo, co, bo, wc, uc, bc = run.weights(self._layers[layer])
        x = run.drop(x, self._input_rate, layer, "x")
        admit, emit, fresh = affine(wi, x, bi), affine(wo, x, bo), affine(wc, x, bc)
        if old:
            h, c = run.drop(old[0], self._state_rate, layer, "h"), old[1]
            emit, fresh = affine(uo, h, emit), affine(uc, h, fresh)
            c = c + cmult(logistic(peep(ci, c, affine(ui, h, admit))), tanh(fresh) - c)
        else:
            c = cmult(logistic(admit), tanh(fresh))
        return cmult(logistic(peep(co, c, emit)), tanh(c)), c


class CoupledLSTMBuilder(_CoupledGatesBuilder):
    """Its input and output gates also see the cell."""

    _collection_name, _has_peepholes = "lstm-builder", True


class FastLSTMBuilder(_CoupledGatesBuilder):
    """As in DyNet, it has weights for diagonal peepholes, and does not use them."""

    _collection_name, _has_peepholes = "fast-lstm-builder", False
