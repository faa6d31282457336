"""Whatever holds a parameter, it is trained and saved, or else plait raises."""

import collections
import copy
import dataclasses
import functools
import logging
import threading
import types
import weakref

import numpy as np
import pytest

import plait
from plait import nn
from plait.nn.internal import walk


@dataclasses.dataclass
class Block:
    layer: object
    spare: object = None


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    layer: object


class SlottedModule(nn.Module):
    __slots__ = ("layer",)

    def __init__(self, layer):
        self.layer = layer


class Labelled(list):
    def __init__(self, layer):
        self.layer = layer


def apply(layer, x):
    return layer(x)


def in_array(layer):
    array = np.empty(1, object)
    array[0] = layer
    return array


def holding(held):
    model = nn.Module()
    model.held, model.head = held, nn.Linear(8, 8)
    return model


def by_attribute(held, x):
    return held.layer(x)


def by_index(held, x):
    return held[0](x)


# How to hold a layer, how to call it there, and its path.
HOLDERS = {
    "dataclass": (Block, by_attribute, "layer"),
    "slots": (Slotted, by_attribute, "layer"),
    "module with slots": (SlottedModule, by_attribute, "layer"),
    "subclass of list": (Labelled, by_attribute, "layer"),
    "namespace": (lambda layer: types.SimpleNamespace(layer=layer), by_attribute, "layer"),
    "deque": (lambda layer: collections.deque([layer]), by_index, "0"),
    "array": (lambda layer: {0: in_array(layer)}, lambda h, x: h[0][0](x), "0.0"),
    "UserDict": (lambda layer: collections.UserDict({0: layer}), by_index, "data.0"),
    "nested": (lambda layer: [Block({0: layer})], lambda h, x: h[0].layer[0](x), "0.layer.0"),
    "closure": (lambda layer: lambda x: layer(x), apply, "layer"),
    "default": (lambda layer: lambda x, own=layer: own(x), apply, "own"),
    "partial": (lambda layer: functools.partial(apply, layer), apply, "args.0"),
    "method": (lambda layer: types.MethodType(apply, layer), apply, "self"),
    "compiled closure": (lambda layer: plait.compile(lambda x: layer(x)), apply, "layer"),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_held_layer_is_trained_saved_and_quantized(name, tmp_path):
    hold, call, path = HOLDERS[name]
    model, loaded = (holding(hold(nn.Linear(8, 8))) for _ in range(2))
    names = ["head.weight", "head.bias", f"held.{path}.weight", f"held.{path}.bias"]
    assert [name for name, _ in model.named_parameters()] == names
    assert "Linear with 72 weights" in str(model).splitlines()[2]
    small, x = plait.quantize(model), plait.ones(8)
    before = call(small.held, x).numpy()
    with plait.Graph():
        plait.optim.SGD(model.parameters(), lr=1).step(plait.grad(call(model.held, x).sum()))
    plait.save(model, tmp_path / "file")
    plait.load(loaded, tmp_path / "file")
    assert np.array_equal(call(small.held, x), before)
    np.testing.assert_allclose(call(loaded.held, x), before - 9, atol=0.1)


def test_a_layer_on_the_class_is_found_and_a_copy_never_shares_it():
    class Model(nn.Module):
        shared = nn.Linear(8, 8)

    assert list(Model().state_dict()) == ["shared.weight", "shared.bias"]
    with pytest.raises(ValueError, match=r"shared\.weight, which the copy would share"):
        plait.quantize(Model())
    assert Model.shared.weight.requires_grad


@pytest.mark.parametrize(
    "hold",
    [
        lambda layer: {layer},
        lambda layer: [frozenset([(1, layer)])],
        lambda layer: {layer: "key"},
        lambda layer: iter([layer]),
        lambda layer: (one for one in [layer]),
        lambda layer: eval("lambda x: layer(x)", {"layer": layer}),
    ],
)
def test_a_layer_that_has_no_name_is_refused(hold):
    layer = nn.Linear(2, 3)
    model = holding(hold(layer))
    for method in model.parameters, model.state_dict:
        with pytest.raises(ValueError, match=r"only held.*refers to"):
            method()
    model.layer = layer
    assert len(model.parameters()) == 4


def test_other_references_change_no_name_and_add_nothing():
    model, other = holding(None), nn.Linear(2, 2)
    model.held = [lambda x: model.head(x), Block(model.head), weakref.ref(other)]
    model.proxies = Block(weakref.proxy(other), weakref.proxy(nn.Module()))
    model.optimizer = plait.optim.SGD([*model.parameters(), *other.parameters()])
    model.tools = [logging.getLogger("model"), threading.Lock(), np, np.ones(2), plait.gelu, apply]
    assert list(model.state_dict()) == ["head.weight", "head.bias"]


def test_a_layer_whose_callback_uses_the_whole_model_is_frozen_alone():
    model = holding(nn.Linear(8, 8))
    model.held.before, model.held.after = (lambda x: model.head(x)), model.parameters
    model.held.freeze()
    assert [w.requires_grad for w in model.parameters()] == [False, False, True, True]
    small = plait.quantize(model)
    assert np.array_equal(small.held.before(np.ones(8)), small.head(np.ones(8)))


def test_a_trainer_that_holds_the_model_and_another_is_refused():
    model = holding(None)
    model.held = Block(Block([model]))
    assert len(model.parameters()) == 2
    model.held.spare = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"held\.spare\.weight.*weakref\.ref"):
        model.parameters()


def test_a_parameter_that_only_an_expression_holds_is_refused():
    with pytest.raises(ValueError, match="expected held to be a parameter"):
        holding(0.1 * plait.Parameter([1, 2])).parameters()


def test_a_copy_keeps_a_table_that_is_a_view_of_another_layer():
    model = holding(nn.Embedding(8, 8))
    model.held.weight = model.head.weight.T
    twin = copy.deepcopy(model)
    twin.head.weight.assign(np.ones((8, 8)))
    assert len(twin.parameters()) == 2 and twin.held(0).tolist() == [1] * 8


@pytest.mark.parametrize("holder", [lambda one: one, Slotted, Labelled, lambda one: lambda: one])
def test_a_data_set_is_passed_over_but_not_a_layer_in_it(holder):
    model = nn.Module()
    model.examples = [Block(["a", "word"], {"tags": np.arange(2)}) for _ in range(1000)]
    model.examples[0].spare["all"] = model.examples
    assert len(walk(model)) == 1
    layer = nn.Linear(2, 2)
    model.examples[-1].spare["deep"] = np.array([None])
    model.examples[-1].spare["deep"][0] = Block(holder(layer))
    assert list(map(id, model.parameters())) == [id(layer.weight), id(layer.bias)]


def test_a_deep_copy_has_closures_of_its_own():
    class Net(nn.Module):
        def __init__(self):
            self.layer = nn.Linear(2, 2)
            self.apply = lambda x: self.layer(x)

    online = Net()
    target = copy.deepcopy(online).freeze()
    target.layer.bias.assign([1, 1])
    assert online.layer.weight.requires_grad and list(target.state_dict()) == list(
        online.state_dict()
    )
    assert target.apply([0.0, 0.0]).tolist() == [1, 1]


def test_a_deep_copy_finds_closures_wherever_they_are_kept():
    class Net(nn.Module):
        def __init__(self):
            layer = self.layer = nn.Linear(2, 2)
            self.nested = {"steps": [(lambda x: layer(x),)]}
            self.options = types.SimpleNamespace(step=functools.partial(lambda x: layer(x)))
            self.options.itself = self.options

    target = copy.deepcopy(Net())
    target.layer.bias.assign([1, 1])
    assert target.options.itself is target.options
    for step in target.nested["steps"][0][0], target.options.step:
        assert step([0.0, 0.0]).tolist() == [1, 1]


def test_a_class_may_list_its_instances():
    class Net(nn.Module):
        instances = []  # noqa: RUF012

        def __init__(self):
            self.layer = nn.Linear(2, 2)
            Net.instances.append(self)

    first, _ = Net(), Net()
    assert list(first.state_dict()) == ["layer.weight", "layer.bias"]


def test_a_wrapped_model_that_a_module_holds_is_saved(tmp_path):
    torch = pytest.importorskip("torch")

    class Net(nn.Module):
        def __init__(self):
            self.head = nn.Linear(2, 2)
            self.wrapped = plait.torch.wrap(nn.Linear(2, 3))

    saved, loaded, x = Net(), Net(), torch.ones(2)
    assert not torch.equal(loaded.wrapped(x), saved.wrapped(x))
    plait.save(saved, tmp_path / "net.safetensors")
    plait.load(loaded, tmp_path / "net.safetensors")
    assert torch.equal(loaded.wrapped(x), saved.wrapped(x))
