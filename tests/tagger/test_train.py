import json
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from shared_folder import public_data

import plait
from plait import io
from plait.recipes import Tagger
from plait.recipes._tagger import corpus, files, training
from plait.recipes._tagger.model import Network
from plait.recipes._tagger.vocabulary import Vocabulary

PLAIT = [sys.executable, "-m", "plait"]
SMALL = ["--width", "16", "--epochs", "3"]


def accuracy(tagger, model, path):
    return json.loads(tagger("eval", model, path, "--json").stdout)["accuracy"]


def test_it_learns_from_context_and_from_spelling(tagger, toy, model):
    score = json.loads(tagger("eval", model, toy / "dev.conllu", "--json").stdout)
    assert score["accuracy"] == 100 * score["correct"] / score["words"] > 98
    assert score["unknown_words"] > 40
    assert score["unknown_accuracy"] > 95
    assert f"{score['accuracy']:.2f}% of {score['words']}" in (
        tagger("eval", model, toy / "dev.conllu").stdout
    )


def test_it_learns_a_real_language(tagger, tmp_path):
    ud, out = public_data("ud"), tmp_path / "vi.model"
    tagger("train", ud / "vi_vtb-train.conllu", "--out", out, "--width", 32, "--epochs", 2)
    assert accuracy(tagger, out, ud / "vi_vtb-dev.conllu") > 80


def test_the_seed_fixes_every_byte(tagger, toy, tmp_path):
    def trained(seed):
        tagger("train", toy / "train.conllu", "--out", tmp_path / "m", "--seed", seed, *SMALL)
        return (tmp_path / "m").read_bytes()

    assert trained(1) == trained(1) != trained(2)
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_threads_share_one_synchronous_step(toy, monkeypatch):
    monkeypatch.setattr("plait.recipes._tagger.model._DROPOUT", 0)
    monkeypatch.setattr("plait.recipes._tagger.vocabulary._FEATURE_DROPOUT", 0)
    examples = list(corpus.read_examples(toy / "dev.conllu"))

    def losses(threads):
        settings = training.Settings(seed=0, epochs=3, patience=3, batch=30, width=16)
        run = training.Training(examples, examples[:2], settings)
        return [epoch.loss for epoch in run.run(threads, advance=lambda words: None)]

    np.testing.assert_allclose(losses(7), losses(1), rtol=1e-3)  # More threads than sentences.


def test_it_stops_early_and_keeps_the_best_epoch(tagger, toy, tmp_path, monkeypatch):
    accuracies, weights = iter([50, 70, 60, 65, 99]), []

    def evaluate(model, examples):
        weights.append(model.state_dict())
        return SimpleNamespace(accuracy=next(accuracies))

    monkeypatch.setattr(training, "evaluate", evaluate)
    options = ["--out", tmp_path / "m", "--width", 16, "--patience", 2, "--epochs", 50]
    assert "Stopped early" in tagger("train", toy / "train.conllu", *options).stdout
    assert len(weights) == 4
    np.testing.assert_equal(files.load_model(tmp_path / "m")[0].state_dict(), weights[1])
    assert not np.array_equal(weights[1]["head.weight"], weights[3]["head.weight"])


def test_dev_is_what_it_stops_by(tagger, toy, tmp_path):
    dev, out = toy / "dev.conllu", tmp_path / "m"
    said = tagger("train", toy / "train.conllu", "--dev", dev, "--out", out, *SMALL).stdout
    best = max(float(figure) for figure in re.findall(r"accuracy ([\d.]+)%", said))
    assert round(accuracy(tagger, out, dev), 2) == best


def kill_after_an_epoch(command):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if "epoch" in line and "loss" in line)
        process.kill()
    assert process.returncode == -signal.SIGKILL


def test_resuming_after_a_kill_gives_the_same_bytes(tagger, toy, tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    train = ["train", toy / "train.conllu", "--width", "16", "--epochs", "12", "--patience", "12"]
    tagger(*train, "--out", whole)
    kill_after_an_epoch([*PLAIT, "tagger", *train, "--out", resumed])
    assert not resumed.exists()

    refusal = tagger(*train, "--out", resumed, "--seed", 5, status=1)
    assert "expected --seed 0, as before, got 5" in refusal.stderr
    refusal = tagger(*train, "--out", resumed, "--resume", "--dev", toy / "dev.conllu", status=1)
    assert "expected the TRAIN and DEV that it was made from" in refusal.stderr

    assert "Resuming after epoch" in tagger(*train, "--out", resumed).stdout
    assert resumed.read_bytes() == whole.read_bytes()


@pytest.mark.parametrize(("name", "start"), [("c.png", b"\x89PNG"), ("c.svg", b"<?xml")])
def test_the_learning_curve(tagger, toy, tmp_path, name, start):
    pytest.importorskip("matplotlib")
    tagger("train", toy / "dev.conllu", "--out", tmp_path / "m", "--plot", tmp_path / name, *SMALL)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_names_are_not_markup(tagger, toy, tmp_path):
    out = tmp_path / "[bold]:smile:"
    assert str(out) in tagger("train", toy / "dev.conllu", "--out", out, *SMALL).stdout


def word(position=1, form="a", tag="X"):
    return f"{position}\t{form}\t_\t{tag}\t_\t_\t_\t_\t_\t_\n"


def test_untagged_words_are_context_but_add_no_loss():
    words = ["we", "fish", "here"]
    whole = corpus.Example(words, ["PRON", "VERB", "ADV"])
    model = Network(Vocabulary.of([whole]), width=8)

    def loss(tags):
        with plait.Graph(train=False):
            return model.loss([corpus.Example(words, tags)], dropout_rng=None).item()

    parts = loss(["PRON", None, "ADV"]) + loss([None, "VERB", None])
    assert parts == pytest.approx(loss(whole.tags), rel=1e-5)


def test_a_partly_tagged_treebank_is_trained_and_scored_on_its_tags(tagger, tmp_path):
    partly, untagged = word() + word(2, "b", "_") + "\n", word(tag="_") + "\n"
    (path := tmp_path / "train.conllu").write_text(partly * 2 + untagged * 30)
    said = tagger("train", path, "--out", tmp_path / "m", *SMALL).stdout
    assert "left out of the loss: 32." in said
    assert Tagger.load(tmp_path / "m").tags == ["X"]
    score = json.loads(tagger("eval", tmp_path / "m", path, "--json").stdout)
    assert (score["words"], score["untagged_words"], score["accuracy"]) == (2, 32, 100)


BAD_TREEBANKS = {
    "empty": ("", ": expected sentences, got none"),
    "one sentence": (word(), "expected at least two sentences"),
    "untagged": (word(tag="_") + word(2, tag="_"), ": expected tags in the UPOS column"),
    "malformed": (word() + "2 b\n", ", line 2: expected 10 columns"),
    "long word": (word(form="a" * 10_001), ", line 1: expected a word of at most 10,000"),
    "long sentence": ("".join(map(word, range(1, 10_002))), ", line 10001: expected a sentence"),
}


@pytest.mark.parametrize("fault", BAD_TREEBANKS)
def test_a_bad_treebank_gets_a_message_and_the_old_model_stays(tagger, tmp_path, fault):
    text, complaint = BAD_TREEBANKS[fault]
    (path := tmp_path / "bad.conllu").write_text(text)
    (out := tmp_path / "m").write_text("old")
    assert complaint in tagger("train", path, "--out", out, status=1).stderr
    assert out.read_text() == "old"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--out", "missing/m"], "cannot write in its folder"),
        (["--out", "."], "expected the name of an ordinary file"),
        (["--out", "train.conllu"], "expected a name of its own"),
        (["--out", "m", "--plot", "curve.txt"], "expected a name that ends in"),
        (["--out", "m", "--dev", "missing"], "missing: No such file"),
    ],
)
def test_bad_paths_are_refused_before_training(tagger, toy, monkeypatch, options, complaint):
    monkeypatch.chdir(toy)
    result = tagger("train", "train.conllu", *options, status=1)
    assert complaint in result.stderr
    assert "epoch" not in result.stdout


@pytest.mark.parametrize("version", [1, 2])
def test_a_model_file_of_each_version_still_tags(request, version):
    model, _ = files.load_model(
        request.config.rootpath / f"tests/data/tagger-{version}.safetensors"
    )
    words = ["they", "park", "a", "famous", "park", "slowly", "."]
    assert model.tag([words]) == [["PRON", "VERB", "DET", "ADJ", "NOUN", "ADV", "PUNCT"]]


def test_a_checkpoint_of_version_1_still_resumes(request):
    examples = [corpus.Example(["we", "fish"], ["PRON", "VERB"])]
    settings = training.Settings(seed=0, epochs=3, patience=3, batch=2, width=4)
    run = training.Training(examples, examples, settings)
    saved = request.config.rootpath / "tests/data/tagger-checkpoint-1.safetensors"
    files.load_checkpoint(run, saved)
    assert (len(run.history), run.optimizer.steps) == (1, 1)
    assert len(list(run.run(threads=1, advance=lambda words: None))) == 2


def test_other_files_are_not_taken_for_models(tagger, toy, model, tmp_path):
    def complaint(path):
        return tagger("eval", path, toy / "dev.conllu", status=1).stderr

    arrays, metadata = io.read_arrays(model)
    io.write_arrays(tmp_path / "newer", arrays, metadata | {"plait_tagger_model": "3"})
    about = np.frombuffer(arrays["about"].tobytes().replace(b'"bilstm"', b'"novel"'), np.uint8)
    io.write_arrays(tmp_path / "novel", arrays | {"about": about}, metadata)
    assert "expected a bilstm network, got 'novel'" in complaint(tmp_path / "novel")
    io.write_arrays(tmp_path / "other", {"weight": np.zeros(3)})
    (tmp_path / "damaged").write_bytes(model.read_bytes()[:-1] + b"?")
    assert "expected version 1 or 2, got '3'" in complaint(tmp_path / "newer")
    assert "expected a model from `plait tagger train`" in complaint(tmp_path / "other")
    assert "is damaged" in complaint(tmp_path / "damaged")
    assert "expected a whole safetensors file" in complaint(toy / "dev.conllu")
