import copy
import pickle

import numpy as np
import pytest

import plait


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (1.5, np.float32),
        ([[1, 2]], np.int64),
        ([True], bool),
        (np.arange(6, dtype=np.uint8), np.int64),
        (np.arange(6, dtype=">f8").reshape(2, 3).T[::-1], np.float32),
        (np.broadcast_to(np.float16(2), (2, 2)), np.float32),
    ],
)
def test_data_becomes_one_of_three_dtypes(data, dtype):
    x, array = plait.tensor(data), np.asarray(data)
    assert (x.dtype, x.shape, x.ndim, x.size) == (dtype, array.shape, array.ndim, array.size)
    assert x.tolist() == array.tolist()


@pytest.mark.parametrize("make", [plait.tensor, plait.Parameter])
def test_the_input_is_copied(make):
    array = np.zeros(3, np.float32)
    x = make(array)
    array[0] = 1
    assert x.tolist() == [0, 0, 0]


def test_a_graph_takes_an_array_as_it_is_when_the_line_runs():
    array = np.ones(3, np.float32)
    with plait.Graph():
        x = plait.ones(3) * array
        array[:] = 5
        assert x.tolist() == [1, 1, 1]


def test_one_element_acts_as_a_number():
    with plait.Graph():
        x = plait.tensor([0.5, 2.5]).sum()
        assert (float(x), int(x), bool(x), f"{x:.2f}") == (3.0, 3, True, "3.00")
        assert "abc"[plait.argmax([0, 1, 0])] == "b"
        assert [type(plait.tensor(n).item()) for n in (1.0, 1, True)] == [float, int, bool]


def test_repr_shows_the_value():
    assert repr(plait.tensor([1, 2])) == "Tensor([1, 2])"
    assert repr(plait.Parameter([[1], [2]])) == "Parameter([[1.],\n           [2.]])"


def test_tensors_are_keys_by_identity_and_differ_from_other_objects():
    a, b = plait.ones(2), plait.ones(2)
    assert len({a, b, a}) == 2
    assert a not in (None, "text")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_a_constant_or_a_parameter_of_its_own(duplicate):
    w = plait.Parameter([1, 2])
    with plait.Graph():
        doubled, twin, same_twin = duplicate([w * 2, w, w])
    twin.assign([0, 0])
    assert (doubled.graph, doubled.tolist()) == (None, [2, 4])
    assert twin is same_twin
    assert w.tolist() == [1, 2]
