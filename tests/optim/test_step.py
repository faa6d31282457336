"""What all optimizers do alike."""

import pickle

import numpy as np
import pytest

import plait
from plait import nn, optim

KINDS = [
    optim.SGD,
    lambda parameters: optim.SGD(parameters, momentum=0.9),
    optim.Adagrad,
    optim.RMSProp,
    optim.Adam,
    optim.AdamW,
]


class Model(nn.Module):
    def __init__(self):
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)

    def loss(self, word):
        return plait.cross_entropy(self.head(self.embed(word)), (word + 1) % 5)


def train(model, optimizer, words):
    for word in words:
        with plait.Graph():
            optimizer.step(plait.grad(model.loss(word)))


def contents(*things):
    return [{name: a.tolist() for name, a in thing.state_dict().items()} for thing in things]


@pytest.mark.parametrize("kind", KINDS)
def test_it_learns(kind):
    plait.seed(0)
    model = Model()
    optimizer = kind(model.parameters())
    optimizer.lr = 0.1
    train(model, optimizer, [0, 1, 2, 3, 4] * 60)
    assert model.head(model.embed(range(5))).argmax(1).tolist() == [1, 2, 3, 4, 0]


@pytest.mark.parametrize("kind", KINDS)
def test_training_resumes_exactly_from_a_file_or_a_pickle(kind, tmp_path):
    model, fresh = Model(), Model()
    optimizer, resumed = kind(model.parameters()), kind(fresh.parameters())
    optimizer.lr = 0.123
    train(model, optimizer, [0, 1, 0])
    plait.save({"model": model, "optimizer": optimizer}, tmp_path / "checkpoint")
    plait.load({"model": fresh, "optimizer": resumed}, tmp_path / "checkpoint")
    runs = [(model, optimizer), (fresh, resumed), pickle.loads(pickle.dumps((model, optimizer)))]
    for run in runs:
        train(*run, [1, 2, 0])
    assert contents(*runs[0]) == contents(*runs[1]) == contents(*runs[2])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("options", [{}, {"clip": 1}, {"hogwild": True}])
def test_a_gradient_that_is_not_finite_raises_before_anything_changes(bad, options):
    model = Model()
    optimizer = optim.Adam(model.parameters(), **options)
    train(model, optimizer, [0])
    before = contents(model, optimizer)
    with plait.Graph():
        good = plait.grad(model.loss(1))
        for spoiled in [
            plait.grad(model.loss(1) + model.embed(2)[0] * bad),
            good + plait.Gradients({model.head.bias: [0, 0, 0, 0, bad]}),
            good * bad,
        ]:
            with pytest.raises(FloatingPointError, match=r"\[step\] expected finite gradients"):
                optimizer.step(spoiled)
        assert contents(model, optimizer) == before
        optimizer.step(plait.grad(model.loss(3)))


def test_clipping_tames_a_huge_gradient_and_counts_only_its_own_parameters():
    ours, other = plait.Parameter([0, 0]), plait.Parameter(0)
    gradients = plait.Gradients({ours: [3e30, 4e30], other: 1e35})
    optim.SGD([ours], lr=1, clip=5).step(gradients)
    assert (ours.tolist(), other.item()) == (pytest.approx([-3, -4]), 0)


def test_two_optimizers_can_step_with_the_same_gradients():
    a, b = plait.Parameter(1), plait.Parameter(1)
    with plait.Graph():
        gradients = plait.grad(a * b)
    optim.SGD([a, a], lr=1).step(gradients)
    optim.SGD([b], lr=2).step(gradients)
    assert (a.item(), b.item()) == (0, -1)


def test_a_parameter_without_a_gradient_is_left_alone():
    used, unused = plait.Parameter(1), plait.Parameter(1)
    optim.AdamW([used, unused]).step(plait.Gradients({used: 1}))
    assert used.item() < unused.item() == 1


def test_the_gradients_of_another_model_are_refused():
    with pytest.raises(ValueError, match="this optimizer's parameters"):
        train(Model(), optim.SGD(Model().parameters()), [0])


@pytest.mark.parametrize(
    ("change", "message"),
    [({"steps": -1}, "steps of at least 0"), ({"lr": np.nan}, "lr"), ({"0.mean": [1]}, "0.mean")],
)
def test_a_bad_state_changes_nothing(change, message):
    model = Model()
    optimizer = optim.Adam(model.parameters())
    state = optimizer.state_dict() | change
    train(model, optimizer, [0])
    before = contents(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state)
    assert contents(optimizer) == before
