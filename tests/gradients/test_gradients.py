import pickle

import numpy as np
import pytest

import plait

table, bias = plait.Parameter(np.ones((5, 2))), plait.Parameter([1, 1])


def of_rows(*rows):
    with plait.Graph():
        return plait.grad(plait.add_n([table[row] for row in rows]).sum())


def listed(gradients, parameter=table):
    return [array.tolist() for array in gradients.rows(parameter)]


def test_a_table_has_only_the_rows_used():
    gradients = of_rows(3, 1, -2)
    assert listed(gradients) == [[1, 3], [[1, 1], [2, 2]]]
    assert gradients[table].numpy()[:, 0].tolist() == [0, 1, 0, 2, 0]


def test_a_table_that_is_also_used_whole_has_all_of_its_rows():
    with plait.Graph():
        gradients = plait.grad((table @ table[1]).sum())
    assert listed(gradients) == [[0, 1, 2, 3, 4], [[1, 1], [6, 6], [1, 1], [1, 1], [1, 1]]]


def test_an_unused_parameter_has_zero():
    gradients = of_rows(0)
    assert list(gradients) == list(dict(gradients.items())) == [table]
    assert bias not in gradients
    assert (gradients[bias].tolist(), listed(gradients, bias)) == ([0, 0], [[], []])


def test_sums_stay_sparse_and_leave_their_terms_alone():
    a, b = of_rows(0, 2), of_rows(2, 4)
    assert listed(sum([a, b * 2])) == [[0, 2, 4], [[1, 1], [3, 3], [2, 2]]]
    assert listed(a) == [[0, 2], [[1, 1], [1, 1]]]


def test_sparse_and_dense_ones_add():
    total = of_rows(1) + plait.Gradients({table: np.ones((5, 2)), bias: [3, 4]}) / 2
    assert total[table].numpy()[:, 0].tolist() == [0.5, 1.5, 0.5, 0.5, 0.5]
    assert total[bias].tolist() == [1.5, 2]


def test_norm_scaling_and_clipping():
    gradients = plait.Gradients({bias: [3, 4]})
    assert (np.float32(-2) * gradients).norm() == 2 * gradients.norm() == 10
    assert gradients.clip(2.5)[bias].tolist() == [1.5, 2]
    assert gradients.clip(6)[bias].tolist() == gradients[bias].tolist() == [3, 4]


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_the_norm_outlasts_squares_that_float32_cannot_hold(size):
    norm = plait.Gradients({bias: [3 * size, 4 * size]}).norm()
    assert norm == pytest.approx(5 * size, rel=1e-6, abs=1e-18)


def test_each_loss_of_a_graph_has_gradients_of_its_own():
    with plait.Graph():
        shared = bias * 2
        first = plait.grad(shared.sum())
        second = plait.grad((shared * shared).sum())
    assert (first[bias].tolist(), second[bias].tolist()) == ([2, 2], [8, 8])


def test_a_loss_of_no_parameter_has_none():
    with plait.Graph():
        assert len(plait.grad(plait.tanh(1.0))) == 0


def test_they_pickle_beside_their_parameters():
    twin, gradients = pickle.loads(pickle.dumps((table, of_rows(3) * 2)))
    assert listed(gradients, twin) == [[3], [[2, 2]]]
