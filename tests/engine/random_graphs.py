"""Random graphs. A seed gives the same operations whatever kind of graph records them."""

import math
import random

import numpy as np

import plait
from plait.engine._native import operation

affine, column_affine = operation("affine"), operation("column_affine")
lstm_cell, layer_norm = operation("lstm_cell"), operation("layer_norm")

# On both sides of each vector width.
LENGTHS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33]


class RandomGraph:
    """Makes moves, each a few times over so that there is something to batch.

    Args:
        reads: The chance of a read after each operation. It does not change what is recorded.
        wrap: Applied to each move, as `plait.recompute` is to a block.
    """

    def __init__(self, seed, reads=0.0, moves=10, wrap=lambda move: move, **options):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.lengths = self.random.sample(LENGTHS, 2)
        self.parameters, self.results = [], []
        self._pool = {}  # By shape: tensors, with how many operations they lie from a bounded one.
        self._sources, self._depth = self._pool, 0
        reader = random.Random(seed)
        with plait.Graph(seed=seed, **options) as self.graph:
            for _ in range(moves):
                move = self.random.choice(MOVES)(self)
                # A move's repeats either may use each other's results, or make one batch.
                self._sources = self._pool
                if self.random.random() < 0.7:
                    self._sources = {shape: list(known) for shape, known in self._pool.items()}
                for _ in range(self.random.choice([1, 2, 3, 7, 13])):
                    self._depth = 0
                    self._keep(wrap(move)())
                    if reader.random() < reads:
                        reader.choice(self.results).numpy()
            # Some results are left out, so that batches mix nodes with and without a gradient.
            counted = self.random.sample(self.results, 1 + len(self.results) * 2 // 3)
            self.loss = plait.add_n([(x * self.noise(x.shape)).sum() for x in counted])
        del self._pool, self._sources  # Under grad=False, this lets buffers be reused.

    def _keep(self, made):
        for x in made if isinstance(made, tuple | list) else [made]:
            depth = self._depth + 1
            if depth > 2:
                x, depth = plait.tanh(x * 0.25), 0
            self._pool.setdefault(x.shape, []).append((x, depth))
            if not self.results or self.random.random() < 0.7:
                self.results.append(x)

    def noise(self, shape):
        return plait.tensor(self.numbers.uniform(-1, 1, shape))

    def shape(self, least=0, most=2):
        return tuple(self.random.choices(self.lengths, k=self.random.randint(least, most)))

    def parameter(self, shape):
        known = [p for p in self.parameters if p.shape == shape]
        if len(known) < 2 and (not known or self.random.random() < 0.3):
            self.parameters.append(plait.Parameter(self.noise(shape)))
            return self.parameters[-1]
        return self.random.choice(known)

    def pick(self, shape):
        """Any tensor of this shape: a node, a part of one, a parameter, a row or a constant."""
        luck, size = self.random.random(), math.prod(shape)
        larger = [known for known in self._sources if math.prod(known) >= size]
        if luck < 0.55 and shape in self._sources:
            return self._pooled(shape)
        if luck < 0.7 and larger:
            whole = self._pooled(self.random.choice(larger)).reshape(-1)
            start = self.random.randint(0, whole.size - size)
            return whole[start : start + size].reshape(shape)
        if luck < 0.85 and len(shape) < 2:  # Products use these tables whole, too.
            table = self.parameter((self.random.choice(self.lengths), *shape))
            return table[self.random.randrange(-len(table), len(table))]
        if luck > 0.9:
            return self.parameter(shape) if luck < 0.96 else self.noise(shape)
        return self.parameter(shape) + self.noise(shape)

    def _pooled(self, shape):
        x, depth = self.random.choice(self._sources[shape][-6:])
        self._depth = max(self._depth, depth)
        return x

    def weight(self, shape):
        """Gives one matrix for a whole move, or else any each time."""
        if self.random.random() < 0.3:
            return lambda: self.pick(shape)
        fixed = self.parameter(shape) if self.random.random() < 0.8 else self.pick(shape)
        return lambda: fixed

    def untied(self, shape):
        """With no element near zero or another, where rounding would pick a different branch."""
        return self.pick(shape) + self.noise(shape)

    def stretching_to(self, shape):
        tail = shape[self.random.choice([0, 0, self.random.randint(0, len(shape))]) :]
        return tuple(1 if self.random.random() < 0.2 else length for length in tail)


def smooth(g):
    function = g.random.choice(
        [
            *(plait.tanh, plait.sigmoid, plait.sin, plait.cos, plait.erf, plait.softplus),
            *(plait.square, plait.stop_gradient, plait.dropout, lambda x: -x),
            *(plait.gelu, plait.silu, plait.log_sigmoid, lambda x: plait.expm1(plait.cos(x))),
            lambda x: plait.log1p(plait.square(x)),
            lambda x: plait.exp(plait.sin(x)),
            lambda x: plait.log(x * x + 1),
            lambda x: plait.sqrt(x * x + 1),
            lambda x: x * plait.uniform(x.shape),
        ]
    )
    shape = g.shape()
    return lambda: function(g.pick(shape))


def kinked(g):
    function, shape = g.random.choice([plait.relu, plait.abs, plait.elu]), g.shape()
    return lambda: function(g.untied(shape))


def arithmetic(g):
    function = g.random.choice(
        [
            lambda a, b: a + b,
            lambda a, b: a - b,
            lambda a, b: a * b,
            lambda a, b: a * a + (b - b) + (a + a),
            lambda a, b: a / (b * b + 1),
            lambda a, b: (plait.sigmoid(a) + 0.5) ** plait.tanh(b),
            lambda a, b: g.random.random() - a * g.random.random(),
            lambda a, b: plait.maximum(a, b + g.noise(b.shape)),
            lambda a, b: plait.minimum(a + g.noise(a.shape), b),
            lambda a, b: plait.where(a + g.noise(a.shape) > b, a, b),
        ]
    )
    shape = g.shape(most=3 if max(g.lengths) < 10 else 2)
    shapes = g.stretching_to(shape), g.stretching_to(shape)
    return lambda: function(*map(g.pick, shapes))


def product(g):
    n, k, m = g.shape(3, 3)
    left = g.random.choice([(k,), (k,), (n, k), (2, n, k)])
    right = g.random.choice([(k,), (k, m), (k, m), (k, m), (2, k, m)])
    if g.random.random() < 0.3:
        weight = g.weight(left)
        return lambda: weight() @ g.pick(right)
    weight = g.weight(right)
    return lambda: g.pick(left) @ weight()


def repeated_product(g):
    shape = g.shape(1, 1) * g.random.randint(1, 2)
    function = g.random.choice([lambda x: x @ x, lambda x: x.T @ x, lambda x: x @ x[::-1]])
    return lambda: function(g.pick(shape))


def layer(g):
    rows, (k, m) = g.shape(most=1), g.shape(2, 2)
    weight, addends = g.weight((k, m)), g.random.choice([[], [(m,)], [(*rows, m)]])
    return lambda: affine(g.pick((*rows, k)), weight(), *map(g.pick, addends))


def column_layer(g):
    count, (k, m) = g.shape(most=1), g.shape(2, 2)
    batches = g.random.choices([1, 1, 3], k=3)
    weight = g.weight((batches[0], k, m))
    return lambda: column_affine(weight(), g.pick((batches[1], *count, k)), g.pick((batches[2], m)))


def cell(g):
    state, first = g.shape(1, 2), g.random.random() < 0.3
    return lambda: lstm_cell(
        g.pick((*state[:-1], 4 * state[-1])), 0.5, 0.0 if first else g.pick(state)
    )


def gates(g):
    """Products of one input, which a pass merges."""
    rows, (k, m) = g.shape(most=1), g.shape(2, 2)
    addends = g.random.choice([[], [(m,)]])
    layers = [[g.parameter(s) for s in [(k, m), *addends]] for _ in range(g.random.randint(2, 4))]

    def move():
        x = g.pick((*rows, k))
        first, *others = [affine(x, *weights) for weights in layers]
        return [first, plait.sigmoid(first) * plait.tanh(plait.add_n(others))][
            g.random.randrange(2) :
        ]

    return move


def repeated_words(g):
    """Work on the same few rows of a table, which a pass does once."""
    k, m = g.shape(2, 2)
    table, weight = g.parameter((2, k)), g.parameter((k, m))
    return lambda: plait.tanh(table[g.random.randrange(2)] @ weight)[m // 2 :] * g.pick(())


def any_lengths(g):
    """Matrices with a different number of rows each time, which still make one batch."""
    (k,) = g.shape(1, 1)
    weight, bias = g.parameter((k, k)), g.parameter((k,))
    function = g.random.choice(
        [
            lambda x: plait.tanh(affine(x, weight, bias)) * bias,
            lambda x: plait.softmax(x @ x.T) @ x,
            lambda x: layer_norm(x, bias, 0.5, weight[0]) + plait.rms_norm(x, weight[-1], 0.5),
            lambda x: plait.concat([x, x * x], 1).mean(0),
            lambda x: plait.segment_sum(x, g.numbers.integers(3, size=len(x)), 3),
            lambda x: x[g.numbers.integers(len(x), size=len(x) + 1)],
        ]
    )
    return lambda: function(g.pick((g.random.randint(1, 9), k)))


def compiled(g):
    """Whether it is traced depends on the graph: one without passes runs the function itself."""
    (k,), rows = g.shape(1, 1), g.random.choice([0, 0, 1])
    first, second, table = g.parameter((k, k)), g.parameter((k, k)), g.parameter((3, k))

    @plait.compile
    def cell(x, pair, row):
        gate, fresh = plait.sigmoid(x @ first), plait.tanh(x @ second)
        mixed = gate * plait.dropout(fresh) + (1 - gate) * pair[0] * table[row]
        return mixed @ first.T, pair[1][..., :1]

    def move():
        shape = (*[g.random.randint(1, 3)] * rows, k)
        return cell(g.pick(shape), [g.pick((k,)), g.pick(shape)], g.random.randrange(2))

    return move


def joining(g):
    shape, count = g.shape(1, 2), g.random.randint(1, 4)
    axis = g.random.randrange(len(shape))
    function = g.random.choice(
        [plait.add_n, lambda xs: plait.concat(xs, axis), lambda xs: plait.stack(xs, axis)]
    )
    return lambda: function([g.pick(shape) for _ in range(count)])


def rearranging(g):
    shape = g.shape(1, 2)
    function = g.random.choice(
        [
            lambda x: x.T,
            lambda x: x[::-2],
            lambda x: x[..., g.random.randrange(shape[-1])],
            lambda x: x[g.numbers.integers(shape[0], size=3)],
            lambda x: x[..., g.numbers.integers(shape[-1], size=2)],
            lambda x: x[g.untied(shape[:1]).argmax()],
            lambda x: plait.broadcast_to(x, (2, *shape)),
        ]
    )
    return lambda: function(g.pick(shape))


def reduction(g):
    shape = g.shape(1, 2)
    axis = g.random.randrange(len(shape))
    function = g.random.choice(
        [plait.sum, plait.mean, plait.logsumexp, plait.softmax, plait.log_softmax]
    )
    extreme = g.random.choice([plait.max, plait.min])
    return g.random.choice(
        [
            lambda: function(g.pick(shape), axis),
            lambda: function(g.pick(shape), axis),
            lambda: extreme(g.untied(shape), axis),
            lambda: plait.cross_entropy(
                g.pick(shape), g.numbers.integers(shape[-1], size=shape[:-1])
            ),
        ]
    )


MOVES = [
    *(smooth, kinked, arithmetic, arithmetic, product, product, repeated_product, layer),
    *(gates, repeated_words, any_lengths, any_lengths, compiled),
    *(column_layer, cell, joining, rearranging, reduction),
]
