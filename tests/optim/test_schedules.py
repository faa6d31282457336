import math
from types import SimpleNamespace

import numpy as np
import pytest

import plait
from plait import nn, optim


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (optim.Schedule(2), [2, 2]),
        (optim.Schedule(2, warmup=4), [0.5, 1, 1.5, 2, 2, 2]),
        (optim.LinearDecay(4, 4), [4, 3, 2, 1, 0, 0]),
        (optim.LinearDecay(4, 5, final_lr=1, warmup=2), [2, 4, 4, 3, 2, 1, 1]),
        (optim.LinearDecay(0, 2), [0, 0, 0]),
        (optim.CosineDecay(4, 3), [4, 3, 1, 0, 0]),
        (optim.CosineDecay(5, 5, final_lr=1, warmup=2), [2.5, 5, 5, 4, 2, 1, 1]),
        (optim.StepDecay(8, 0.5, every=2), [8, 8, 4, 4, 2]),
        (optim.StepDecay(8, 0.5, warmup=2), [4, 8, 8, 4, 2]),
        (optim.ExponentialDecay(8, 0.25, every=2), [8, 4, 2, 1]),
        (optim.InverseSqrtDecay(1), [1, 2**-0.5, 3**-0.5, 0.5]),
        (optim.InverseSqrtDecay(2, warmup=2), [1, 2, (8 / 3) ** 0.5, 2**0.5]),
    ],
    ids=repr,
)
def test_rates(schedule, rates):
    assert [schedule(step) for step in range(len(rates))] == pytest.approx(rates)
    assert 0 <= schedule(10**15) <= rates[-1]


def test_a_subclass_gets_the_warm_up():
    class InverseTime(optim.Schedule):
        def decay(self, step):
            return 1 / (1 + step)

    assert list(map(InverseTime(6, warmup=2), range(5))) == [3, 6, 6, 3, 2]


def test_a_plateau_lowers_any_rate_once_patience_has_run_out():
    optimizer, rates = SimpleNamespace(lr=8), []
    plateau = optim.ReduceOnPlateau(optimizer, patience=1, min_lr=3)
    for loss in [5, 6, 4, 4, math.nan, 4, 4, 4, 4]:
        plateau.step(loss)
        rates.append(optimizer.lr)
    assert rates == [8, 8, 8, 8, 4, 4, 3, 3, 3]
    optimizer.lr = 1
    plateau.step(9), plateau.step(9)
    assert optimizer.lr == 1


@pytest.mark.parametrize("on_plateau", [False, True])
def test_training_resumes_exactly(on_plateau, tmp_path):
    def start():
        plait.seed(0)
        model = nn.Linear(2, 1)
        optimizer = optim.Adam(model.parameters(), lr=0.1)
        return {"model": model, "adam": optimizer, "plateau": optim.ReduceOnPlateau(optimizer)}

    def train(parts, until):
        model, optimizer, plateau = parts.values()
        while optimizer.steps < until:
            if on_plateau:
                plateau.step(optimizer.steps)
            else:
                optimizer.lr = optim.CosineDecay(0.1, 10, warmup=2)(optimizer.steps)
            with plait.Graph():
                optimizer.step(plait.grad(plait.square(model([1.0, 2.0])).sum()))

    whole, stopped, resumed = start(), start(), start()
    train(whole, 9)
    train(stopped, 5)
    plait.save(stopped, tmp_path / "checkpoint")
    plait.load(resumed, tmp_path / "checkpoint")
    train(resumed, 9)
    assert resumed["adam"].lr == whole["adam"].lr < 0.1
    assert np.array_equal(resumed["model"].weight, whole["model"].weight)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: optim.Schedule(-1), "lr of at least 0"),
        (lambda: optim.Schedule(1, warmup=0.1), "a warm-up that is an integer"),
        (lambda: optim.Schedule(1)(-1), "a step of at least 0"),
        (lambda: optim.CosineDecay(1, 5, warmup=5), "more steps than the warm-up's 5"),
        (lambda: optim.LinearDecay(1, 5, final_lr=2), "final_lr from 0 to 1"),
        (lambda: optim.StepDecay(1, 30), "a factor from 0 to 1"),
        (lambda: optim.ExponentialDecay(1, 0.5, 0), "a period of at least 1"),
        (lambda: optim.ReduceOnPlateau(0.1), "an optimizer"),
        (lambda: optim.ReduceOnPlateau(SimpleNamespace(lr=1)).step(None), "a number"),
    ],
)
def test_bad_settings(call, complaint):
    with pytest.raises((TypeError, ValueError), match=f"expected {complaint}"):
        call()
