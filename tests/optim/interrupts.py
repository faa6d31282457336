"""Interrupts training loops at random instants, and checks what each interrupt leaves behind.

Usage: python interrupts.py COUNT. It is a process of its own, since it takes over the alarm signal.
"""

import faulthandler
import pickle
import random
import signal
import sys
import tempfile
import threading
from pathlib import Path

import plait
import plait.dynet as dy
from plait import optim

RATE = 2.0**-10  # Every weight is then an exact multiple of it.


class Native:
    def __init__(self, **options):
        self.model = plait.nn.Module()
        self.model.dense, self.model.table = plait.Parameter([0, 0]), plait.Parameter([[0], [0]])
        self.optimizer = optim.Adam(self.model.parameters(), RATE, (0, 0), 1e-30, **options)
        self.plateau = optim.ReduceOnPlateau(optim.SGD([self.model.dense], 1), 0.999, patience=0)

    def step(self):
        with plait.Graph():
            self.optimizer.step(plait.grad(self.model.dense.sum() + self.model.table[1].sum()))
        self.plateau.step(1.0)

    def check(self):
        assert (self.model.dense * 1).graph is None, "a graph is still current"
        check_counts(self.model.state_dict(), self.optimizer.state_dict())
        assert self.plateau.state_dict()["failures"] == 0

    def save(self, path):
        plait.save({"model": self.model, "optimizer": self.optimizer}, path)
        arrays = plait.io.read_arrays(path)[0]
        flat = {name.partition(".")[2]: array for name, array in arrays.items()}
        check_counts(flat, flat)


def check_counts(weights, state):
    moved = [round(-float(weights[name].flat[-1]) / RATE) for name in ("dense", "table")]
    assert moved == state["plait.counts"].tolist() == [state["steps"]] * 2, (moved, state)


class Dynet:
    def __init__(self):
        collection = self.collection = dy.ParameterCollection()
        self.weight = collection.add_parameters(1, init=0.0)
        self.trainer = dy.MomentumSGDTrainer(collection, RATE, mom=0)
        self.trainer.set_clip_threshold(0.5)  # Gradients that an interrupt left over add nothing.

    def step(self):
        dy.renew_cg()
        dy.sum_elems(self.weight).backward()
        self.trainer.update()

    def check(self):
        moved = round(-float(self.weight.as_array()[0]) / (RATE / 2))
        trainer = self.trainer
        assert moved == trainer._stepper.steps == trainer._updates == trainer._clips

    def save(self, path):
        self.collection.save(path)
        pickle.loads(pickle.dumps(self)).check()


def interrupt(run, delay, path):
    def handler(*_):
        if path is not None:
            run.save(path)
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        while True:
            run.step()
    except KeyboardInterrupt:
        run.check()
    # A lock that was left held would still let this thread in, but no other.
    other = threading.Thread(target=run.step)
    other.start()
    other.join()
    run.check()


def exit_if_still_here_after(seconds):
    # The watchdog is a new thread. CPython 3.11 may overlook an alarm that such a thread receives.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    faulthandler.dump_traceback_later(seconds, exit=True)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])


def main(count):
    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            exit_if_still_here_after(60)
            if number % 300 == 0:  # Before rounding errors add up.
                runs = [Native(), Native(hogwild=True), Dynet()]
            run = runs[number % 3]
            saves = chance.random() < 0.2
            interrupt(run, chance.uniform(1e-5, 5e-4), Path(folder, "file") if saves else None)
    print(f"{count} interrupts, with no hang and no miscount")


if __name__ == "__main__":
    main(int(sys.argv[1]))
