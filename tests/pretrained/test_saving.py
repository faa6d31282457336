"""`plait.pretrained.save` and the folder that it writes in. test_families.py has its readers."""

import itertools
import os
from pathlib import Path

import numpy as np
import pytest
from concurrency import in_threads
from tiny_decoders import write_llama
from tiny_encoders import WIDTH, write_bert, write_json

import plait
from plait.io import write_arrays
from plait.pretrained import Encoder, load, save

pytest.importorskip("tokenizers")


@pytest.fixture
def embedder(tmp_path):
    folder = write_bert(tmp_path / "embedder")
    kinds = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense"}
    write_json(folder / "modules.json", [{"type": t, "path": path} for t, path in kinds.items()])
    write_json(folder / "1_Pooling/config.json", {"pooling_mode": "max"})
    write_json(folder / "2_Dense/config.json", {"in_features": 8, "out_features": 3, "bias": False})
    write_arrays(folder / "2_Dense/model.safetensors", {"linear.weight": np.eye(3, WIDTH)})
    return load(folder)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_pooling_and_its_weights_come_back(tmp_path, embedder):
    embedder.dense[0].weight.assign(np.ones((WIDTH, 3)))
    save(embedder, tmp_path / "new/folder")
    assert np.array_equal(load(tmp_path / "new/folder").embed("cat"), embedder.embed("cat"))


def test_it_replaces_another_model_and_leaves_other_files(tmp_path, embedder):
    folder, lm = tmp_path / "embedder", load(write_llama(tmp_path / "llama"))
    (mine := folder / "model-best.safetensors").write_text("Mine")
    (abandoned := folder / ".plait-0/new").mkdir(parents=True)
    os.utime(abandoned, (0, 0))
    save(lm, folder)
    assert np.array_equal(load(folder)([1, 2]), lm([1, 2]))
    assert mine.read_text() == "Mine"
    assert not (folder / "modules.json").exists() and not list(folder.glob(".*"))


def test_several_may_save_one_model_at_once(tmp_path, embedder):
    in_threads(3, lambda _: save(embedder, tmp_path / "new"))
    assert np.array_equal(load(tmp_path / "new").embed("cat"), embedder.embed("cat"))


def test_at_no_moment_is_a_folder_a_mix_and_a_failure_undoes_all(tmp_path, embedder, monkeypatch):
    folder, rename = write_llama(tmp_path / "llama"), Path.replace
    before = contents(folder)

    def failing(source, target):
        if next(renames) == fatal:
            mine = {path: path.read_bytes() for path in before if path.exists()}
            assert mine == before or not (folder / "config.json").exists()
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", failing)
    for fatal in itertools.count():  # noqa: B007
        renames = itertools.count()
        try:
            save(embedder, folder)
            break
        except KeyboardInterrupt:
            assert contents(folder) == before
    assert fatal > 10 and np.array_equal(load(folder).embed("cat"), embedder.embed("cat"))


def test_a_later_save_renames_only_the_weights(tmp_path, embedder):
    save(embedder, folder := tmp_path / "saved")
    first = {path: path.stat().st_ino for path in contents(folder)}
    embedder.norm.bias.assign(np.zeros(WIDTH))
    save(embedder, folder)
    assert [path.name for path in first if path.stat().st_ino != first[path]] == [
        "model.safetensors"
    ]


def test_what_could_not_be_read_back_is_refused(tmp_path, embedder):
    with pytest.raises(ValueError, match=r"plait\.pretrained\.save\(model, folder\)"):
        plait.save(embedder, tmp_path / "embedder/model.safetensors")
    with pytest.raises(TypeError, match=r"a model from plait\.pretrained\.load"):
        save(plait.nn.Linear(2, 2), tmp_path / "new")
    with pytest.raises(ValueError, match="older settings"):
        save(Encoder(embedder.settings | {"files": {}}), tmp_path / "new")
    write_json(tmp_path / "config.json", {"learning_rate": 0.1})
    with pytest.raises(FileExistsError, match="of something else"):
        save(embedder, tmp_path)
    embedder.adapter = plait.nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"a change at adapter\.bias"):
        save(embedder, tmp_path / "new")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "embedder"]
