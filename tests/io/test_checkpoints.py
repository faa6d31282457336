"""What a saved dict holds, and loading only a part of it."""

import collections
import random
import threading

import numpy as np
import pytest

import plait
from plait import nn
from plait.io import read_arrays, write_arrays


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


def module(**attributes):
    made = nn.Module()
    vars(made).update(attributes)
    return made


@pytest.mark.parametrize(
    "value",
    [
        3,
        2**80,
        -np.inf,
        None,
        True,
        "\ud800語",
        [(), {1: {2}}],
        {"dict": 1, (1, "a"): frozenset("ab")},
    ],
)
def test_a_plain_value_comes_back_as_it_was(path, value):
    plait.save({"value": value, "layer": nn.Linear(2, 2)}, path)
    plait.load(loaded := {"value": "placeholder"}, path)
    assert loaded == {"value": value} and type(loaded["value"]) is type(value)


def test_arrays_numpy_numbers_and_subclasses_are_saved_too(path):
    saved = {"order": np.arange(3), "best": np.float32(0.5), "counts": collections.Counter("aa")}
    plait.save(saved, path)
    plait.load(loaded := dict.fromkeys(saved), path)
    np.testing.assert_equal(loaded, {"order": np.arange(3), "best": 0.5, "counts": {"a": 2}})


def test_a_value_that_would_need_a_pickle_is_refused(path):
    with pytest.raises(TypeError, match=r"expected 'config' to be .* got builtin_function"):
        plait.save({"config": {"activation": abs}}, path)


def test_a_partial_load_reports_what_it_left_out(path):
    old = module(embed=nn.Embedding(3, 2), head=nn.Linear(2, 4), extra=plait.Parameter(1))
    new = module(embed=nn.Embedding(3, 2), head=nn.Linear(2, 5), scale=plait.Parameter(7))
    plait.save({"model": old, "epoch": 1}, path)
    with pytest.raises(ValueError, match=r"lacks model\.scale and also has model\.extra"):
        plait.load({"model": new}, path)
    report = plait.load({"model": new, "adam": plait.optim.Adam([new.scale])}, path, strict=False)
    mismatched = ["model.head.weight", "model.head.bias"]
    assert report == plait.LoadReport(["model.scale", "adam"], mismatched, ["model.extra"])
    assert np.array_equal(new.embed.weight, old.embed.weight) and new.scale.item() == 7
    with pytest.raises(ValueError, match="expected at least one array that fits"):
        plait.load(new, path, strict=False)


def test_containers_of_arrays_come_back_whatever_their_lengths(path):
    arrays = [np.eye(3)[::2, ::-1], np.zeros((0, 2), bool), np.array(7, ">u2"), np.array(["é"])]
    buffer = collections.deque([{"tokens": array, "reward": 1.5} for array in arrays], maxlen=9)
    plait.save({"buffer": buffer, "empty": [arrays[1]]}, path)
    plait.load(loaded := {"buffer": [], "empty": None}, path)
    assert loaded["buffer"].maxlen == 9 and loaded["empty"][0].shape == (0, 2)
    for item, array in zip(loaded["buffer"], arrays, strict=True):
        np.testing.assert_array_equal(item["tokens"], array, strict=True)
        assert item["tokens"].flags.writeable
    with pytest.raises(TypeError, match="plain value made of"):
        plait.save({"buffer": [np.array([None])]}, path)


def test_stored_values_of_version_2_load_and_later_ones_are_refused(path):
    def write(text, version):
        stored = np.frombuffer(text + b"\0\1\0\2\0", np.uint8)
        metadata = {"plait_contents": '{"values": ["x"]}', "plait_values": version}
        write_arrays(path, {"x": stored}, metadata)

    write(b'{"deque": [[{"array": ["<i2", [1], 2]}], null]}', "2")
    plait.load(loaded := {"x": None}, path)
    assert loaded["x"].pop().tolist() == [2]
    write(b"1", "3")
    with pytest.raises(ValueError, match="a newer plait wrote it"):
        plait.load(loaded, path)
    for array in b'"<i2", [3], 0', b'"<i2", [-1], 0', b'"O", [1], 0', b'"<i2", [1], -2':
        write(b'{"array": [%s]}' % array, "2")
        with pytest.raises(ValueError, match="expected x to hold a plain value"):
            plait.load(loaded, path)


def test_a_resumed_run_gives_the_same_weights(path):
    def start(seed):
        plait.seed(seed)
        model = nn.Linear(4, 4)
        state = {"model": model, "adam": plait.optim.Adam(model.parameters()), "buffer": []}
        draws = {"numpy": np.random.default_rng(seed), "python": random.Random(seed)}
        return state | draws | {"random": plait.RandomState()}, *draws.values()

    def train(state, from_numpy, from_python):
        for _ in range(3):
            state["buffer"].append(from_numpy.normal(size=4) + plait.normal(4).numpy())
            with plait.Graph():
                x = plait.dropout(from_python.choice(state["buffer"]))
                state["adam"].step(plait.grad(plait.square(state["model"](x)).sum()))
        return state["model"].weight.tolist(), nn.Linear(2, 2).weight.tolist()

    train(*(first := start(2**64 - 1)))
    plait.save(first[0], path)
    unbroken = train(*first)
    plait.load((second := start(2))[0], path)
    assert train(*second) == unbroken


def test_the_global_generators_are_restored_and_a_wrong_kind_changes_nothing(path):
    plait.save({"a": random, "b": np.random}, path)
    drawn = random.random(), np.random.normal()
    plait.load({"a": random, "b": np.random}, path)
    with pytest.raises(ValueError, match="expected b to hold the state of such a generator"):
        plait.load({"a": random, "b": np.random.default_rng()}, path)
    assert (random.random(), np.random.normal()) == drawn


def test_what_is_not_asked_for_is_not_read(path):
    plait.save({"a": plait.Parameter(1), "b": plait.Parameter(2)}, path)
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    plait.load({"a": (a := plait.Parameter(0))}, path)
    assert a.item() == 1
    with pytest.raises(ValueError, match=r"for b, got .* is damaged"):
        plait.load({"b": a}, path)


@pytest.mark.parametrize("names", [["a"], ["b"], ["a", "b"]])
@pytest.mark.parametrize("tie", ["modules", "parameters", "entries", "constants"])
def test_tied_weights_load_under_either_name_or_both(path, names, tie):
    table = nn.Embedding.from_vectors([[0.0]], freeze=tie == "constants")
    tied = {"a": table, "b": module(weight=table.weight) if tie == "parameters" else table}
    into = tied if tie == "entries" else module(**tied)
    write_arrays(path, {f"{name}.weight": np.array([[5.0]]) for name in names})
    plait.load(into, path)
    assert table.weight.item() == 5
    write_arrays(path, {"a.weight": np.array([[1.0]]), "b.weight": np.array([[2.0]])})
    with pytest.raises(ValueError, match=r"same values for a\.weight and b\.weight"):
        plait.load(into, path)


def test_tied_weights_can_be_asked_for_by_the_name_that_was_not_stored(path):
    table, loaded = nn.Embedding(2, 2), nn.Embedding(2, 2)
    plait.save(module(encoder=table, decoder=table), path)
    plait.load({"decoder": loaded}, path)
    assert np.array_equal(loaded.weight, table.weight)


class Counting(nn.Linear):
    calls = 0

    def state_dict(self):
        return super().state_dict() | {"calls": np.array(self.calls)}

    def load_state_dict(self, state):
        super().load_state_dict({name: state[name] for name in ("weight", "bias")})
        if state["calls"] < 0:
            raise ValueError("a negative count")
        self.calls = int(state["calls"])


def test_an_objects_own_methods_are_used_and_undone_on_failure(path):
    saved, loaded, w = Counting(2, 2), Counting(2, 2), plait.Parameter(0)
    saved.calls = -1
    plait.save({"layer": saved, "w": plait.Parameter(1)}, path)
    with pytest.raises(ValueError, match="negative"):
        plait.load({"layer": loaded, "w": w}, path)
    assert w.item() == 0 and not np.array_equal(loaded.weight, saved.weight)
    saved.calls = 4
    plait.save(saved, path)
    plait.load(loaded, path)
    assert loaded.calls == 4 and np.array_equal(loaded.weight, saved.weight)


@pytest.mark.parametrize("hogwild", [False, True])
def test_a_dict_is_one_moments_state_beside_a_training_thread(path, hogwild):
    a, b = module(w=plait.Parameter(np.zeros(30_000))), plait.Parameter(np.zeros(30_000))
    optimizer, stop = plait.optim.SGD([a.w, b], lr=1, hogwild=hogwild), threading.Event()
    gradients = plait.Gradients(dict.fromkeys([a.w, b], -np.ones(30_000)))

    def train():
        while not stop.is_set():
            optimizer.step(gradients)

    (thread := threading.Thread(target=train)).start()
    try:
        for _ in range(20):
            plait.save({"a": a, "optimizer": optimizer, "b": b}, path)
            saved = read_arrays(path)[0]
            assert {*saved["a.w"], *saved["b"]} == {saved["optimizer.steps"].item()}
    finally:
        stop.set()
        thread.join()


def test_a_value_that_is_named_like_a_weight_need_not_be_asked_for(path):
    saved, loaded = nn.Linear(2, 2), nn.Linear(2, 2)
    plait.save({"model": saved, "model.note": "first try"}, path)
    plait.load({"model": loaded}, path)
    assert loaded.weight.tolist() == saved.weight.tolist()
