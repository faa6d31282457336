import copy
import pickle

import numpy as np
import pytest

import plait
from plait import nn


class Model(nn.Module):
    def __init__(self):
        self.words = ["a", "b"]
        self.layers = [nn.Linear(2, 2), (nn.Linear(2, 2, bias=False),)]
        self.heads = {"tag": plait.Parameter([1, 2])}
        self.tied = self.layers[0].weight
        self.layers[0].owner = self


def test_each_parameter_is_found_once_whatever_holds_it():
    names = [name for name, _ in Model().named_parameters()]
    assert names == ["layers.0.weight", "layers.0.bias", "layers.1.0.weight", "heads.tag"]
    assert repr(Model()) == "<Model with 12 weights>"


def test_a_state_is_a_snapshot():
    model = Model()
    state = model.state_dict()
    model.heads["tag"].assign([0, 0])
    model.load_state_dict(state)
    assert model.heads["tag"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"heads.tag": np.ones(3)}, r"expected heads.tag to be real numbers of shape \(2,\)"),
        ({"heads.tag": ["a", "b"]}, "expected heads.tag to be real numbers"),
        ({"spare": 1}, "also has spare"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    model = Model()
    before = model.tied.tolist()
    with pytest.raises(ValueError, match=message):
        model.load_state_dict(Model().state_dict() | change)
    assert model.tied.tolist() == before


def test_two_parameters_cannot_share_a_name():
    model = Model()
    model.heads = {1: plait.Parameter(1), "1": plait.Parameter(2)}
    with pytest.raises(ValueError, match=r"got two parameters at heads\.1"):
        model.state_dict()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_its_ties_and_shares_nothing(duplicate):
    model = Model()
    twin = duplicate(model)
    assert twin.tied is twin.layers[0].weight is not model.tied
    assert np.array_equal(twin.tied, model.tied)


def test_printing_shows_the_layers_and_their_sizes():
    model = Model()
    model.layers[1][0].freeze()
    assert str(model).splitlines() == [
        "Model with 12 weights (4 frozen): heads.tag (2,), tied (2, 2) tied to layers.0.weight",
        "  layers.0: Linear with 6 weights: weight (2, 2), bias (2,)",
        "    owner: the same as the whole model",
        "  layers.1.0: Linear with 4 weights (frozen): weight (2, 2)",
    ]


def test_a_subclass_may_list_its_own_parameters():
    class Hidden(nn.Module):
        def named_parameters(self):
            return [("w", weight)]

    weight = plait.Parameter(1)
    Hidden().load_state_dict({"w": 2})
    assert Hidden().state_dict() == {"w": 2}
