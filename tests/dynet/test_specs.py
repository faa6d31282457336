"""What a `spec` may hold, and that loading it runs nothing that the file chooses."""

import argparse
import collections
import dataclasses
import enum
import pickle
import subprocess

import numpy as np
import pytest

import plait.dynet as dy
from plait.dynet._files.meta_files import unpickled

calls = []


class Net:
    def __init__(self, spec, parent):
        self.spec, self.pc = spec, parent.add_subcollection()
        self.pc.add_parameters(1)

    from_spec = classmethod(lambda cls, spec, parent: cls(spec, parent))

    def param_collection(self):
        return self.pc


@dataclasses.dataclass
class Vocabulary:
    ids: dict

    def __post_init__(self):
        calls.append("init")


@dataclasses.dataclass(slots=True)
class Slotted:
    size: int


class Words(dict):
    def __setitem__(self, key, value):
        calls.append("setitem")


class Side(enum.Enum):
    LEFT = 1


Pair = collections.namedtuple("Pair", "first second")

PLAIN = [
    Vocabulary({"a": 0, ("b", 1): 1}),
    Slotted(3),
    Words(a=1),
    {Side.LEFT: Pair(1, [2]), Pair(1, 2): b"\xff"},
    argparse.Namespace(width=3),
    collections.Counter("aab"),
    collections.OrderedDict(b=1, a=2),
    collections.defaultdict(int, a=1),
    {frozenset("a"), 2},
    [np.int64(3), np.float32(0.5), np.str_("a"), np.bool_(True)],
    [dy.tanh, dy.selu, dy.LSTMBuilder],
]


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
@pytest.mark.parametrize("value", PLAIN)
def test_plain_objects_load_without_running_their_code(value, protocol):
    if protocol == 0 and isinstance(value, Slotted):
        protocol = 3  # Earlier ones cannot hold slots.
    data = pickle.dumps(value, protocol)
    calls.clear()
    (loaded,) = unpickled(data, "file")
    assert (loaded, type(loaded), calls) == (value, type(value), [])


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_arrays_and_cycles_load(protocol):
    vocabulary = Vocabulary({"counts": np.arange(6.0).reshape(2, 3).T})
    vocabulary.ids["self"] = vocabulary
    (loaded,) = unpickled(pickle.dumps(vocabulary, protocol), "file")
    assert loaded.ids["self"] is loaded
    np.testing.assert_array_equal(loaded.ids["counts"], vocabulary.ids["counts"], strict=True)


class Restored:
    def __init__(self):
        self.size = 1

    def __setstate__(self, state):
        calls.append("setstate")


class Reduced:
    def __reduce__(self):
        return Vocabulary, ({},)


class Hashed:
    def __hash__(self):
        calls.append("hash")
        return 1


@pytest.mark.parametrize(
    "make",
    [
        Restored,
        Reduced,
        lambda: {Hashed(): 1},
        lambda: subprocess.CompletedProcess([], 0),
        lambda: np.array([None]),
        lambda: print,
        lambda: dy.load,
    ],
)
def test_what_needs_more_loads_only_if_it_is_trusted(pc, tmp_path, make):
    with pytest.warns(UserWarning, match="trusted=True"):
        dy.save(tmp_path / "model", [Net(make(), pc)])
    calls.clear()
    with pytest.raises(RuntimeError, match="trusted=True"):
        dy.load(tmp_path / "model", pc)
    assert not calls
    (loaded,) = dy.load(tmp_path / "model", pc, trusted=True)
    assert type(loaded) is Net
