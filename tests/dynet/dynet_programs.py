"""Programs that run on either module, given as `dy`, and return plain values to compare."""

import inspect
import math
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np


class Inputs:
    """Makes seeded expressions that have gradients, in any shape and batch size."""

    def __init__(self, dy, seed=0):
        dy.renew_cg()
        self.dy, self.rng, self.pc = dy, np.random.default_rng(seed), dy.ParameterCollection()

    def __call__(self, *dim, b=1, low=-1.0, high=1.0):
        flat = self.pc.parameters_from_numpy(self.rng.uniform(low, high, math.prod(dim) * b))
        return self.dy.reshape(flat, dim, batch_size=b)

    def positive(self, *dim, b=1):
        return self(*dim, b=b, low=0.2, high=0.9)

    def randomise(self):
        for parameter in self.pc.parameters_list():
            parameter.set_value(self.rng.uniform(-0.7, 0.7, parameter.shape()))
        for table in self.pc.lookup_parameters_list():
            table.init_from_array(self.rng.uniform(-0.7, 0.7, table.shape()))

    def weighted_sum(self, y):
        dy, (dim, batch) = self.dy, y.dim()
        weights = dy.inputVector(self.rng.uniform(-1, 1, math.prod(dim) * batch))
        return dy.dot_product(dy.reshape(y, (math.prod(dim) * batch,)), weights)

    def observe(self, *ys):
        seen = {"dim": [y.dim() for y in ys], "npvalue": [y.npvalue() for y in ys]}
        seen["value"] = [y.value() for y in ys]
        self.dy.esum([self.weighted_sum(y) for y in ys]).backward()
        return seen | {"gradients": {p.name(): p.grad_as_array() for p in members(self.pc)}}


def members(pc):
    return pc.parameters_list() + pc.lookup_parameters_list()


def weights(pc):
    return [(member.name(), member.as_array()) for member in members(pc)]


def evaluate(x, source):
    """`source` may have statements before its last expression, divided by semicolons."""
    names = {name: getattr(x.dy, name) for name in dir(x.dy)}
    names |= {"x": x, "positive": x.positive, "pc": x.pc, "np": np}
    statements, _, last = source.rpartition("; ")
    exec(statements, names)
    return eval(last, names)


def expression(dy, source):
    x = Inputs(dy)
    return x.observe(evaluate(x, source))


def result(dy, source):
    return evaluate(Inputs(dy), source)


def errors(dy, source):
    """The built-in classes of the error that `source` raises."""
    try:
        evaluate(Inputs(dy), source)
    except Exception as error:
        return [kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins"]
    return []


def signatures(dy, names):
    """Each name's arguments and defaults, where Python can tell them."""
    found = {}
    for name in names:
        thing = eval(f"dy.{name}")
        if callable(thing) and not isinstance(thing, type):
            arguments = inspect.signature(thing).parameters.values()
            found[name] = [(each.name, each.default) for each in arguments]
    return found


def composition(dy, seed):
    """Thirty random steps over matrices of one shape, with and without a batch."""
    x, chance = Inputs(dy, seed), random.Random(seed)
    rows, columns = chance.randint(2, 4), chance.randint(2, 4)
    pool = [x(rows, columns, b=chance.choice([1, 1, 3])) for _ in range(4)]
    square = x(rows, rows)

    def row():
        return chance.randrange(rows)

    def as_row(y):
        return dy.reshape(y, (1, columns))

    steps = [
        lambda a, b: a + b,
        lambda a, b: a - b * 0.5,
        lambda a, b: dy.cmult(a, dy.logistic(b)),
        lambda a, b: dy.cdiv(a + b, dy.square(b) + 1),
        lambda a, b: dy.tanh(square * a),
        lambda a, b: dy.affine_transform([b, square, dy.cos(a)]),
        lambda a, b: dy.esum([a, b, a]) / 3,
        lambda a, b: dy.softmax(a) + dy.log_softmax(b) * 0.1,
        lambda a, b: dy.reshape(dy.transpose(a), (rows, columns)),
        lambda a, b: dy.pick_range(dy.concatenate([a, b]), 1, rows + 1),
        lambda a, b: dy.select_cols(dy.concatenate_cols([a, b]), list(range(0, 2 * columns, 2))),
        lambda a, b: dy.select_rows(a, [row() for _ in range(rows)]),
        lambda a, b: a + dy.mean_dim(b, [1], False),
        lambda a, b: dy.cmult(a, as_row(dy.tanh(b[row()]))),
        lambda a, b: a - as_row(dy.logsumexp_dim(b)) * 0.2,
        lambda a, b: dy.tanh(a * dy.transpose(b)) * a,
        lambda a, b: dy.mean_batches(a) + dy.sin(b),
        lambda a, b: dy.cmult(a, dy.tanh(dy.dot_product(a, b))),
        lambda a, b: dy.nobackprop(a) + dy.flip_gradient(dy.tanh(b)),
    ]
    for _ in range(30):
        pool.append(chance.choice(steps)(chance.choice(pool), chance.choice(pool)))
        if chance.random() < 0.1:
            pool[-1].npvalue()
    return x.observe(*pool[-5:])


def recurrent(dy, making, scenario, batch):
    x = Inputs(dy)
    builder = evaluate(x, making)
    x.randomise()
    layout = [[p.name() for p in layer] for layer in builder.get_parameters()]
    inputs = [x(2, b=batch) for _ in range(4)]
    count = 4 if "LSTM" in making else 2
    start = builder.initial_state(update=scenario != "frozen")
    if scenario == "given":
        start = builder.initial_state([x(3, b=batch) for _ in range(count)])
    if scenario == "one state for the batch":
        start = builder.initial_state([x(3) for _ in range(count)])
    outputs = start.transduce(inputs)
    first = start.add_input(inputs[0])
    if scenario == "set_h":
        first = first.set_h([x(3, b=batch), x(3, b=batch)])
    if scenario == "set_s":
        first = first.set_s([x(3, b=batch) for _ in range(count)])
    last, branch = first.add_inputs(inputs[1:])[-1], first.add_input(inputs[3])
    seen = x.observe(*outputs, *last.s(), *last.h(), last.prev().output(), branch.output())
    return seen, layout, builder.whoami()


def bidirectional(dy, factory, layers):
    x = Inputs(dy)
    builder = dy.BiRNNBuilder(layers, 2, 6, x.pc, getattr(dy, factory))
    x.randomise()
    inputs = [x(2) for _ in range(3)]
    states = [state.output() for pair in builder.add_inputs(inputs) for state in pair]
    return x.observe(*builder.transduce(inputs), *states)


def output_layer(dy, making, calls):
    x = Inputs(dy)
    builder = evaluate(x, making)
    x.randomise()
    names = {"builder": builder, "x": x}
    return x.observe(*[eval(f"builder.{call}", names) for call in calls])


def training(dy, kind, settings, option):
    """Some parameters and rows are used only now and then, and some steps are clipped."""
    x = Inputs(dy)
    pc, part = x.pc, x.pc.add_subcollection("part")
    if option == "decay":
        pc.set_weight_decay(0.01)
    w, seldom = part.add_parameters((3, 2)), pc.add_parameters(3)
    table = pc.add_lookup_parameters((5, 2))
    x.randomise()
    trainer = getattr(dy, kind)(part if option == "subcollection" else pc, **settings)
    trainer.set_sparse_updates(option != "dense")
    trainer.set_clip_threshold(0 if option == "unclipped" else 2)
    losses = []
    for step in range(8):
        for repeat in range(2 if option == "accumulate" else 1):
            dy.renew_cg()
            y = w * (table[step % 3] + table[repeat])
            if option == "whole table" and step % 2:
                y = y + dy.sum_elems(table)
            loss = dy.squared_norm(y + seldom if step % 3 == 0 else y - 1)
            losses.append(loss.value())
            loss.backward()
        trainer.update()
        if option == "restart" and step == 3:
            trainer.restart(trainer.learning_rate / 2)
    dy.renew_cg()
    return losses, [member.npvalue() for member in members(pc)], trainer.learning_rate


def two_losses(dy, kind, change):
    """As in a GAN, the second loss goes backward through weights that have changed since."""
    pc, random = dy.ParameterCollection(), np.random.default_rng(0)
    w, v = (pc.parameters_from_numpy(random.normal(size=(3, 3))) for _ in range(2))
    trainer = getattr(dy, kind)(pc)
    for _ in range(3):
        dy.renew_cg()
        hidden = dy.tanh(v * dy.tanh(w * dy.inputVector([1, -2, 0.5])))
        dy.squared_norm(hidden).backward()
        exec(change)
        dy.sum_elems(hidden).backward()
        trainer.update()
    return weights(pc)


def subclassed_trainer(dy):
    class Counting(dy.AdamTrainer):
        def __init__(self, *arguments):
            self.calls = 0

    pc = dy.ParameterCollection()
    p, trainer = pc.add_parameters(2, 1), Counting(pc, 0.25)
    p[True].backward()
    trainer.update()
    return weights(pc), trainer.whoami()


def trainer_with_a_bare_init(dy):
    class Base(dy.SimpleSGDTrainer):
        def __init__(self, m, rate):
            self.set_clip_threshold(0.5)
            super().__init__()

    class Derived(Base):
        def __init__(self, m, rate):
            super().__init__(m, rate)

    pc = dy.ParameterCollection()
    p, trainer = pc.add_parameters(2, 1), Derived(pc, 0.25)
    p[0].backward()
    trainer.update()
    return weights(pc)


def subclassed_builder(dy, kind, *arguments):
    base = getattr(dy, kind)

    class Silent(base):
        def __init__(self, *arguments):
            self.own = arguments[-1].add_parameters(7)

    class Bare(base):
        def __init__(self, *arguments):
            super().__init__()
            self.own = arguments[-1].add_parameters(7)

    pc = dy.ParameterCollection()
    builders = [subclass(*arguments, pc) for subclass in (Silent, Bare)]
    names = [builder.whoami() for builder in builders if hasattr(base, "whoami")]
    return [p.shape() for p in pc.parameters_list()], names


def model(dy, seed):
    x = Inputs(dy, seed)
    part = x.pc.add_subcollection("part")
    objects = [
        x.pc.add_lookup_parameters((4, 2), name="words"),
        x.pc.add_parameters((2, 3, 2)),
        part.add_parameters(3),
        *(getattr(dy, f"{kind}Builder")(2, 2, 3, x.pc) for kind in SAVED_BUILDERS),
        dy.BiRNNBuilder(1, 2, 4, x.pc, dy.LSTMBuilder),
    ]
    x.randomise()
    return x.pc, part, objects


SAVED_BUILDERS = ["LSTM", "GRU", "SimpleRNN", "CoupledLSTM", "CompactVanillaLSTM"]


def write_files(dy, folder):
    pc, part, objects = model(dy, 1)
    dy.save(f"{folder}/objects", objects)
    part.save(f"{folder}/keyed", "/one")
    objects[1].save(f"{folder}/keyed", "/two", append=True)
    objects[0].save(f"{folder}/keyed", append=True)
    (dy.sum_elems(objects[0][1]) + dy.sum_elems(objects[2])).backward()
    pc.save(f"{folder}/whole")


def read_files(dy, folder):
    pc, part, objects = model(dy, 2)
    part.populate(f"{folder}/keyed", "/one")
    objects[1].populate(f"{folder}/keyed", "/two")
    pc.load_lookup_param(f"{folder}/keyed", "/words")
    whole, fresh = model(dy, 3)[0], dy.ParameterCollection()
    whole.populate(f"{folder}/whole")
    kinds = [type(thing).__name__ for thing in dy.load(f"{folder}/objects", fresh)]
    gradients = [member.grad_as_array() for member in members(whole)]
    return weights(pc), weights(whole), gradients, weights(fresh), kinds


def changes_within_a_graph(dy):
    pc = dy.ParameterCollection()
    read, unused, unread = (pc.add_parameters(1, 1) for _ in range(3))
    table = pc.add_lookup_parameters((2, 1), 1)
    before, row = read * 1 + table[0], table[0]
    seen, late = [row.value(), before.value()], unread * 1
    for p in read, unused, unread:
        p.set_value([2])
    table.init_row(0, [2])
    seen += [x.value() for x in (before, row, late, read * 1, unused * 1, table[0])]
    return [*seen, before.value(recalculate=True)]


def subclasses_with_private_names(dy):
    class Model(dy.ParameterCollection):
        _name = "mine"

        def __init__(self):
            self.had = hasattr(self, "_parameters")
            self._parameters = self._add(1)
            self.b = self._add(2)

        def _add(self, value):
            return self.add_parameters(1, value)

    class Counting(dy.SimpleSGDTrainer):
        def _step(self):
            self._learning_rate, self._updates = 0.5, "one"
            self.update()

        @property
        def _rate(self):
            return self._learning_rate

    class Deeper(Counting):
        def _step(self):
            super()._step()

    class Recurrent(dy.GRUBuilder):
        def __init__(self, *arguments):
            self._layers, self._hidden = 7, 8

    pc = Model()
    pc._tables = "set from outside"
    trainer, rnn = Deeper(pc), Recurrent(1, 1, 2, pc)
    output = rnn.initial_state().add_input(dy.zeros(1)).output()
    (pc.b + pc._parameters).backward()
    trainer._step()
    own = pc.had, pc._name, pc._tables, trainer._rate, trainer._updates, rnn._layers
    return own, pc.name(), pc.b.as_array(), pc._parameters.as_array(), output.dim()


def arrays_and_slices(dy):
    pc, masked = dy.ParameterCollection(), np.ma.array([1.0, 2, 3], mask=[0, 1, 0])
    inputs = dy.inputVector(masked), dy.inputTensor(masked), pc.parameters_from_numpy(masked)
    resized = dy.ones(4).npvalue()
    resized.resize((2, 2))
    x = pc.add_parameters(4, 1) * 2
    parts = [x[1], x[1], x[0:2], dy.pick_range(x, 1, 3), dy.pick(x, 2), x]
    dy.esum([dy.sum_elems(part) * 3**at for at, part in enumerate(parts)]).backward()
    return [each.npvalue() for each in inputs], resized, [part.gradient() for part in parts]


def continued_in_workers(dy):
    pc = dy.ParameterCollection()
    table, lstm = pc.add_lookup_parameters((2, 2), 1), dy.LSTMBuilder(1, 2, 2, pc)
    for p in pc.parameters_list():
        p.set_value(np.full(p.shape(), 0.5))
    trainer, seen = dy.SimpleSGDTrainer(pc), []

    def go_on(state, version):
        state = state.add_input(table[1] + dy.inputVector([1, -2]))
        dy.sum_elems(state.output()).backward()
        trainer.update()
        seen.extend([dy.cg_version() - version, table[1].value()])
        return state

    with ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            dy.renew_cg()
            state = pool.submit(go_on, lstm.initial_state().add_input(table[0]), dy.cg_version())
            seen.append(state.result(60).add_input(dy.ones(2)).output().value())
    return seen


def rows_that_the_loss_does_not_use(dy):
    pc = dy.ParameterCollection()
    table, other = (pc.add_lookup_parameters((5, 2), 0) for _ in range(2))
    trainer = dy.MomentumSGDTrainer(pc)
    dy.sum_batches(dy.sum_elems(table.batch([0, 1, 2, 3, 4]) + other[0])).backward()
    trainer.update()
    dy.renew_cg()
    table[0], table.batch([4, 0]), other[0]
    loss = dy.sum_elems(table[1])
    table[2]
    loss.backward()
    trainer.update()
    return weights(pc)
