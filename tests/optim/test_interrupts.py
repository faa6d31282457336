"""A signal is safe at any instant."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

import plait
import plait.dynet as dy


def test_interrupts_at_random_instants_leave_no_lock_and_no_miscount():
    command = [sys.executable, Path(__file__).with_name("interrupts.py"), "600"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.startswith("600 interrupts"), done.stderr


def test_an_interrupted_update_keeps_its_gradients_for_the_next(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    collection = dy.ParameterCollection()
    weight, trainer = collection.add_parameters(1, init=0.0), dy.SimpleSGDTrainer(collection, 1)
    dy.renew_cg()
    dy.sum_elems(weight).backward()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "_rate", interrupt)
        trainer.update()
    trainer.update()
    assert weight.as_array().tolist() == [-1]


def test_a_handler_can_save_while_a_function_is_being_traced(tmp_path):
    layer = plait.nn.Linear(2, 2)
    checkpoint = {"layer": layer, "optimizer": plait.optim.Adam(layer.parameters())}

    @plait.compile
    def interrupted(x):
        signal.raise_signal(signal.SIGUSR1)
        return layer(x)

    before = signal.signal(signal.SIGUSR1, lambda *_: plait.save(checkpoint, tmp_path / "file"))
    try:
        with plait.Graph():
            interrupted(plait.ones(2))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert plait.load(checkpoint, tmp_path / "file").missing == []
