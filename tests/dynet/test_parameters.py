import pickle

import dynet_programs as programs
import numpy as np
import pytest

import plait.dynet as dy

SAME_AS_DYNET = """
    [pc.add_parameters(1, name=n).name() for n in ('', 'W', 'W', '', 'W')], pc.name()
    [pc.add_subcollection(n).add_parameters(1).name() for n in (None, 's', 's', None)]
    pc.add_parameters(1); repr(pc.add_lookup_parameters((2, 2))), repr(pc.add_parameters(1))
    s = pc.add_subcollection(); s.add_parameters((2, 3)); x(2); pc.parameter_count()
    t = pc.add_lookup_parameters((3, 2), 1); t.shape(), t.dim(), len(t), t.npvalue(), t.as_array()
    pc.add_lookup_parameters(3).shape(), pc.add_lookup_parameters((3, 2, 4))[1].dim()
    pc.add_parameters(5, np.arange(6.0).reshape(2, 3)).as_array()
    pc.add_parameters((2, 3), NumpyInitializer(np.arange(6.0).reshape(2, 3))).as_array()
    [pc.add_parameters((2, 2), i).as_array() for i in (2, 'identity', ConstInitializer(3))]
    p = pc.add_parameters(3); p.set_value([1, 2, 3]); p.clip_inplace(0, 2); p.scale(2); p.value()
    p = pc.add_parameters(1, 1); (p * 2).backward(); p.scale_gradient(3); p.grad_as_array()
    p = pc.add_parameters(1, 1); (p * 2).backward(); p.zero(); p.as_array(), p.grad_as_array()
    t = pc.add_lookup_parameters((3, 2), 1); t.init_from_array(np.eye(2)); t.as_array()
    t = pc.add_lookup_parameters((3, 2), 1); t.init_row(1, [4, 5]); t.rows_as_array([1, 0])
    t = pc.add_lookup_parameters((3, 1)); t[1].backward(); t.scale_gradient(2); t.grad_as_array()
    t = pc.add_lookup_parameters((3, 1)); t[1].backward(); t.rows_grad_as_array([1, 0])
    pc.set_weight_decay(0.25); pc.add_subcollection().get_weight_decay()
"""


@pytest.mark.parametrize("source", SAME_AS_DYNET.strip().splitlines(), ids=str.strip)
def test_same_as_dynet(oracle, source):
    oracle.compare(programs.result, source.strip())


@pytest.mark.parametrize(
    "making",
    [
        "add_parameters(20000)",
        "add_parameters((50, 400))",
        "add_parameters((20, 20, 50))",
        "add_parameters((5, 5, 20, 40))",
        "add_parameters((50, 400), GlorotInitializer(gain=4))",
        "add_parameters((50, 400), 'uniform', scale=3)",
        "add_parameters((50, 400), 'normal', mean=1, std=3)",
        "add_parameters((50, 400), 'he')",
        "add_parameters((50, 400), NormalInitializer(2, 9))",
        "add_parameters((50, 400), UniformInitializer(0.1))",
        "add_lookup_parameters((400, 50))",
        "add_lookup_parameters((400, 50), 'he')",
        "add_lookup_parameters((400, 50), GlorotInitializer(is_lookup=True))",
    ],
)
def test_initial_weights_are_spread_as_dynets(oracle, making):
    source = f"reset_random_seed(1); np.quantile(pc.{making}.as_array(), [0.05, 0.3, 0.7, 0.95])"
    ours, theirs = programs.result(dy, source), oracle.run(programs.result, source)
    np.testing.assert_allclose(ours, theirs, atol=0.03 * np.ptp(theirs))


def test_saxe_weights_are_orthogonal(pc):
    matrix = pc.add_parameters((4, 4), dy.SaxeInitializer(2)).as_array()
    np.testing.assert_allclose(matrix @ matrix.T, 4 * np.eye(4), atol=1e-5)


def test_weights_from_a_file_are_column_major(pc, tmp_path):
    (tmp_path / "numbers").write_bytes(b"\xef\xbb\xbf1 2\r\n3 4\r\n")
    initializer = dy.FromFileInitializer(tmp_path / "numbers")
    assert pc.add_parameters((2, 2), initializer).as_array().tolist() == [[1, 3], [2, 4]]
    with pytest.raises(RuntimeError, match="expected 3 numbers"):
        pc.add_parameters(3, initializer)


def test_a_table_of_matrices_round_trips(pc):
    array = np.arange(24.0).reshape(2, 3, 4)
    table = pc.lookup_parameters_from_numpy(array)
    np.testing.assert_array_equal(table.as_array(), array)
    np.testing.assert_array_equal([row.npvalue() for row in table], array)
    table.init_row(0, array[1])
    np.testing.assert_array_equal(table.row_as_array(0), array[1])


def test_a_row_of_nan_can_be_replaced(pc):
    table = pc.add_lookup_parameters((2, 2), np.nan)
    table.init_row(1, [1, 2])
    assert table[1].value() == [1, 2]


def test_a_graph_keeps_the_parameters_that_it_has_read(oracle):
    oracle.compare(programs.changes_within_a_graph)


def test_a_parameters_own_value_is_never_stale(pc):
    p = pc.add_parameters(1, 1)
    assert (p * 2).value() == 2
    p.set_value([5])
    assert p.value() == 5


def test_a_subclass_may_use_any_name(oracle):
    oracle.compare(programs.subclasses_with_private_names)


class Regularised(dy.ParameterCollection):
    def __init__(self):
        self.w, self.b = self.add_parameters(1, 1), self.add_parameters(1, 2)
        self._parameters = [self.w]


def test_a_subclass_keeps_its_own_names_in_a_pickle():
    twin = pickle.loads(pickle.dumps(Regularised()))
    assert twin._parameters == [twin.w] and twin.parameters_list() == [twin.w, twin.b]


def test_masks_resizing_and_gradients_of_slices(oracle):
    oracle.compare(programs.arrays_and_slices)


def test_expr_is_frozen_and_warns_once(pc):
    p = pc.add_parameters(1, 3)
    with pytest.warns(UserWarning, match="no gradient") as caught:
        (p.expr() * p.expr() + p).backward()
    assert (len(caught), p.grad_as_array()[0]) == (1, 1)
