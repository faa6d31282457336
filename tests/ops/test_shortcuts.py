"""The hot operations skip their Python frame, and must still pass for functions."""

import inspect
import pickle

import pytest

import plait


def test_keywords_and_defaults_work():
    x = plait.ones((1, 2))
    assert plait.relu(x=x).tolist() == [[1, 1]]
    assert plait.concat([x, x]).shape == plait.concat(iter([x, x])).shape == (2, 2)
    assert plait.concat([x, x], 1).shape == plait.concat([x, x], axis=1).shape == (1, 4)
    assert plait.softmax(x, axis=0).tolist() == [[1, 1]]


def test_a_wrong_number_of_arguments_is_pythons_own_error():
    with pytest.raises(TypeError, match=r"matmul\(\) missing 1 required positional argument: 'b'"):
        plait.matmul(plait.ones(2))


@pytest.mark.parametrize("name", plait.ops.__all__)
def test_each_has_a_name_a_docstring_and_a_signature_and_pickles(name):
    function = getattr(plait, name)
    assert function.__name__ == name
    assert inspect.getdoc(function).strip()
    assert "args" not in inspect.signature(function).parameters
    assert pickle.loads(pickle.dumps(function)) is function
