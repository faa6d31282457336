"""What needs no PyTorch. Environments without it have the other API of `tokenizers`."""

import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from closeness import assert_close
from tiny_encoders import MINILM, POSITIONS, WIDTH, from_the_hub, write_bert, write_json

import plait
from plait.io import read_arrays, write_arrays

pytest.importorskip("tokenizers")
TEXTS = ["The cat sat.", "", "Cats, a dog."]


@pytest.fixture
def folder(tmp_path):
    return write_bert(tmp_path)


@pytest.fixture
def encoder(folder):
    return plait.pretrained.load(folder)


def with_modules(folder, pooling, *more):
    kinds = ["Transformer", "Pooling", *more]
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": f"{n}_{kind}" if n else ""}
        for n, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", pooling)
    return plait.pretrained.load(folder)


def test_a_real_model_embeds_without_pytorch():
    """The expected numbers are those of `transformers`, pooled and normalised."""
    from_the_hub(MINILM)
    code = """if True:
        import sys, plait
        encoder = plait.pretrained.load(sys.argv[1])
        vector = encoder.embed("This is an example sentence").numpy()
        assert "torch" not in sys.modules
        print(*vector[:3])
    """
    printed = subprocess.check_output([sys.executable, "-c", code, MINILM], text=True)
    assert_close(np.array(printed.split(), float), [0.0676569, 0.0634959, 0.0487131], 1e-5)


def test_pieces_map_back_to_words(encoder):
    words = ["The", "cats", "\u200b", "sat, a"]
    ids, spans = encoder.tokenize_words(words)
    pieces = encoder.pieces(ids)
    assert (pieces[0], pieces[-1]) == ("[CLS]", "[SEP]")
    by_word = [[pieces[at] for at in span] for span in spans]
    assert by_word == [["the"], ["cat", "##s"], ["[UNK]"], ["sat", ",", "a"]]
    states = encoder(ids).numpy()
    assert_close(encoder.encode_words(words), states[[1, 2, 4, 5]])
    assert_close(encoder.encode_words(words, pool="mean"), [states[s].mean(0) for s in spans])
    assert encoder.encode_words([]).shape == (0, WIDTH)


def test_a_long_text_raises_unless_it_may_be_truncated(encoder):
    fits, words = "cat " * (POSITIONS - 2), ["cat"] + ["cats"] * POSITIONS
    for call in encoder.tokenize, encoder.embed:
        with pytest.raises(ValueError, match=r"at most 24 tokens, got 25.*truncate=True"):
            call(fits + "sat")
        assert_close(call(fits + "sat", truncate=True), call(fits))
    with pytest.raises(ValueError, match="at most 24 tokens"):
        encoder.encode_words(words)
    assert_close(encoder.encode_words(words, truncate=True), encoder.encode_words(words[:11]))


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ({"pooling_mode_cls_token": True}, lambda s: s[0]),
        ({"pooling_mode": "lasttoken"}, lambda s: s[-1]),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda s: s.sum(0) / len(s) ** 0.5),
        ({"pooling_mode": "weightedmean"}, lambda s: np.average(s, 0, range(1, len(s) + 1))),
        ({"pooling_mode": ["mean", "cls"]}, lambda s: [*s.mean(0), *s[0]]),
        (
            {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True},
            lambda s: [*s.max(0), *s.mean(0)],
        ),
    ],
)
def test_embed_pools_as_the_folder_says(folder, pooling, expected):
    encoder = with_modules(folder, pooling)
    assert_close(encoder.embed(TEXTS[0]), expected(encoder(encoder.tokenize(TEXTS[0])).numpy()))


def test_embed_follows_the_prompt_the_limit_and_the_later_modules(folder, encoder):
    weight = np.random.default_rng(0).normal(size=(3, WIDTH)).astype(np.float32)
    write_json(folder / "2_Dense/config.json", {"in_features": 8, "out_features": 3, "bias": False})
    write_arrays(folder / "2_Dense/model.safetensors", {"linear.weight": weight})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 4})
    write_json(
        folder / "config_sentence_transformers.json",
        {"prompts": {"query": "a "}, "default_prompt_name": "query"},
    )
    pooled = with_modules(folder, {"pooling_mode": "mean"}, "Dense", "Normalize")
    expected = np.tanh(weight @ encoder.embed("a cat").numpy())
    assert_close(pooled.embed("cat sat", truncate=True), expected / np.linalg.norm(expected))


def test_embed_takes_a_prompt_by_its_name(folder, encoder):
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "a cat "}})
    pooled = with_modules(folder, {"pooling_mode": "mean"})
    assert_close(pooled.embed("sat", prompt="query"), encoder.embed("a cat sat"))
    assert_close(pooled.embed("sat"), encoder.embed("sat"))
    with pytest.raises(ValueError, match=r"prompts, \['query'\], got 'passage'"):
        pooled.embed("sat", prompt="passage")
    pooled = with_modules(folder, {"pooling_mode": "mean", "include_prompt": False})
    states = encoder(encoder.tokenize("a cat sat"))
    assert_close(pooled.embed("sat", prompt="query"), states[3:].mean(0))


@pytest.mark.parametrize(
    ("name", "content", "kept"),
    [
        ("tokenizer_config.json", {"max_len": 4, "truncation_side": "left"}, "sat a"),
        ("tokenizer_config.json", {"model_max_length": float("inf")}, "the cat sat a"),
        (
            "sentence_bert_config.json",
            {"processing_kwargs": {"text": {"max_length": 4}}},
            "the cat",
        ),
        ("sentence_bert_config.json", {"tokenizer_args": {"model_max_length": 3}}, "the"),
        ("sentence_distilbert_config.json", {"max_seq_length": 4}, "the cat"),
    ],
)
def test_embed_keeps_the_tokens_that_the_folder_says(folder, encoder, name, content, kept):
    write_json(folder / name, content)
    pooled = with_modules(folder, {"pooling_mode": "mean"})
    assert_close(pooled.embed("the cat sat a", truncate=True), encoder.embed(kept))


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("config_sentence_transformers.json", {"truncate_dim": 0}, "truncate_dim to be"),
        ("config_sentence_transformers.json", {"prompts": ["a"]}, "prompts to be a dict"),
        ("config_sentence_transformers.json", {"default_prompt_name": "a"}, "default_prompt_name"),
        ("config_sentence_transformers.json", {"model_type": "CrossEncoder"}, "a CrossEncoder"),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length = 8"),
        ("sentence_bert_config.json", {"model_args": {"variant": "a"}}, "model_kwargs variant"),
        ("sentence_bert_config.json", {"config_args": {"is_decoder": True}}, "is_decoder"),
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "tokenizer_class"),
        ("tokenizer_config.json", {"split_special_tokens": True}, "split_special_tokens"),
        ("tokenizer_config.json", {"truncation_side": "both"}, "truncation_side"),
        ("tokenizer_config.json", {"cls_token": 2}, "cls_token to be a token"),
        ("added_tokens.json", {"zebra": "9"}, "zebra to be a whole number"),
        ("adapter_config.json", {}, "an adapter"),
    ],
)
def test_a_key_that_cannot_be_followed_is_named(folder, name, content, complaint):
    write_json(folder / name, content)
    with pytest.raises(ValueError, match=complaint):
        with_modules(folder, {"pooling_mode": "mean"}).embed("cat")


def test_a_classifier_is_no_embedder(tmp_path):
    write_bert(tmp_path, architectures=["BertForSequenceClassification"])
    with pytest.raises(ValueError, match=r"BertForSequenceClassification.*head=True"):
        plait.pretrained.load(tmp_path).embed("cat")


def test_only_the_shards_of_the_index_are_read(folder, encoder):
    arrays, _ = read_arrays(folder / "model.safetensors")
    (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    write_arrays(folder / "model-00002-of-00002.safetensors", {n: -a for n, a in arrays.items()})
    index = folder / "model.safetensors.index.json"
    write_json(index, {"weight_map": dict.fromkeys(arrays, "model-00001-of-00001.safetensors")})
    assert_close(plait.pretrained.load(folder).embed("cat"), encoder.embed("cat"))
    write_json(index, {"weight_map": dict.fromkeys(arrays, "../model.safetensors")})
    with pytest.raises(ValueError, match="a file in the model's folder"):
        plait.pretrained.load(folder)


def test_a_new_head_trains_over_narrow_weights(folder):
    model = plait.pretrained.load(folder, weights="int8", labels=["no", "yes"])
    optimizer = plait.optim.Adam(model.head.parameters(), lr=0.1)
    for _ in range(10):
        with plait.Graph(train=False):
            optimizer.step(plait.grad(plait.cross_entropy(model.classify("cat", "sat"), 1)))
    assert plait.softmax(model.classify("cat", "sat"))[1].item() > 0.9
    assert not model.tokens.weight.requires_grad
    twin = pickle.loads(pickle.dumps(model))
    assert np.array_equal(twin.classify("cat"), model.classify("cat"))


def test_entities_are_whole_words_at_their_characters(folder, monkeypatch):
    labels = ["O", "B-PER", "I-PER", "S-LOC"]
    model = plait.pretrained.load(folder, head="tokens", labels=labels)
    text = " Cats  Sat, the cat. a a"  # [CLS] cat ##s sat , the cat . a a [SEP]
    chosen = np.eye(4)[[1, 1, 0, 2, 0, 2, 1, 0, 3, 3, 2]]
    monkeypatch.setattr(type(model), "classify", lambda *_: plait.tensor(50 * chosen))
    assert model.entities(text) == [
        ("PER", "Cats  Sat", 1, 10, 1),
        ("PER", "the", 12, 15, 1),
        ("PER", "cat", 16, 19, 1),
        ("LOC", "a", 21, 22, 1),
        ("LOC", "a", 23, 24, 1),
    ]


def test_an_unknown_module_refuses_only_embed(folder):
    encoder = with_modules(folder, {"pooling_mode": "mean"}, "LSTM")
    assert encoder(encoder.tokenize("cat")).shape == (3, WIDTH)
    with pytest.raises(ValueError, match="a LSTM module"):
        encoder.embed("cat")


def test_it_fine_tunes_freezes_saves_and_pickles(folder, encoder):
    before = encoder.state_dict()
    encoder.tokens.freeze()
    optimizer = plait.distribute(plait.optim.Adam(encoder.parameters(), lr=0.01))
    with plait.Graph():
        optimizer.step(plait.grad(plait.add_n([encoder.embed(text)[0] for text in TEXTS])))
    same = {name for name, now in encoder.state_dict().items() if (now == before[name]).all()}
    assert same - {"layers.0.attention.key.bias"} == {"tokens.weight"}

    plait.save(encoder, folder / "tuned.safetensors")
    fresh = plait.pretrained.Encoder(json.loads(json.dumps(encoder.settings)))
    plait.load(fresh, folder / "tuned.safetensors")
    for twin in fresh, pickle.loads(pickle.dumps(encoder)), copy.deepcopy(encoder):
        assert_close(twin.embed(TEXTS[0]), encoder.embed(TEXTS[0]))


def test_texts_batch_on_threads(encoder):
    vectors = plait.map(lambda text: encoder.embed(text).numpy(), TEXTS * 9, batch=5, threads=3)
    assert_close(vectors, [encoder.embed(text).numpy() for text in TEXTS] * 9)


def test_older_names_half_precision_and_windows_files_load(folder, encoder):
    arrays, _ = read_arrays(folder / "model.safetensors")
    old = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): array
        for name, array in arrays.items()
    }
    write_arrays(folder / "model.safetensors", {n: a.astype(np.float16) for n, a in old.items()})
    for path in folder / "config.json", folder / "vocab.txt":
        path.write_text(path.read_text(), encoding="utf-8-sig")
        path.write_bytes(path.read_bytes().replace(b"\n", b" \r\n"))
    assert_close(plait.pretrained.load(folder).embed(TEXTS[0]), encoder.embed(TEXTS[0]), 5e-3)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model_type": "t5"}, "model_type to be one of bert, .*, qwen3, got 't5'"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "got auto_map"),
        ({"position_embedding_type": "relative_key"}, "'relative_key'"),
        ({"is_decoder": True}, "got is_decoder"),
        ({"hidden_act": "mish"}, "hidden_act to be one of"),
        ({"hidden_size": "8"}, "hidden_size to be a whole number"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers to be a whole number from 1 to"),
        ({"num_hidden_layers": 2}, "expected the weights encoder.layer.1"),
        ({"vocab_size": 2 * 10**9}, r"floats of shape \(2000000000, 8\)"),
        ({"num_attention_heads": 3}, "num_attention_heads to be a divisor of 8"),
        ({"intermediate_size": 16}, r"floats of shape \(16, 8\)"),
    ],
)
def test_other_models_are_refused_by_name(tmp_path, changes, complaint):
    with pytest.raises(ValueError, match=complaint):
        plait.pretrained.load(write_bert(tmp_path, **changes))


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("config.json", None, "expected a config.json"),
        ("config.json", "{", "expected JSON in"),
        ("vocab.txt", None, "expected a tokenizer.json"),
        ("vocab.txt", "", "unk_token to be a piece of the vocabulary"),
        ("tokenizer.json", "{}", "expected a valid tokenizer.json"),
        ("modules.json", "[1]", "a type and a path"),
        ("model.safetensors", None, "pytorch_model.bin can run code"),
        ("model.safetensors", "version https://git-lfs", "a whole safetensors file"),
    ],
)
def test_missing_and_damaged_files(folder, name, content, complaint):
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises((ValueError, FileNotFoundError), match=complaint):
        plait.pretrained.load(folder)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"head": True}, r"a checkpoint with a head .* labels=\[...\] makes a new head"),
        ({"head": "words"}, "got 'words'"),
        ({"labels": "ab"}, "a list of labels"),
        ({"labels": ["a", "a"]}, "distinct strings"),
        ({"head": True, "labels": ["a"]}, "got both"),
    ],
)
def test_a_head_that_cannot_be_had(folder, options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        plait.pretrained.load(folder, **options)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda encoder: encoder("cat"), "expected ids, got text"),
        (lambda encoder: encoder([[2, 3], [2, 3]]), "the ids of one text"),
        (lambda encoder: encoder([2] * 25), "at most 24 tokens"),
        (lambda encoder: encoder([2, 5, 3], [1]), "a type for each of 3 ids"),
        (lambda encoder: encoder.embed("cut \ud83d"), "lone surrogate"),
        (lambda encoder: encoder.classify("cat"), "head=True"),
        (lambda encoder: encoder.tokenize_pair("cat " * 11, "cat " * 11), "at most 24 tokens"),
        (lambda encoder: encoder.embed(TEXTS), "one string"),
        (lambda encoder: encoder.encode_words("the cat"), "a list of words"),
        (lambda encoder: encoder.encode_words(["cat"], pool="last"), "got 'last'"),
        (lambda encoder: encoder.pieces([1000]), "an id of the vocabulary"),
        (lambda encoder: plait.pretrained.load("./absent"), "a model's folder"),
    ],
)
def test_mistakes(encoder, call, complaint):
    with pytest.raises((TypeError, ValueError, IndexError, OSError), match=complaint):
        call(encoder)
