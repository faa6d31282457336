"""Calls all of the native API with junk. Any exception is fine; a crash or a hang is not.

It saves files, so run it in a scratch folder. A seed may be given.
"""

import contextlib
import inspect
import random
import sys
import warnings

import numpy as np

import plait
from plait import nn, optim, testing

CALLS_EACH = 60
# These would undo the objects under test, rather than use them.
SKIPPED = {"__class__", "__delattr__", "__setattr__", "__init_subclass__", "__enter__"}


class Awkward:
    def fail(self, *arguments, **keywords):
        raise LookupError

    __index__ = __float__ = __iter__ = __array__ = __len__ = __bool__ = fail


def junk_tensors():
    w = plait.Parameter(np.ones((2, 2)))
    with plait.Graph() as closed:
        dead = w * 1
    closed.close()
    with plait.Graph():
        stepped = w * 1
        optim.SGD([w]).step(gradients := plait.grad(stepped.sum()))
    with plait.Graph():
        x, index = w * 1, plait.argmax(w)
        live = [x, x[0], x.sum(), x > 0, x[:0], x.T[:, :0], index, index - 9, w[index + 9]]
    constants = [plait.ones(2), plait.ones((1,) * 8), plait.tensor([0, -1]), plait.zeros((0, 2))]
    return [w, plait.Parameter(1), dead, stepped, gradients, *live, *constants]


def junk():
    tensors = junk_tensors()
    plain = [
        *(None, ..., True, 0, 1, 2, -1, -3, 2**32, 2**63, -(2**63), 10**400, 0.5, np.nan, -np.inf),
        *("", "junk", "\0", "\ud800", b"junk", 1j, object(), Awkward(), int, float, abs),
        *((), (2, 2), (0, -1), (1,) * 9, (2**31, 2**31, 2**31), (0, 2**62, 2**62), [], [[1], []]),
        *([None], {}, {"weight": 1}, slice(None, None, -1), slice(2**70, "a", 0), range(2)),
        *(np.ones((2, 2)), np.ones(2, ">f2")[::-1], np.array([2**63], np.uint64), np.array("a")),
    ]
    return tensors * 2 + plain + [[x, x] for x in tensors[::2]] + [tensors[:1], {"w": tensors[0]}]


def public_callables():
    for module in [plait, nn, optim, testing]:
        names = dir(module) if module is plait else module.__all__
        yield from ((name, getattr(module, name)) for name in names)
    tensors = junk_tensors()
    layers = [nn.Embedding(2, 2), nn.Linear(2, 2), nn.LayerNorm(2), nn.Dropout(), nn.LSTM(2, 2)]
    layers += [nn.GRU(2, 2), nn.LSTMCell(2, 2), nn.GRUCell(2, 2), nn.TreeLSTM(2, 2)]
    layers += [nn.CRF(2), nn.Conv1d(2, 2, 2), nn.MultiHeadAttention(2, 2)]
    others = [plait.Graph(), optim.Adam(tensors[:2]), plait.custom_op(np.add, np.add)]
    for thing in tensors[:12:2] + tensors[5:6] + layers + others:
        for name, method in inspect.getmembers(type(thing), callable):
            public = not name.startswith("_") or name.endswith("__")
            inherited = getattr(object, name, None) is method
            if public and not inherited and name not in SKIPPED:
                yield f"{type(thing).__name__}.{name}", getattr(thing, name)


def is_endless(name, arguments):
    """Asking for billions of layers, threads or parts is slow, but is no mistake."""
    counts = name in ("LSTM", "GRU", "TreeLSTM", "map", "split")
    return counts and any(type(n) is int and n > 1000 for n in arguments)


def use(result):
    if isinstance(result, plait.Tensor) and result.size < 10**6:
        result.numpy()
        plait.grad(result.sum())


def main(seed=0):
    warnings.simplefilter("ignore")
    picker = random.Random(seed)
    for name, function in public_callables():
        print(name, flush=True)
        choices = junk()
        for _ in range(CALLS_EACH if callable(function) else 0):
            arguments = picker.choices(choices, k=picker.choice([0, 1, 1, 1, 2, 2, 2, 3]))
            graph = picker.choice([contextlib.nullcontext, plait.Graph])()
            if not is_endless(name, arguments):
                with contextlib.suppress(Exception), graph:
                    use(function(*arguments))
    print("survived")


if __name__ == "__main__":
    main(*sys.argv[1:])
