"""The race runs from a clone alone. These check its plumbing, and never a speed."""

import importlib
import inspect
import json
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
from concurrency import on_linux
from shared_folder import ROOT, public_data
from tiny_decoders import write_llama

import plait
from plait import nn, optim

SPEED = ROOT / "benchmarks/speed"

pytestmark = on_linux


def run(script, *arguments):
    command = [sys.executable, "-B", SPEED / script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_plait_races_another_plait_on_random_text():
    tiny = ["--batches", 2, "--examples", 2, "--rounds", 1, "--seconds", 0]
    done = run("race.py", "--baseline", sys.executable, "--models", "char_tagger", *tiny)
    assert done.returncode == 0, done.stderr
    titles, _, row, _, summary = done.stdout.splitlines()
    assert "| baseline | plait | x baseline |" in titles
    assert row.startswith("| char_tagger, batch 2 |") and row.endswith("| same |")
    assert summary.endswith("Trained on random text.")


def test_the_race_has_a_column_for_bfloat16():
    tiny = ["--batches", 2, "--examples", 2, "--rounds", 1, "--seconds", 0]
    done = run("race.py", "--bfloat16", "--models", "tagger", *tiny)
    assert done.returncode == 0, done.stderr
    assert "| plait | plait bfloat16 | plait bfloat16 x float32 |" in done.stdout


def test_a_lap_of_decoding(tmp_path):
    pytest.importorskip("tokenizers")
    model, treebank = write_llama(tmp_path, max_position_embeddings=512), tmp_path / "a.conllu"
    treebank.write_text("# text = The cat sat.\n" * 100)
    options = ["--workloads", "one", "--passes", 1, "--treebank", treebank, "--windows", 1]
    done = run("../decoders/lap.py", "plait", "int8", "--model", model, *options)
    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout)
    assert figures["one"] > 0 and 100 < figures["perplexity"] < 2000  # It guesses among 272.


def test_the_tuning_benchmark_runs(tmp_path):
    pytest.importorskip("tokenizers")
    model = write_llama(tmp_path)
    options = ["--model", model, "--sides", "plait", "--passes", 1, "--length", 100]
    done = run("../decoders/tuning.py", *options)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"(?m)^(\w+): plait", done.stdout) == ["long", "whole", "adapters", "grpo"]


def test_a_lap_reads_a_data_folder(tmp_path):
    for folder in ("sst", "wikiner"):
        (tmp_path / folder).mkdir()
    (tmp_path / "sst/train.txt").write_text("(3 (2 It) (4 works))\n" * 2)
    assert (
        "expected wikiner/sample.txt" in run("lap.py", "plait", "tree", "--data", tmp_path).stderr
    )
    (tmp_path / "wikiner/sample.txt").touch()
    done = run("lap.py", "plait", "tree", "--data", tmp_path, "--batch", 1)
    # Three nodes, each of which starts out undecided among five labels: 3 log 5.
    assert json.loads(done.stdout)["first_loss"] == pytest.approx(4.83, rel=0.02)


@pytest.mark.parametrize("corpus", ["trees", "tagged"])
def test_the_random_text_is_the_size_of_the_public_data(corpus):
    read = runpy.run_path(SPEED / "corpora.py")[corpus]
    real, made = read(public_data("sst").parent), read(None)
    assert len(made.examples) == len(real.examples)
    assert made.words == pytest.approx(real.words, rel=0.05)


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/sweep")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return importlib.import_module("rows").ROWS, importlib.import_module("sides")


def test_the_sweep_has_a_row_for_every_operation_layer_and_optimizer(sweep):
    def kinds_of(base, module):
        named = ((name, getattr(module, name)) for name in module.__all__)
        return {name for name, kind in named if inspect.isclass(kind) and base in kind.__mro__[1:]}

    public = {*plait.ops.__all__, *kinds_of(nn.Module, nn), *kinds_of(optim.Optimizer, optim)}
    called = re.findall(r"(\w+)\(", " ".join(row.name for row in sweep[0]))
    assert public - set(called) == set(), "add them to benchmarks/sweep/rows.py"


def test_the_two_sides_of_the_sweep_compute_the_same(sweep):
    pytest.importorskip("torch")
    rows, sides = sweep
    for row in rows:
        if row.our_layer.startswith("optim."):
            continue
        given = list(sides.examples_of(row, [6], 9)), 9, "eager"
        got, expected = (side(row, *given)().numpy() for side in (sides.Plait, sides.Torch))
        assert got.size == expected.size, row.name
        if row.comparable:
            np.testing.assert_allclose(got, expected, 1e-4, 1e-5, err_msg=row.name)
