import threading

import dynet_programs as programs
import numpy as np
import pytest

import plait.dynet as dy

SETTINGS = {
    "SimpleSGDTrainer": {"learning_rate": 0.05},
    "CyclicalSGDTrainer": {"learning_rate_min": 0.02, "step_size": 2, "gamma": 0.9},
    "MomentumSGDTrainer": {"learning_rate": 0.05, "mom": 0.5},
    "AdagradTrainer": {"learning_rate": 0.2, "eps": 0.1},
    "AdadeltaTrainer": {"eps": 0.01, "rho": 0.5},
    "RMSPropTrainer": {"learning_rate": 0.05, "eps": 0.1, "rho": 0.5},
    "AdamTrainer": {"alpha": 0.1, "beta_1": 0.5, "beta_2": 0.7, "eps": 0.1},
    "AmsgradTrainer": {"alpha": 0.1, "beta_1": 0.5, "beta_2": 0.7, "eps": 0.1},
}
OPTIONS = ["unclipped", "dense", "decay", "accumulate", "restart", "subcollection", "whole table"]


@pytest.mark.parametrize("kind", SETTINGS)
def test_defaults(oracle, kind):
    oracle.compare(programs.training, kind, {}, "", tolerance=2e-5)


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("kind", SETTINGS)
def test_trainer(oracle, kind, option):
    oracle.compare(programs.training, kind, SETTINGS[kind], option)


@pytest.mark.parametrize("kind", ["SimpleSGDTrainer", "MomentumSGDTrainer"])
def test_frozen_gradient_is_cleared_and_not_counted(pc, kind):
    frozen, free = pc.add_parameters(1, 1), pc.add_parameters(1, 1)
    frozen.set_updated(False)
    (frozen * 1000 + free).backward()
    getattr(dy, kind)(pc, 0.5).update()
    assert (frozen.value(), free.value(), frozen.grad_as_array()[0]) == (1, 0.5, 0)


@pytest.mark.parametrize("threshold", [5, 0])
def test_nan_gradient_changes_nothing(pc, threshold):
    p, trainer = pc.add_parameters(1, -1), dy.SimpleSGDTrainer(pc, 1)
    trainer.set_clip_threshold(threshold)
    dy.sqrt(p).backward()
    with pytest.raises(RuntimeError, match="finite"):
        trainer.update()
    p.backward()
    trainer.update()
    assert p.value() == -2


def test_update_keeps_old_values_and_shows_new_weights(pc):
    p = pc.add_parameters(1, 1)
    before = p * 2
    before.backward()
    dy.SimpleSGDTrainer(pc, 1).update()
    assert (before.value(), (p * 2).value()) == (2, -2)
    assert before.value(recalculate=True) == -2


def test_status_counts_since_it_was_last_shown(pc, capsys):
    trainer = dy.SimpleSGDTrainer(pc)
    (pc.add_parameters(1) * 100).backward()
    trainer.update()
    trainer.status()
    trainer.status()
    assert capsys.readouterr().err == "[lr=0.1 clips=1 updates=1] [lr=0.1 clips=0 updates=0] "


def test_threads_lose_no_gradient(pc):
    p, table = pc.add_parameters(1, 0), pc.add_lookup_parameters((4, 1), 0)
    trainer = dy.SimpleSGDTrainer(pc, 1)
    trainer.set_clip_threshold(0)

    def work(row):
        for _ in range(100):
            dy.renew_cg()
            (p + table[row]).backward()
            trainer.update()

    threads = [threading.Thread(target=work, args=[row]) for row in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert p.value() == -400
    np.testing.assert_array_equal(table.as_array(), -100)
