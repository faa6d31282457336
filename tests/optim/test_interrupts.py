"""A signal is safe at any instant."""

import subprocess
import sys
from pathlib import Path

import pytest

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
        patch.setattr(trainer, "_set_rate", interrupt)
        trainer.update()
    trainer.update()
    assert weight.as_array().tolist() == [-1]
