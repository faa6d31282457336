"""Expressions of parameters that are computed outside any graph."""

import copy
import pickle

import numpy as np
import pytest
from closeness import assert_close

import plait
from plait import nn

X = np.linspace(-1, 1, 3, dtype=np.float32)


def gradients(loss, parameters):
    found = plait.grad(loss)
    return [found[each].numpy() if each in found else None for each in parameters]


def step(parameters):
    plait.optim.SGD(parameters, lr=1).step(
        plait.Gradients({p: np.ones(p.shape) for p in parameters})
    )


@pytest.mark.parametrize(
    "make",
    [lambda: nn.Linear(3, 3), lambda: nn.LayerNorm(3), lambda: nn.GRU(3, 3), lambda: nn.LSTM(3, 3)],
)
def test_a_layer_that_runs_before_the_graph_gets_its_gradient(make):
    layer = make()

    def encode():
        output = layer([X, -X])[0][-1] if isinstance(layer, nn.LSTM | nn.GRU) else layer(X)
        return output * output[::-1]

    hidden = encode()
    with plait.Graph():
        wanted = gradients(plait.tanh(encode()).sum() * 2, layer.parameters())
    for _ in range(2):
        with plait.Graph():
            loss = plait.tanh(hidden).sum() + plait.tanh(hidden).sum()
            for got, expected in zip(gradients(loss, layer.parameters()), wanted, strict=True):
                assert_close(got, expected)


def test_a_loss_from_map_takes_terms_from_outside():
    w, table = plait.Parameter([1.0, 2.0]), nn.Embedding.from_vectors([[3.0], [4.0]])
    losses = plait.map(lambda x: (w * x).sum(), [1.0, 2.0], grad=True)
    found = plait.grad(plait.add_n(losses) + plait.square(w).sum() + table(1).sum())
    assert found[w].tolist() == [5, 7] and found.rows(table.weight)[0].tolist() == [1]


def test_each_use_keeps_the_flag_that_it_had():
    frozen, trained = plait.Parameter(2.0), plait.Parameter(3.0)
    frozen.requires_grad = False
    product = frozen * trained
    frozen.requires_grad = True
    with plait.Graph():
        assert gradients(product * 1, [frozen, trained]) == [None, 2]


def test_wrt_takes_such_a_tensor():
    w = plait.Parameter([2.0])
    hidden = w * 3
    with plait.Graph():
        found = plait.grad((hidden * hidden).sum(), wrt=[hidden])
    assert found[hidden].tolist() == [12] and found[w].tolist() == [36]


def old_value():
    w = plait.Parameter([2.0])
    value = w * 3
    step([w])
    return value + 0


def long_computation():
    value = plait.Parameter([6.0]) * 1
    for _ in range(3000):
        value = value * 1
    return value


@pytest.mark.parametrize("make", [old_value, long_computation])
def test_a_gradient_that_cannot_be_had_raises_and_names_the_line(make):
    value, w = make(), plait.Parameter([1.0])
    with plait.Graph():
        loss = (value * w).sum()
        assert loss.item() == 6
        with pytest.raises(RuntimeError, match=r"outside any graph.*value \* w.*stop_gradient"):
            plait.grad(loss)
        for constant in plait.stop_gradient(value), plait.tensor(value), (value > 0) * 6.0:
            assert plait.grad((constant * w).sum())[w].tolist() == [6]


def test_histories_do_not_fill_the_memory():
    w, pool = plait.Parameter(1.0), plait.memory.default_pool()
    before = pool.stats().used
    sums = [(w * np.ones(1 << 18, np.float32)).sum() for _ in range(100)]
    assert pool.stats().used - before < 34 << 20 and sums[-1].item() == 1 << 18


class Tied(nn.Module):
    def __init__(self):
        self.embed = nn.Embedding(4, 3)
        self.out = self.embed.weight.T[:, 1:]

    def __call__(self, word):
        return self.embed(word) @ self.out

    def untied(self, word):
        return self.embed(word) @ self.embed.weight.T[:, 1:]


@pytest.mark.parametrize(
    "duplicate", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_view_in_an_attribute_follows_its_parameter(duplicate):
    model = Tied()
    with plait.Graph():
        model = duplicate(model)
    compiled = plait.compile(model)
    for change in [step, lambda _: model.load_state_dict(Tied().state_dict())] * 2:
        assert_close(model.out, model.embed.weight.numpy().T[:, 1:])
        assert_close(model(2), model.untied(2).numpy())
        with plait.Graph():
            (wanted,) = gradients(model.untied(0).sum(), model.parameters())
            for call in model, compiled, compiled:
                assert_close(gradients(call(0).sum(), model.parameters())[0], wanted)
        change(model.parameters())


def test_any_other_expression_in_an_attribute_is_refused_once_it_is_stale():
    model = nn.Module()
    model.log_scale = plait.Parameter(0.0)
    model.scale, model.first = plait.exp(model.log_scale), plait.tensor(model.log_scale + 1)
    assert (model.scale * 2).item() == 2
    step(model.parameters())
    with pytest.raises(RuntimeError, match="compute it in __call__"):
        model.scale * 2
    assert (model.first * 2).item() == 2


@pytest.mark.parametrize("scale", [0.1, np.full(2, 0.1)])
def test_a_parameter_that_is_hidden_behind_an_expression_is_refused(scale):
    model = nn.Module()
    model.weights = [plait.Parameter([1.0, 2.0]) * scale]
    with pytest.raises(ValueError, match=r"weights\.0.*wrap it in plait\.Parameter"):
        model.parameters()


def test_a_layer_may_view_a_parameter_of_another():
    embed, head = nn.Embedding(4, 3), nn.Linear(3, 4)
    head.weight = embed.weight.T
    assert [name for name, _ in head.named_parameters()] == ["bias"]


def test_a_penalty_may_add_up_many_parameters():
    weights = [plait.Parameter([1.0]) for _ in range(1000)]
    penalty = sum(plait.square(w).sum() for w in weights)
    with plait.Graph():
        assert plait.grad(penalty * 1)[weights[5]].item() == 2


def test_its_value_is_the_same_in_a_graph():
    draws = iter(range(100))
    noisy = plait.custom_op(lambda x: x + next(draws), lambda g, y, x: g, shape=lambda s: s)
    value = noisy(w := plait.Parameter([1.0]))
    with plait.Graph():
        assert (value * 1).item() == value.item() and plait.grad(value.sum())[w].item() == 1


def test_an_expression_of_frozen_weights_is_not_left_behind_by_a_load():
    model = nn.Linear(2, 2).freeze()
    model.doubled = [model.weight * 2]
    model.load_state_dict(nn.Linear(2, 2).state_dict())
    with pytest.raises(RuntimeError, match="compute it in __call__"):
        model.doubled[0].sum()


def test_features_from_a_model_that_has_gone_are_just_values():
    model = nn.Linear(2, 2)
    model.prototype = nn.Linear(2, 2)(X[:2])
    assert list(model.state_dict()) == ["weight", "bias"]
