"""A compiled function gives what the plain one gives, whatever it reads, takes or does."""

import argparse
import collections
import dataclasses
import enum
import functools
import itertools
import math
import random
import threading
import types
from typing import NamedTuple

import numpy as np
import pytest

import plait
from plait import nn

SCALE = 1.0


class Mode(enum.Enum):
    ADD, MULTIPLY = 1, 2


@dataclasses.dataclass(slots=True, weakref_slot=True)
class Slotted:
    scale: float = 1.0


@dataclasses.dataclass(frozen=True)
class Frozen:
    scales: tuple


class Pair(NamedTuple):
    h: object
    c: object

    def total(self):
        return self.h * SCALE + self.c


def helper(x):
    return x * SCALE


def holder(**attributes):
    module = nn.Module()
    vars(module).update(attributes)
    return module


def set_scale(value):
    globals()["SCALE"] = value


# Each of these gives a function, and something that changes what the function reads.


def a_global():
    return lambda x: helper(x), set_scale


def a_closure():
    scale = 1.0

    def change(value):
        nonlocal scale
        scale = value

    return lambda x: plait.add_n([x * math.sqrt(scale) for _ in range(2)]), change


def a_default():
    scales = [1.0]
    return lambda x, scales=scales: x * scales[0], functools.partial(scales.__setitem__, 0)


def a_class_attribute():
    class Scaler(nn.Module):
        scale = 1.0

        def __call__(self, x):
            return x * self.doubled

        @property
        def doubled(self):
            return 2 * self.scale

    return Scaler(), functools.partial(setattr, Scaler, "scale")


def a_replaced_method():
    class Scaler(nn.Module):
        def apply(self, x):
            return x * 1

    model = Scaler()
    return lambda x: model.apply(x), lambda value: setattr(model, "apply", lambda x: x * value)


def an_object_in_a_list():
    parts = [argparse.Namespace(scale=1.0).__dict__, Slotted(), types.SimpleNamespace(scale=1.0)]
    return (
        lambda x: x * parts[0]["scale"] * math.prod(part.scale for part in parts[1:]),
        lambda value: setattr(parts[int(value) % 2 + 1], "scale", value),
    )


def a_namespace():
    model = holder(args=argparse.Namespace(scale=1.0))
    return lambda x: x * model.args.scale, functools.partial(setattr, model.args, "scale")


def an_array():
    mask = np.ones(2, np.float32)
    return lambda x: x * np.exp(mask), mask.fill


def an_enum():
    model = holder(mode=Mode.ADD)
    return (
        lambda x: x + 3 if model.mode is Mode.ADD else x * 7,
        lambda value: setattr(model, "mode", Mode(1 + int(value) % 2)),
    )


def a_method_of_a_named_tuple():
    return lambda x: Pair(x, x).total(), set_scale


def a_partial():
    function = functools.partial(lambda x, scale: x * scale, scale=1.0)
    return function, functools.partial(function.keywords.__setitem__, "scale")


def a_subclass_of_a_layer():
    class Scaled(nn.Linear):
        @property
        def bias(self):
            return plait.ones(2) * SCALE

        @bias.setter
        def bias(self, _):
            pass

    plait.seed(0)
    layer = Scaled(2, 2)
    return lambda x: layer(x), set_scale


def a_base_class():
    class Base(nn.Module):
        def __call__(self, x):
            return x * self.scale

    class Derived(Base):
        def __call__(self, x):
            return super().__call__(x) + 1

    model = Derived()
    model.scale = 1.0
    return model, functools.partial(setattr, model, "scale")


TRACED = [
    a_base_class,
    a_global,
    a_closure,
    a_default,
    a_class_attribute,
    a_replaced_method,
    an_object_in_a_list,
    a_namespace,
    an_array,
    an_enum,
    a_method_of_a_named_tuple,
    a_partial,
    a_subclass_of_a_layer,
]


def a_counter():
    model = holder(calls=0)

    def function(x):
        model.calls += 1
        return x * model.calls

    return function, lambda _: None


def a_log():
    log = []
    return lambda x: log.append(x * 2) or plait.add_n(log), lambda _: None


def an_iterator():
    numbers = itertools.count()
    return lambda x: x * next(numbers), lambda _: None


def pythons_random_numbers():
    draw, numpy = random.Random(0), np.random.default_rng(0)
    return lambda x: x * draw.random() + numpy.random(), lambda _: None


def a_read():
    queue = collections.deque([1.0])
    return lambda x: x * queue[-1] if x[0] > 2 else -x, queue.append


def a_caught_error():
    def function(x):
        try:
            return x * float(x[0])
        except RuntimeError:
            return x * 0

    return function, lambda _: None


def a_thread_local():
    local = threading.local()
    local.scale = 1.0
    return lambda x: x * local.scale, functools.partial(setattr, local, "scale")


def a_flag_of_a_parameter():
    w = plait.Parameter(1.0)
    return (
        lambda x: x * (2 if w.requires_grad else 3),
        lambda value: setattr(w, "requires_grad", int(value) % 2),
    )


def an_assignment_to_weights():
    w = plait.Parameter(1.0)
    return lambda x: w.assign(w.numpy() + 1) or x * w.item(), lambda _: None


def an_enum_that_is_called():
    class Activation(enum.Enum):
        SCALED = 1

        def __call__(self, x):
            return x * SCALE

    return lambda x: Activation.SCALED(x), set_scale


PLAIN = [
    an_enum_that_is_called,
    a_counter,
    a_log,
    an_iterator,
    pythons_random_numbers,
    a_read,
    a_caught_error,
    a_thread_local,
    a_flag_of_a_parameter,
    an_assignment_to_weights,
]


@pytest.mark.parametrize("sample", TRACED + PLAIN)
def test_it_follows_what_the_function_reads(sample):
    results = []
    for wrap in (lambda function: function), plait.compile:
        set_scale(1.0)
        function, change = sample()
        function, found = wrap(function), []
        with plait.Graph():
            for value in 2.0, 3.0, 4.0:
                found += [function(plait.ones(2) * (value + n)).tolist() for n in range(3)]
                change(value)
        results.append(found)
    np.testing.assert_allclose(*results, rtol=1e-6)
    assert ("plain Python" in repr(function)) == (sample in PLAIN), repr(function)


def fill(x, into):
    into.append(x * 2)
    return x + 1


def test_it_changes_the_callers_own_lists():
    compiled = plait.compile(fill)
    with plait.Graph():
        for x in plait.ones(1), plait.ones(1), np.ones(1), np.ones(1):
            compiled(x, into := [])
            assert into[0].tolist() == [2]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a: x * (a - 1e9),
        lambda x, a: x[a > 1e9 + 1],
        lambda x, a: x * a.dot(a - 1e9),
        lambda x, a: x * np.sqrt(a - 1e9),
        lambda x, a: x + 1 if isinstance(a, np.ndarray) else x - 1,
        lambda x, a: x + a.dtype.itemsize,
        lambda x, a: x * a + len(a),
    ],
)
def test_an_array_stays_an_array(function):
    compiled = plait.compile(function)
    with plait.Graph():
        for n in range(3):
            arguments = plait.tensor([1.0, 2.0]), np.array([1e9 + 1, 1e9 + 2 + n])
            assert compiled(*arguments).tolist() == function(*arguments).tolist()


def test_it_takes_any_argument():
    w, zero = plait.Parameter([1.0, 2.0]), plait.zeros(2)
    calls = [
        (lambda anchors: plait.add_n([p - a for p, a in anchors.items()]), [({w: zero},)]),
        (lambda a, b: a + 1 if a is b else a - 1, [(zero, plait.ones(2)), (zero, zero)]),
        (lambda a: a + 1 if a is zero else a - 1, [(plait.zeros(2),), (zero,)]),
        (lambda x, tags: x + len(tags), [(zero, {1}), (zero, {1, 2})]),
        (lambda x, s: x + s.scales[0], [(zero, Frozen((1,))), (zero, Frozen((2.5,)))]),
        (lambda x, f: f(x), [(zero, plait.exp), (zero, helper), (zero, np.cos)]),
        (lambda x: x, [(zero,), (w,)]),
    ]
    with plait.Graph():
        for function, all_arguments in calls:
            compiled = plait.compile(function)
            for arguments in all_arguments * 3:
                assert compiled(*arguments).tolist() == function(*arguments).tolist()


def test_a_tensor_of_the_callers_graph_may_come_in_any_way():
    w = plait.Parameter(2.0)
    with plait.Graph():
        outside = w * w
        compiled = plait.compile(lambda x: x * outside)
        assert plait.grad(compiled(plait.ones(())) + compiled(plait.ones(())))[w].item() == 8


def test_freezing_inside_holds_for_that_use():
    critic = nn.Linear(2, 1)

    @plait.compile
    def generator_loss(fake):
        critic.freeze()
        loss = critic(fake).sum()
        critic.unfreeze()
        return loss

    for _ in range(3):
        with plait.Graph():
            assert not plait.grad(generator_loss(plait.ones(2)))


def test_an_error_comes_from_the_functions_own_line():
    compiled = plait.compile(lambda x: x @ plait.ones(3))
    for _ in range(2):
        with plait.Graph(), pytest.raises(ValueError, match="matmul") as caught:
            compiled(plait.ones(2))
        assert caught.traceback[-1].name == "<lambda>" and caught.value.__context__ is None


def test_the_rest_of_a_model_is_no_obstacle():
    class Model(nn.Module):
        def __init__(self):
            self.join, self.norm = nn.Linear(4, 2), nn.LayerNorm(2)
            self.vocabulary, self.draw = dict.fromkeys(range(10_000)), random.Random()

        def __call__(self, word):
            self.latest = self.vocabulary[word]

        @plait.compile
        def node(self, left, right):
            return self.norm(plait.tanh(self.join(plait.concat([left, right]))))

    with plait.Graph():
        Model().node(plait.ones(2), plait.ones(2))
    assert "plain Python" not in repr(Model.node)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.MultiHeadAttention(4, 2),
        lambda: nn.TransformerEncoderLayer(4, 2),
        lambda: nn.Conv1d(4, 4, 3),
        lambda: nn.LSTM(4, 4),
        lambda: nn.GRU(4, 4, bidirectional=True),
    ],
)
def test_plaits_layers_are_traced(make):
    layer = make()

    def first(x):
        return layer(x)[0][0] * 2

    compiled, x = plait.compile(first), plait.tensor(np.linspace(0, 1, 12).reshape(3, 4))
    with plait.Graph(train=False):
        for _ in range(2):
            np.testing.assert_allclose(compiled(x).numpy(), first(x).numpy(), atol=1e-6)
    assert "plain Python" not in repr(compiled)


def test_a_change_deep_among_dicts_is_seen():
    innermost = settings = {"scale": 1.0}
    for _ in range(50):
        settings = {"inner": settings}

    @plait.compile
    def scaled(x):
        found = settings
        while "inner" in found:
            found = found["inner"]
        return plait.add_n([plait.cumsum(x) * found["scale"] for _ in range(100)]) / 100

    with plait.Graph():
        for innermost["scale"] in 2.0, 3.0:
            assert [scaled(plait.ones(1)).item() for _ in range(4)] == [innermost["scale"]] * 4
    assert "plain Python" not in repr(scaled)
