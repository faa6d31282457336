"""What the passes and the coarse batch keys save. The random graphs check that results agree."""

import numpy as np
import pytest
from closeness import assert_close

import plait
import plait.dynet as dy
from plait import nn

X = np.linspace(-1, 1, 8, dtype=np.float32)


def forward_rows(program, **options):
    with plait.profile() as report, plait.Graph(**options):
        program().numpy()
    return {row.name[:-8]: row for row in report.rows() if row.name.endswith(" forward")}


@pytest.mark.parametrize("grad", [True, False])
def test_an_elementwise_run_is_one_kernel(grad):
    weight = plait.Parameter(X)

    def program():
        return plait.where(weight < X, plait.tanh(weight * X + 1), 0.5) / 3

    assert [name[:5] for name in forward_rows(program, grad=grad)] == ["fused"]
    assert len(forward_rows(program, passes=False)) == 6


def test_a_tensor_that_the_user_holds_keeps_its_value_through_a_step():
    weight = plait.Parameter(X)
    with plait.Graph():
        held = weight * X
        plait.optim.SGD([weight], lr=1).step(plait.grad(plait.tanh(held).sum()))
    assert_close(held, X * X)


def test_neighbouring_products_of_one_input_are_one_node():
    layers = [nn.Linear(8, 5) for _ in range(3)]

    def program():
        return plait.add_n([f(x) for x in map(plait.tensor, [X, -X]) for f in layers])

    assert forward_rows(program)["affine"][3:5] == (1, 2)
    assert forward_rows(program, passes=False)["affine"][3:5] == (3, 6)


def test_work_on_a_repeated_word_is_done_once():
    table, layer = nn.Embedding(9, 8), nn.Linear(8, 5)
    rows = forward_rows(lambda: plait.add_n([plait.tanh(layer(table(w))) for w in [1, 2, 1, 1, 2]]))
    assert [rows[name].nodes for name in ("take", "affine", "tanh")] == [2, 2, 2]


def test_unequal_lengths_take_as_few_kernel_calls_as_equal_ones():
    layer, norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def encode(length):
        x = norm(plait.tanh(layer(np.ones((length, 8)))))
        mixed = plait.softmax(x @ x.T) @ x
        picked = plait.concat([mixed, x])[np.arange(length)]
        return plait.segment_sum(picked, np.arange(length) % 2, 2).mean(0)

    def calls(lengths):
        rows = forward_rows(lambda: plait.add_n([encode(length) for length in lengths]))
        return sum(row.calls for row in rows.values())

    assert calls(range(2, 34)) == calls([7] * 32) < 16


def test_changing_an_input_undoes_what_the_passes_merged():
    table = dy.ParameterCollection().add_lookup_parameters(
        (3, 2), init=np.arange(6.0).reshape(3, 2)
    )
    dy.renew_cg()
    first = dy.lookup(table, 1, update=False)
    total = first + dy.lookup(table, 1, update=False) * 10
    assert total.value() == [22, 33]
    first.set(2)
    assert total.value() == [24, 35]


def test_reverting_keeps_what_was_fused_before_the_checkpoint():
    weight = dy.ParameterCollection().add_parameters(8, init=X)
    dy.renew_cg()
    kept = dy.tanh(dy.cmult(weight, dy.inputVector(X)) + 1)
    for recalculate in False, True, False:
        dy.cg_checkpoint()
        value = (dy.logistic(kept * 2) + 1).npvalue(recalculate)
        dy.cg_revert()
        assert_close(value, 1 + 1 / (1 + np.exp(-2 * np.tanh(X * X + 1))))
    dy.sum_elems(kept).backward()
    assert_close(weight.grad_as_array(), X * (1 - np.tanh(X * X + 1) ** 2))


@pytest.mark.parametrize("rows", [0, 2])
@pytest.mark.parametrize("used", range(3))
@pytest.mark.parametrize("cut", [slice(0, 0), slice(2, None), slice(1, None)])
def test_only_the_merged_product_that_a_slice_is_of_gets_a_gradient(rows, used, cut):
    layers = [plait.nn.Linear(3, 3) for _ in range(3)]
    with plait.Graph():
        x = plait.tanh(plait.ones((rows, 3)))
        loss = [layer(x) for layer in layers][used][cut].sum()
        gradients = plait.grad(loss)
    assert [layer.weight in gradients for layer in layers] == [at == used for at in range(3)]
