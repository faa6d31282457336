"""A seeded sequence of calls over builders, trainers and files, which runs on either module.

It keeps clear of the wrong results of DyNet's that the manual lists. So it reads decayed weights
only through expressions, and sets or loads weights only in a collection that has not decayed.
"""

import os
import random
import tempfile

import numpy as np

BUILDERS = ["VanillaLSTM", "CompactVanillaLSTM", "CoupledLSTM", "FastLSTM", "GRU", "SimpleRNN"]
TRAINERS = ["SimpleSGD", "MomentumSGD", "Adadelta", "Adagrad", "RMSProp", "Adam", "Amsgrad"]
WORDS, WIDTH = 5, 3


def random_calls(dy, seed):
    """Each call's name, with all that it showed."""
    with tempfile.TemporaryDirectory() as folder:
        session = Session(dy, seed, os.path.join(folder, "model"))
        calls = [session.run] * 4 + [session.learn] * 4 + [session.renew] * 2
        calls += [session.assign, session.reload, session.tune, session.recalculate]
        return [(call.__name__, call()) for call in session.draw.choices(calls, k=30)]


class Session:
    def __init__(self, dy, seed, path):
        self.dy, self.path = dy, path
        self.draw, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.kind, self.layers = self.draw.choice(BUILDERS), self.draw.randint(1, 2)
        self.build(dy.ParameterCollection())
        for p in self.pc.parameters_list():
            p.set_value(self.values(p.shape()))
        self.table.init_from_array(self.values(self.table.shape()))
        self.begin()

    def values(self, shape):
        return self.numbers.uniform(-1, 1, shape)

    def build(self, pc):
        self.pc, self.table = pc, pc.add_lookup_parameters((WORDS, WIDTH))
        self.head = pc.add_parameters((WORDS, WIDTH))
        self.rnn = getattr(self.dy, f"{self.kind}Builder")(self.layers, WIDTH, WIDTH, pc)

    def begin(self):
        self.pc.set_weight_decay(self.draw.choice([0, 0.02]))
        kind = self.draw.choice(TRAINERS)
        # A small `eps` would turn the rounding of a gradient of zero into a whole step.
        options = {} if "SGD" in kind else {"eps": 1e-3}
        self.trainer = getattr(self.dy, f"{kind}Trainer")(self.pc, **options)
        self.has_decayed = False
        self.renew()

    def renew(self):
        self.dy.renew_cg()
        self.states, self.losses = [], []

    def shown(self, x):
        return x.dim(), x.npvalue(), x.value()

    def run(self):
        """A few steps, from a new state or from an earlier one."""
        dy, draw = self.dy, self.draw
        if self.states and draw.random() < 0.5:
            state = draw.choice(self.states)
        else:
            count = self.layers * (2 if "LSTM" in self.kind else 1)
            shape = (WIDTH,) if "Compact" in self.kind else draw.choice([(WIDTH,), (WIDTH, 1)])
            start = [dy.inputTensor(self.values(shape)) for _ in range(count)]
            state = self.rnn.initial_state(draw.choice([None, start]))
        words = draw.choices(range(WORDS), k=draw.randint(2, 3))
        inputs = [self.table[word] for word in words]
        if draw.random() < 0.3:
            output = state.transduce(inputs)[-1]
        else:
            self.states.append(state := state.add_inputs(inputs)[-1])
            output = state.output()
        scores = dy.reshape(self.head * output, (WORDS,))
        self.losses.append(dy.pickneglogsoftmax(scores, words[0]))
        return [self.shown(x) for x in (self.losses[-1], output, *state.s())]

    def learn(self):
        """Backward through any loss of this graph, however many updates have come since."""
        seen = [] if self.losses else self.run()
        self.draw.choice(self.losses).backward()
        seen += [self.head.grad_as_array(), self.table.grad_as_array()]
        if self.draw.random() < 0.8:
            self.trainer.update()
            self.has_decayed |= self.pc.get_weight_decay() > 0
        return seen

    def recalculate(self):
        return self.losses[-1].value(recalculate=True) if self.losses else None

    def assign(self):
        if not self.has_decayed:
            self.head.set_value(self.values(self.head.shape()))
            self.table.init_row(self.draw.randrange(WORDS), list(self.values(WIDTH)))
            return self.head.as_array(), self.table.as_array()

    def tune(self):
        self.trainer.set_clip_threshold(self.draw.choice([0, 0.3, 5]))
        self.trainer.learning_rate *= 0.5
        return self.trainer.learning_rate, self.trainer.get_clip_threshold()

    def reload(self):
        self.trainer.update()  # DyNet would not apply a table's saved gradient.
        fresh = self.dy.ParameterCollection()
        if self.draw.random() < 0.5 or self.kind == "FastLSTM":  # DyNet's has no `spec`.
            self.pc.save(self.path)
            self.build(fresh)
            fresh.populate(self.path)
        else:
            self.dy.save(self.path, [self.table, self.head, self.rnn])
            self.pc, (self.table, self.head, self.rnn) = fresh, self.dy.load(self.path, fresh)
        self.begin()
        members = fresh.parameters_list() + fresh.lookup_parameters_list()
        return [(p.name(), p.shape(), p.as_array()) for p in members]
