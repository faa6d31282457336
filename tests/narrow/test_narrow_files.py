"""Saving, loading and pickling models whose weights are narrow."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import plait
from plait import nn
from plait.io import read_arrays, write_arrays

HERE = Path(__file__).parent
BITS = {"bfloat16": 16, "int8": 8, "int4": 4.5}


class Model(nn.Module):
    def __init__(self, words=500, width=128):
        self.table, self.layer = nn.Embedding(words, width), nn.Linear(width, 2 * width)
        self.tied = self.table.weight

    def __call__(self, words):
        return self.layer(self.table(words)).numpy()


@pytest.fixture(params=BITS)
def weights(request):
    return request.param


@pytest.fixture
def small(weights):
    plait.seed(0)
    return plait.quantize(Model(), weights=weights)


def test_a_file_is_small_and_loads_exactly(small, weights, tmp_path):
    plait.save(small, tmp_path / "small")
    plait.save(Model(), tmp_path / "large")
    assert (tmp_path / "small").stat().st_size < (BITS[weights] + 0.9) / 32 * (
        tmp_path / "large"
    ).stat().st_size
    loaded = plait.quantize(Model(), weights=weights)
    plait.load(loaded, tmp_path / "small")
    np.testing.assert_array_equal(loaded([1, 2, 499]), small([1, 2, 499]))
    plait.save(loaded, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "small").read_bytes()


def test_pickles_and_copies_stay_narrow(small, weights):
    assert len(pickle.dumps(small)) < (BITS[weights] + 0.9) / 32 * len(pickle.dumps(Model()))
    for other in (pickle.loads(pickle.dumps(small)), copy.deepcopy(small)):
        np.testing.assert_equal(other.state_dict(), small.state_dict())
        np.testing.assert_array_equal(other([3, 4]), small([3, 4]))
        assert other.tied is other.table.weight


def test_loading_converts_between_narrow_and_float32(small, weights):
    large = Model()
    large.load_state_dict(small.state_dict())
    np.testing.assert_array_equal(large.layer.weight.numpy(), small.layer.weight.numpy())
    large = Model()
    small.load_state_dict(large.state_dict())
    np.testing.assert_equal(small.state_dict(), plait.quantize(large, weights=weights).state_dict())


def test_parts_of_a_dict_are_stored_narrow_too(small, weights, tmp_path):
    plait.save({"model": small.table, "alone": small.layer.weight}, tmp_path / "file")
    other = plait.quantize(Model(), weights=weights)
    plait.load({"model": other.table, "alone": other.layer.weight}, tmp_path / "file")
    assert read_arrays(tmp_path / "file")[0]["alone"].dtype.kind in "iu"
    np.testing.assert_equal(other.state_dict(), small.state_dict())


@pytest.mark.parametrize("other", BITS)
def test_loading_converts_between_narrow_formats(small, other):
    loaded = plait.quantize(Model(), weights=other)
    loaded.load_state_dict(small.state_dict())
    assert loaded.layer.weight.format == other
    wanted = small([1, 2])
    assert np.linalg.norm(loaded([1, 2]) - wanted) < 0.15 * np.linalg.norm(wanted)


@pytest.mark.parametrize("suffix", ["row_scales", "column_offsets", "encoding"])
@pytest.mark.parametrize("array", [None, np.ones(3, np.float32)])
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_missing_or_misshapen_array_changes_nothing(small, weights, suffix, array):
    before, state = small.state_dict(), plait.quantize(Model(), weights=weights).state_dict()
    del state[name := f"layer.weight.{suffix}"]
    state |= {} if array is None else {name: array}
    with pytest.raises(ValueError, match=name):
        small.load_state_dict(state)
    np.testing.assert_equal(small.state_dict(), before)
    if suffix != "encoding":
        assert small.load_state_dict(state, strict=False).mismatched == ["layer.weight"]


def test_codes_are_never_taken_for_weights(small):
    state = small.state_dict()
    for changed in state["layer.weight"].astype(np.float32), state["layer.weight"].astype(np.int32):
        for strict in True, False:
            with pytest.raises(ValueError, match=r"codes of layer\.weight"):
                Model().load_state_dict(state | {"layer.weight": changed}, strict=strict)


def test_a_newer_version_is_refused(small, tmp_path):
    write_arrays(tmp_path / "file", small.state_dict(), {"plait_int8": "3"})
    with pytest.raises(ValueError, match="of version 1 or 2, got '3'"):
        plait.load(small, tmp_path / "file")


def test_version_1_keeps_opening(tmp_path):
    """Both hold a Linear(8, 9) whose weight (i, j) is sin(9i + j), and whose bias is zero."""
    folder, loaded, again = HERE / "format_1", *(plait.quantize(nn.Linear(8, 9)) for _ in range(2))
    plait.load(loaded, folder / "linear.safetensors")
    plait.save(loaded, tmp_path / "again")
    plait.load(again, tmp_path / "again")
    arrays, metadata = read_arrays(folder / "linear.safetensors")
    assert metadata["plait_int8"] == "1"
    stood_for = (
        arrays["weight"] * arrays["weight.row_scales"][:, None] * arrays["weight.column_scales"]
    )
    for layer in loaded, again, pickle.loads((folder / "linear.pickle").read_bytes()):
        np.testing.assert_array_equal(layer.weight.numpy(), stood_for)
        np.testing.assert_allclose(
            layer(np.eye(8)).numpy(), np.sin(np.arange(72)).reshape(8, 9), atol=0.01
        )


def test_version_1_has_no_rotation():
    codes = np.random.default_rng(0).integers(-128, 128, (130, 70), np.int8)
    rows, columns = np.linspace(1, 2, 130, dtype=np.float32), np.ones(70, np.float32)
    state = {"weight": codes, "weight.row_scales": rows, "weight.column_scales": columns}
    for model in nn.Linear(130, 70, bias=False), nn.Embedding(130, 70):
        small = plait.quantize(model)
        small.load_state_dict(state)
        np.testing.assert_array_equal(small.weight.numpy(), codes * rows[:, None])
        np.testing.assert_allclose(np.eye(130) @ small.weight, codes * rows[:, None], atol=1e-3)


def stored_model(weights):
    """What format_2 holds."""
    model, values = nn.Module(), np.sin(np.arange(70 * 8) ** 1.5).reshape(70, 8)
    model.matrix, model.table = plait.Parameter(values), nn.Embedding.from_vectors(values.T)
    return plait.quantize(model, weights=weights), values


def test_version_2_keeps_opening(weights):
    model, values = stored_model(weights)
    for parameter in model.parameters():
        parameter.assign(np.zeros(parameter.shape))
    plait.load(model, HERE / f"format_2/{weights}.safetensors")
    unpickled = pickle.loads((HERE / f"format_2/{weights}.pickle").read_bytes())
    for matrix in model.matrix.numpy(), model.table.weight.numpy().T, unpickled.numpy():
        np.testing.assert_allclose(matrix, values, atol=0.25 if weights == "int4" else 0.02)


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_the_arrays_mean_what_the_manual_says(weights):
    model = stored_model(weights)[0]
    state = {name.removeprefix("matrix"): array for name, array in model.state_dict().items()}
    codes = state[""].astype(np.float32)
    if weights == "int4":
        groups = state[""].reshape(-1, 36, 8).astype(int)
        halves = [
            (groups[:, 4:] >> 4 * h & 15) * groups[:, [2 * h]] + groups[:, [2 * h + 1]]
            for h in (0, 1)
        ]
        codes = np.concatenate(halves, 1).reshape(-1, 8)[:70] - 128.0
    hadamard = [[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)]
    codes[:64] = hadamard @ codes[:64]
    scales, offsets = (
        np.outer(state[f".row_{kind}"], state[f".column_{kind}"]) for kind in ("scales", "offsets")
    )
    np.testing.assert_allclose(codes * scales + offsets, model.matrix.numpy(), atol=1e-6)
