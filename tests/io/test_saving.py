import errno
import json
import os
import stat
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from shared_folder import ROOT

import plait
from plait import nn
from plait.io import read_arrays, write_arrays


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mödel one.safetensors"


def contents(thing):
    return {name: array.tolist() for name, array in thing.state_dict().items()}


def assert_refused(path, message):
    layer = nn.Linear(2, 3)
    before = contents(layer)
    with pytest.raises(ValueError, match=message):
        plait.load(layer, path)
    assert contents(layer) == before


def test_a_model_comes_back_exactly(path):
    saved, loaded = nn.LSTM(2, 3, layers=2), nn.LSTM(2, 3, layers=2)
    plait.save(saved, str(path))
    plait.load(loaded, path)
    assert contents(loaded) == contents(saved)
    assert list(path.parent.iterdir()) == [path]


def test_a_dict_can_be_loaded_in_part(path):
    layer, scale = nn.Linear(2, 3), plait.Parameter(0)
    empty = {"none": nn.Dropout(), "empty": plait.Parameter([])}
    plait.save({"layer": layer, "scale": plait.Parameter(7), **empty}, path)
    plait.load({"scale": scale, **empty}, path)
    assert scale.item() == 7


def test_format_1_still_loads():
    """The file holds weights 0, 1, ..., 5 and a zero bias, after one step on gradients of 1."""
    layer = nn.Linear(2, 3)
    optimizer = plait.optim.Adam(layer.parameters())
    plait.load(
        {"model": layer, "optimizer": optimizer}, ROOT / "tests/data/checkpoint-1.safetensors"
    )
    assert (optimizer.steps, optimizer.lr) == (1, 0.5)
    optimizer.step(plait.Gradients({w: np.ones(w.shape) for w in layer.parameters()}))
    assert np.allclose(layer.weight, np.arange(6).reshape(2, 3) - 1, atol=1e-5)
    assert np.allclose(layer.bias, -1, atol=1e-5)


def test_other_libraries_can_read_and_write_the_files(path):
    layer = nn.Linear(2, 3)
    safetensors.numpy.save_file({"weight": np.ones((2, 3), np.float16), "bias": np.ones(3)}, path)
    plait.load(layer, path)
    plait.save(layer, path)
    arrays = safetensors.numpy.load_file(path)
    assert (arrays["weight"].tolist(), arrays["bias"].dtype) == ([[1] * 3] * 2, np.float32)


def test_a_file_cut_anywhere_is_refused(path):
    plait.save(nn.Linear(2, 3), path)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        assert_refused(path, r"\[load\] expected a whole safetensors file")


def test_a_damaged_byte_is_refused_or_is_harmless(path):
    saved, layer = nn.Linear(2, 3), nn.Linear(2, 3)
    plait.save(saved, path)
    whole = path.read_bytes()
    damaged = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for data in [*damaged, whole.replace(b"F32", b"I32")]:
        path.write_bytes(data)
        try:
            plait.load(layer, path)
        except ValueError as error:
            assert str(error).startswith("[load] expected")
        else:
            assert contents(layer) == contents(saved)


@pytest.mark.parametrize(
    "data", [b"PK\3\4" + bytes(99), b"\x80\4K\1.", b"<html>" * 9, b"\xff" * 99]
)
def test_a_file_of_another_kind_is_refused(path, data):
    path.write_bytes(data)
    assert_refused(path, "expected a whole safetensors file")


def test_a_newer_format_is_refused(path):
    safetensors.numpy.save_file({"bias": np.ones(3)}, path, {"plait_format": "3"})
    assert_refused(path, "expected format 1 or 2, got '3'")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (nn.Linear(3, 3), r"weight to be real numbers of shape \(2, 3\), got .* \(3, 3\)"),
        (nn.Linear(2, 3, bias=False), "lacks bias"),
        ({"model": nn.Linear(2, 3)}, "also has model.bias, model.weight"),
    ],
)
def test_another_model_is_refused(path, other, message):
    plait.save(other, path)
    assert_refused(path, message)


def test_a_part_that_refuses_its_values_undoes_the_others(path):
    w = plait.Parameter(1)
    write_arrays(path, {"w": np.array(2.0), "sgd.steps": np.array(-1), "sgd.lr": np.array(1.0)})
    with pytest.raises(ValueError, match="steps"):
        plait.load({"w": w, "sgd": plait.optim.SGD([w])}, path)
    assert w.item() == 1


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        plait.save(nn.Linear(2, 3), path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_saving_keeps_a_link_and_the_permissions(path):
    path.touch(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    plait.save(nn.Linear(2, 3), link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    plait.load(nn.Linear(2, 3), path)


def test_bad_paths_are_named(path):
    layer = nn.Linear(2, 3)
    for action in [plait.save, plait.load]:
        with pytest.raises(FileNotFoundError, match="missing"):
            action(layer, path / "missing")
        with pytest.raises(TypeError, match="expected a path, got None"):
            action(layer, None)
        with pytest.raises(TypeError, match="expected a module, an optimizer or a dict"):
            action(path, layer)
    os.mkfifo(path)
    for special in [path, path.parent]:
        with pytest.raises(OSError, match="expected the path of an ordinary file"):
            plait.save(layer, special)


def test_bfloat16_is_read_exactly_and_an_unknown_dtype_only_matters_if_asked_for(path):
    values = np.float32([1, -2.5, 2.0**100])
    header = json.dumps(
        {
            "a": {"dtype": "BF16", "shape": [3], "data_offsets": [0, 6]},
            "b": {"dtype": "F8_E4M3", "shape": [3], "data_offsets": [6, 9]},
        }
    ).encode()
    data = (values.view("<u4") >> 16).astype("<u2").tobytes() + bytes(3)
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
    plait.load({"a": (w := plait.Parameter([0, 0, 0]))}, path)
    assert w.tolist() == values.tolist()
    with pytest.raises(ValueError, match="got F8_E4M3"):
        plait.load({"b": w}, path)


def test_whatever_is_written_can_be_read(path):
    arrays = {
        "big-endian": np.arange(3, dtype=">f4"),
        "strided": np.arange(600_000).reshape(3, -1).T[::-1],
        "語": np.array(True),
        "": np.zeros((0, 3), np.float16),
    }
    write_arrays(path, arrays, {"words": "語\n"})
    np.testing.assert_equal(safetensors.numpy.load_file(path), arrays)
    found, metadata = read_arrays(path)
    np.testing.assert_equal(found, arrays)
    assert metadata["words"] == "語\n"
    with pytest.raises(ValueError, match="a dtype that safetensors has, got <U1"):
        write_arrays(path, {"words": np.array(["a"])})
    with pytest.raises(ValueError, match="at most 100,000,000 bytes"):
        write_arrays(path, {}, {"words": "a" * 100_000_000})


def test_a_draft_is_private_and_only_a_killed_saves_is_removed(path):
    path.touch(0o600)
    program = (
        "import sys, plait.io.internal as io\nwith io.replacing(sys.argv[1]): input('open\\n')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, path], **pipes) as writer:
        writer.stdout.readline()
        [draft] = set(path.parent.iterdir()) - {path}
        plait.save({}, path)
        assert stat.S_IMODE(draft.stat().st_mode) == 0o600
        writer.kill()
    plait.save({}, other := path.with_name("other"))
    assert set(path.parent.iterdir()) == {path, other}


SHORT_OF_MEMORY = """
import resource, sys, numpy as np, plait
MB = 1 << 20
w = plait.Parameter(np.broadcast_to(np.float32(1), 16 * MB))  # 64 MB
for action, spare in [(plait.save, 8), (plait.load, 8), (plait.load, 76)]:
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare * MB, -1))
    try:
        action({"w": w}, sys.argv[1])
        print("done")
    except MemoryError:
        print("MemoryError")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_saving_needs_no_copy_and_loading_needs_one(path):
    done = subprocess.run([sys.executable, "-c", SHORT_OF_MEMORY, path], capture_output=True)
    assert done.stdout.split() == [b"done", b"MemoryError", b"done"], done.stderr
