"""Saving, loading and pickling models whose weights are int8."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import plait
from plait import nn
from plait.io import read_arrays, write_arrays

STORED = Path(__file__).with_name("format_1")


class Model(nn.Module):
    def __init__(self, words=500, width=128):
        self.table, self.layer = nn.Embedding(words, width), nn.Linear(width, 2 * width)
        self.tied = self.table.weight

    def __call__(self, words):
        return self.layer(self.table(words)).numpy()


@pytest.fixture
def small():
    plait.seed(0)
    return plait.quantize(Model())


def test_a_file_is_a_quarter_of_the_size_and_loads_exactly(small, tmp_path):
    plait.save(small, tmp_path / "small")
    plait.save(Model(), tmp_path / "large")
    assert (tmp_path / "small").stat().st_size < 0.27 * (tmp_path / "large").stat().st_size
    loaded = plait.quantize(Model())
    plait.load(loaded, tmp_path / "small")
    np.testing.assert_array_equal(loaded([1, 2, 499]), small([1, 2, 499]))
    plait.save(loaded, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "small").read_bytes()


def test_pickles_and_copies_stay_int8(small):
    assert len(pickle.dumps(small)) < 0.27 * len(pickle.dumps(Model()))
    for other in (pickle.loads(pickle.dumps(small)), copy.deepcopy(small)):
        np.testing.assert_equal(other.state_dict(), small.state_dict())
        np.testing.assert_array_equal(other([3, 4]), small([3, 4]))
        assert other.tied is other.table.weight


def test_loading_converts_between_the_two_storages(small):
    large = Model()
    large.load_state_dict(small.state_dict())
    np.testing.assert_array_equal(large.layer.weight.numpy(), small.layer.weight.numpy())
    large = Model()
    small.load_state_dict(large.state_dict())
    np.testing.assert_equal(small.state_dict(), plait.quantize(large).state_dict())


def test_parts_of_a_dict_are_stored_as_int8_too(small, tmp_path):
    plait.save({"model": small.table, "alone": small.layer.weight}, tmp_path / "file")
    other = plait.quantize(Model())
    plait.load({"model": other.table, "alone": other.layer.weight}, tmp_path / "file")
    assert read_arrays(tmp_path / "file")[0]["alone"].dtype == np.int8
    np.testing.assert_equal(other.state_dict(), small.state_dict())


@pytest.mark.parametrize("scales", [None, np.ones(3, np.float32)])
def test_missing_or_misshapen_scales_change_nothing(small, scales):
    before, state = small.state_dict(), plait.quantize(Model()).state_dict()
    del state["layer.weight.row_scales"]
    state |= {} if scales is None else {"layer.weight.row_scales": scales}
    with pytest.raises(ValueError, match=r"layer\.weight\.row_scales"):
        small.load_state_dict(state)
    np.testing.assert_equal(small.state_dict(), before)
    assert small.load_state_dict(state, strict=False).mismatched == ["layer.weight"]


def test_a_newer_format_is_refused(small, tmp_path):
    write_arrays(tmp_path / "file", small.state_dict(), {"plait_int8": "2"})
    with pytest.raises(ValueError, match="expected int8 format 1, got '2'"):
        plait.load(small, tmp_path / "file")


def test_format_1_keeps_opening():
    """Both hold a Linear(8, 9) whose weight (i, j) is sin(9i + j), and whose bias is zero."""
    loaded = plait.quantize(nn.Linear(8, 9))
    plait.load(loaded, STORED / "linear.safetensors")
    weights = np.sin(np.arange(72)).reshape(8, 9)
    assert read_arrays(STORED / "linear.safetensors")[1]["plait_int8"] == "1"
    for layer in (loaded, pickle.loads((STORED / "linear.pickle").read_bytes())):
        np.testing.assert_allclose(layer(np.eye(8)).numpy(), weights, atol=0.01)
