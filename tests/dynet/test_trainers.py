import copy
import pickle
import threading

import dynet_programs as programs
import numpy as np
import pytest
from dynet_sequences import random_calls

import plait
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


def test_inside_a_plait_graph_new_expressions_see_the_new_weights(pc):
    p = pc.add_parameters(1, 1)
    with plait.Graph():
        before = p * 2
        before.backward()
        dy.SimpleSGDTrainer(pc, 1).update()
        assert (before.value(), (p * 2).value()) == (2, -2)
        assert before.value(recalculate=True) == -2


@pytest.mark.parametrize("kind", ["SimpleSGDTrainer", "AdamTrainer"])
@pytest.mark.parametrize("change", ["trainer.update()", "v.set_value(np.eye(3))", "v.scale(2)"])
def test_backward_after_a_change_uses_the_weights_of_the_forward_pass(oracle, kind, change):
    oracle.compare(programs.two_losses, kind, change)


def test_one_loss_in_a_plait_graph_may_use_two_versions_of_a_parameter(pc):
    p = pc.add_parameters(1, 2)
    with plait.Graph():
        old = dy.square(p)
        p.set_value([5])
        (old + dy.square(p)).backward()
        assert p.grad_as_array() == p.gradient() == 2 * 2 + 2 * 5
        (loss := old + dy.square(p)).forward(recalculate=True)
        loss.backward()
        assert p.gradient() == 2 * 5 + 2 * 5


def test_a_graph_that_is_never_renewed_keeps_one_old_version(pc):
    w, trainer = pc.add_parameters((512, 512), 0), dy.SimpleSGDTrainer(pc)
    before = plait.memory.default_pool().stats().used
    losses = []
    for _ in range(32):
        losses.append((w * dy.ones(512))[0])
        losses[-1].backward()
        trainer.update()
    losses[-2].backward()
    assert plait.memory.default_pool().stats().used - before < 5 << 20
    assert w.as_array()[0, 0] == pytest.approx(-32 * 0.1 * 5 / 512**0.5, rel=1e-4)


def test_a_plait_graph_keeps_only_so_many_old_weights(pc):
    w, trainer, losses = pc.add_parameters((2048, 2048), 0), dy.SimpleSGDTrainer(pc), []
    with plait.Graph():
        for _ in range(20):
            losses.append((w * dy.ones(2048))[0])
            losses[-1].backward()
            trainer.update()
        losses[2].backward()
        with pytest.raises(RuntimeError, match="changed so often"):
            losses[-2].backward()


def test_a_gradient_that_was_read_survives_the_update(pc):
    p = pc.add_parameters(2, 1)
    dy.squared_norm(p).backward()
    seen = p._pending_entry().values
    dy.SimpleSGDTrainer(pc, 1).update()
    assert seen.tolist() == [[2, 2]] and p.value() == [-1, -1]


@pytest.mark.parametrize(
    "program", [programs.subclassed_trainer, programs.trainer_with_a_bare_init]
)
def test_a_subclass_need_not_pass_its_arguments_on(oracle, program):
    oracle.compare(program)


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


@pytest.mark.parametrize("decay", [0.01, 0.6])
@pytest.mark.parametrize("trainer", [dy.SimpleSGDTrainer, dy.AdamTrainer])
def test_every_reader_of_a_table_sees_its_weight_decay(trainer, decay):
    """A table that is only looked up decays lazily. One that is used whole does not."""

    def train(whole):
        pc = dy.ParameterCollection()
        pc.set_weight_decay(decay)
        table = pc.lookup_parameters_from_numpy(np.arange(12.0).reshape(4, 3))
        stepper, seen = trainer(pc), []
        if whole:
            dy.sum_elems(table).value()
        for step in range(12):
            dy.renew_cg()
            dy.squared_norm(table[step % 2]).backward()
            stepper.update()
            if step == 4:
                table.init_row(2, [1, 2, 3])
            seen += [table[2].npvalue(), table.row_as_array(3), table.as_array()[0]]
        return [
            *seen,
            *dy.transpose(table).npvalue(),
            *pickle.loads(pickle.dumps(table)).as_array(),
        ]

    np.testing.assert_allclose(train(whole=False), train(whole=True), rtol=1e-4, atol=1e-6)


def test_gradients_that_pile_up_are_all_added(pc):
    table, rng = pc.add_lookup_parameters((300, 50), 0.0), np.random.default_rng(0)
    rows = rng.integers(300, size=(400, 3))
    for some in rows:
        dy.renew_cg()
        dy.sum_batches(dy.sum_elems(table.batch(some))).backward()
    counts = np.bincount(rows.ravel(), minlength=300)
    np.testing.assert_array_equal(table.rows_grad_as_array(range(300))[:, 0], counts)
    dy.sum_elems(table).backward()
    np.testing.assert_array_equal(copy.deepcopy(table).grad_as_array()[:, 7], counts + 1)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_sequence_of_calls_gives_what_dynet_gives(oracle, seed):
    oracle.compare(random_calls, seed, tolerance=1e-3)


def test_momentum_moves_each_row_that_was_looked_up_before_the_loss(oracle):
    oracle.compare(programs.rows_that_the_loss_does_not_use)
