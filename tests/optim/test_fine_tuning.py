"""Parameter groups and freezing."""

import copy

import numpy as np
import pytest

import plait
from plait import nn, optim


class Model(nn.Module):
    def __init__(self):
        self.embed, self.lstm, self.head = nn.Embedding(5, 3), nn.LSTM(3, 4), nn.Linear(4, 2)

    def gradients(self):
        with plait.Graph():
            outputs, _ = self.lstm([self.embed(word) for word in (1, 2)])
            return plait.grad(plait.cross_entropy(self.head(outputs[-1]), 1))


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam, optim.AdamW])
def test_groups_step_as_separate_optimizers_do(kind):
    a, b, c, x, y, z = (plait.Parameter([1, -2]) for _ in range(6))
    groups = [{"params": [a], "lr": 0.02}, {"params": b, "weight_decay": 0}, c]
    together = kind(groups, lr=0.1, weight_decay=0.5)
    settings = [(0.02, 0.5), (0.1, 0), (0.1, 0.5)]
    assert np.allclose([(group.lr, group.weight_decay) for group in together.groups], settings)
    apart = [kind([w], lr, weight_decay=d) for w, (lr, d) in zip((x, y, z), settings, strict=True)]
    for _ in range(3):
        for optimizer in [together, *apart]:
            optimizer.step(plait.Gradients(dict.fromkeys(optimizer.parameters, (3, 1))))
            optimizer.lr /= 2
    assert np.allclose([w.numpy() for w in (a, b, c)], [w.numpy() for w in (x, y, z)])


def test_a_groups_rate_is_saved_and_other_groups_are_refused():
    a, b = plait.Parameter(1), plait.Parameter(2)
    first, second = optim.SGD([{"params": a}, b], lr=1), optim.SGD([b, {"params": a}])
    first.groups[0].lr = 0.25
    second.load_state_dict(first.state_dict())
    assert [group.lr for group in second.groups] == [1, 0.25]
    with pytest.raises(ValueError, match="grouped as in the 2 saved groups"):
        optim.SGD([a, b]).load_state_dict(first.state_dict())


def test_bad_groups_are_refused():
    layer = nn.Linear(2, 2)
    for groups, message in [
        ([{"params": layer.parameters()}, layer.bias], "in one group, got bias in two"),
        ([{"params": [layer.bias], "betas": (0, 0)}], r"got \['params', 'betas'\]"),
        ([{"params": [layer.bias], "lr": -1}], "lr of at least 0"),
        ([{"params": []}], "at least one parameter"),
    ]:
        with pytest.raises(ValueError, match=message):
            optim.Adam(groups)


@pytest.mark.parametrize("part", ["embed", "lstm", "head"])
def test_a_frozen_module_gets_no_gradient_and_the_others_get_the_same(part):
    model = Model()
    whole, optimizer = model.gradients(), optim.AdamW(model.parameters())
    module = getattr(model, part).freeze()
    gradients, before = model.gradients(), module.state_dict()
    assert set(gradients) == set(model.parameters()) - set(module.parameters())
    assert all(np.allclose(gradient, whole[w]) for w, gradient in gradients.items())
    optimizer.step(whole)
    np.testing.assert_equal(module.state_dict(), before)
    module.unfreeze()
    assert set(model.gradients()) == set(whole)


def frozen_names(model):
    return [name for name, w in model.named_parameters() if not w.requires_grad]


def test_a_copy_is_frozen_alike_and_a_load_changes_only_weights(tmp_path):
    model, loaded = Model(), Model()
    model.embed.requires_grad = False
    plait.save(model, tmp_path / "file")
    plait.load(loaded, tmp_path / "file")
    assert np.array_equal(loaded.embed.weight, model.embed.weight)
    assert frozen_names(loaded) == []
    assert frozen_names(copy.deepcopy(model)) == ["embed.weight"]


def test_loading_pretrained_weights_does_not_unfreeze(tmp_path):
    plait.save(Model(), tmp_path / "file")
    plait.load(model := Model().freeze(), tmp_path / "file")
    assert not model.head.weight.requires_grad


def test_a_step_that_trains_nothing_says_so():
    model = Model().freeze()
    optimizer = optim.SGD(model.parameters())
    with pytest.raises(ValueError, match="got only frozen ones"):
        optimizer.step(model.gradients())
    optimizer.step(Model().gradients())  # This is how one of a GAN's halves sits a step out.
    model.head.unfreeze()
    with pytest.raises(ValueError, match="got others"):
        optimizer.step(Model().gradients())
    with pytest.warns(RuntimeWarning, match="nothing is trained"):
        optimizer.step(plait.Gradients())


def test_a_refusal_names_the_parameter():
    model = Model()
    gradients = plait.Gradients({model.head.bias: [0, np.nan]})
    with pytest.raises(FloatingPointError, match=r"for head\.bias, of shape \(2,\)"):
        optim.SGD(model.parameters()).step(gradients)


def test_parameters_can_be_added_later():
    a, b = plait.Parameter(0), plait.Parameter(0)
    optimizer = optim.SGD([{"params": a, "lr": 2}], lr=1)
    optimizer.parameters += (b,)
    optimizer.step(plait.Gradients({a: 1, b: 1}))
    assert (a.item(), b.item()) == (-2, -1)


def test_the_gradient_check_passes_over_frozen_parameters():
    layer = nn.Linear(2, 2)
    layer.weight.requires_grad = False
    plait.testing.check_gradients(lambda x: plait.tanh(layer(x)).sum(), np.ones(2))


@pytest.mark.parametrize("order", [(True, False), (False, True), (False, True, False, True)])
def test_each_use_follows_the_flag_of_its_own_line(order):
    table, layer = nn.Embedding(3, 2), nn.Linear(2, 2)
    loss_of = plait.compile(lambda: plait.tanh(layer(table(1)) @ layer.weight.T).sum())
    with plait.Graph():
        alone = plait.grad(loss_of())
    with plait.Graph():
        losses = []
        for trains in order:
            for module in table, layer:
                module.unfreeze() if trains else module.freeze()
            losses.append(loss_of())
        mixed = plait.grad(plait.add_n(losses))
    for parameter in table.weight, layer.weight, layer.bias:
        np.testing.assert_allclose(mixed[parameter], sum(order) * alone[parameter], rtol=1e-5)


@pytest.mark.parametrize(
    ("asked", "strict", "frozen"),
    [
        (["model", "optimizer"], True, ["embed.weight"]),
        (["model", "optimizer"], False, ["head.bias"]),
        (["model"], True, ["head.bias"]),
    ],
)
def test_a_resumed_run_trains_what_it_trained_before(asked, strict, frozen, tmp_path):
    first, second = (
        {"model": m, "optimizer": optim.Adam(m.parameters())} for m in (Model(), Model())
    )
    first["model"].embed.freeze()
    second["model"].head.bias.requires_grad = False
    plait.save(first, tmp_path / "file")
    plait.load({key: second[key] for key in asked}, tmp_path / "file", strict=strict)
    assert frozen_names(second["model"]) == frozen
