"""An LSTM's state is computed from its cell, so the gradient at the cell includes the state's."""

import numpy as np
import pytest
from closeness import assert_close

import plait
import plait.dynet as dy
from plait.engine._native import operation

lstm_cell = operation("lstm_cell")


def written_out(gates, forget_bias, old):
    i, f, o, u = (gates[..., 3 * at : 3 * at + 3] for at in range(4))
    cell = plait.sigmoid(f + forget_bias) * old + plait.sigmoid(i) * plait.tanh(u)
    return plait.sigmoid(o) * plait.tanh(cell), cell


def gradients(step, shape, wanted, create_graph=False, recompute=False):
    numbers = np.random.default_rng(0)
    weights = plait.Parameter(numbers.normal(size=(3, 12)))

    def block(h, c):
        return step(plait.tanh(h @ weights), 1.0, c)

    with plait.Graph():
        state, found = [plait.tensor(numbers.normal(size=shape)) * 1 for _ in range(2)], []
        for _ in range(3):
            state = plait.recompute(block)(*state) if recompute else block(*state)
            found += [*state, state[1].reshape(-1)]
        loss = state[0].sum() + (found[2] * found[2]).sum()
        targets = [found[at] for at in wanted]
        given = plait.grad(loss, wrt=targets, create_graph=create_graph)
        return [given[target].numpy() for target in targets]


@pytest.mark.parametrize("shape", [(3,), (2, 3)])
@pytest.mark.parametrize("wanted", [range(9), [1], [2], [7]])
@pytest.mark.parametrize("options", [{}, {"create_graph": True}, {"recompute": True}])
def test_it_is_that_of_the_cell_written_out(shape, wanted, options):
    expected = gradients(written_out, shape, wanted)
    for got, right in zip(gradients(lstm_cell, shape, wanted, **options), expected, strict=True):
        assert_close(got, right)


def test_a_layers_cell_has_it():
    layer = plait.nn.LSTMCell(2, 2)
    with plait.Graph():
        for _ in range(3):
            h, c = layer(plait.ones(2), None)
            squashed = np.tanh(c.numpy())
            assert_close(plait.grad(h.sum(), wrt=[c])[c], h.numpy() / squashed * (1 - squashed**2))


def test_a_builders_cell_has_dynets():
    model = dy.ParameterCollection()
    builder = dy.VanillaLSTMBuilder(1, 2, 2, model)
    for parameter in model.parameters_list():
        parameter.set_value(np.full(parameter.shape(), 0.3))
    dy.renew_cg()
    c, h = builder.initial_state().add_input(dy.inputVector([1, 2])).s()
    dy.sum_elems(h).backward(full=True)
    assert_close(c.gradient(), [0.52287519] * 2)  # From DyNet 2.2.


def test_a_custom_operation_may_have_the_cells_name():
    def lstm_cell(x):
        return 2 * x

    double = plait.custom_op(lstm_cell, shape=lambda shape: shape, vjp=lambda g, y, x: [2 * g])
    with plait.Graph():
        x = plait.tensor([1.0, 2.0]) * 1
        y = double(x)
        gradients = plait.grad(y.sum(), wrt=[x, y], create_graph=True)
        assert [gradients[each].numpy().tolist() for each in (x, y)] == [[2, 2], [1, 1]]
