import json
import shutil

import pytest
from shared_folder import ROOT
from tiny_encoders import write_bert

import plait
from plait.recipes import Tagger

pytest.importorskip("tokenizers")


def test_the_encoder_is_tuned_and_the_models_file_is_complete(toy, tagger, tmp_path):
    folder, out = write_bert(tmp_path / "bert"), tmp_path / "model"
    start = plait.pretrained.load(folder).state_dict()["layers.0.expand.weight"]
    options = ["--width", 16, "--epochs", 12, "--encoder", folder]
    tagger("train", toy / "train.conllu", "--out", out, *options)
    shutil.rmtree(folder)
    assert json.loads(tagger("eval", out, toy / "dev.conllu", "--json").stdout)["accuracy"] > 95
    tuned = plait.io.read_arrays(out)[0]["model.context.encoder.layers.0.expand.weight"]
    assert 0 < abs(tuned - start).max() < 0.1


def test_a_stored_model_tags_sentences_and_words_that_are_too_long_for_its_encoder():
    stored = Tagger.load(ROOT / "tests/data/tagger-encoder-2.safetensors")
    words, tags = ["they", "fish", "the", "duck", "."], ["PRON", "VERB", "DET", "NOUN", "PUNCT"]
    assert [tag for _, tag in stored.tag(words)] == tags
    long = [*words * 20, "ab" * 40, "."]
    assert [word for word, _ in stored.tag(long)] == long


def test_another_architecture_is_refused_before_training(toy, tagger, tmp_path):
    options = ["--out", tmp_path / "model", "--encoder", write_bert(tmp_path, model_type="gpt2")]
    assert "got 'gpt2'" in tagger("train", toy / "train.conllu", *options, status=1).output
