"""Each family against `transformers`, in states, gradients and heads, and on the way back.

PLAIT_ENCODERS may list more of the hub's models to compare, with spaces between them.
"""

import os

import numpy as np
import pytest
from closeness import assert_close
from tiny_encoders import MINILM, PIECES, from_the_hub

import plait
from plait.pretrained._hub.encoders import HEADS, stored_as

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

SENTENCES = [
    "Hi.",
    "The naïve café owner didn't believe that the story was unremarkable.",
    "Prices rose 3.5% in Zürich, and then fell.",
]
REAL = [MINILM, *os.environ.get("PLAIT_ENCODERS", "").split()]


def compare(name, encoder, batch):
    """`batch` is padded, and the encoder gets each of its rows without the padding."""
    theirs = transformers.AutoModel.from_pretrained(name).eval()
    states = theirs(**batch).last_hidden_state
    real = batch["attention_mask"].bool()
    expected = states[real]
    cotangent = np.random.default_rng(0).normal(size=expected.shape).astype(np.float32)
    expected.backward(torch.from_numpy(cotangent))

    inputs = [batch["input_ids"]]
    if encoder.types and "token_type_ids" in batch:
        inputs.append(batch["token_type_ids"])
    with plait.Graph(train=False):
        ours = plait.concat(
            [encoder(*[one[n][kept].tolist() for one in inputs]) for n, kept in enumerate(real)]
        )
        gradients = plait.vjp(ours, cotangent)
    errors = {"states": np.abs(ours.numpy() - expected.detach().numpy()).max()}
    for own, parameter in encoder.named_parameters():
        stored = stored_as(theirs.config.model_type, None, own)
        wanted = theirs.get_parameter(stored.names[0]).grad.numpy()
        wanted = wanted.T if stored.transposed else wanted
        error = np.abs(gradients[parameter].numpy() - wanted).max()
        errors[own] = error / max(1, np.abs(wanted).max())
    worst = max(errors, key=errors.get)
    print(f"{name}: {errors['states']:.1e} in states, and at most {errors[worst]:.1e} in {worst}")
    assert all(error <= 1e-4 for error in errors.values())


FAMILIES = {
    "bert": {"intermediate_size": 20, "hidden_act": "gelu_new"},
    "distilbert": {"hidden_dim": 20, "activation": "relu"},
    "roberta": {"intermediate_size": 20, "type_vocab_size": 1},
    "xlm-roberta": {"intermediate_size": 20, "layer_norm_eps": 1e-2, "tie_word_embeddings": False},
    "mpnet": {"intermediate_size": 20},
    "modernbert": {"intermediate_size": 20, "local_attention": 6, "classifier_pooling": "mean"}
    | {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")},
}


def their_class(kind):
    return getattr(transformers, f"AutoModel{HEADS[kind]}")


def write(folder, family, kind, **options):
    """In several files, and with a tokenizer of word pieces whatever the family."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "num_labels": 3}
    options = sizes | FAMILIES[family] | options
    config = transformers.AutoConfig.for_model(family, vocab_size=len(PIECES), **options)
    model = their_class(kind).from_config(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model.save_pretrained(folder, max_shard_size="30KB")
    transformers.BertTokenizer({piece: n for n, piece in enumerate(PIECES)}).save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in FAMILIES),
        ("modernbert", dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias"], True)),
    ],
)
def test_a_tiny_model_with_a_head_in_several_files(tmp_path, family, options):
    config = write(tmp_path, family, "masked", **options).config
    real = torch.arange(140) < torch.tensor([[140 if family == "mpnet" else 9], [2], [5]])
    ids = torch.randint(5, len(PIECES), real.shape).where(real, config.pad_token_id)
    batch = {"input_ids": ids, "attention_mask": real.long()}
    if family == "bert":
        batch["token_type_ids"] = torch.randint(2, real.shape)
    compare(tmp_path, plait.pretrained.load(tmp_path), batch)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *((family, kind) for family in FAMILIES for kind in ("text", "masked")),
        *((family, "tokens") for family in ("bert", "modernbert")),  # The others' are as BERT's.
    ],
)
def test_a_head_and_the_way_back(tmp_path, family, kind):
    def their_scores(model):
        with torch.no_grad():
            return model(torch.tensor([ids])).logits[0].numpy()

    theirs, text = write(tmp_path, family, kind), "The cat [UNK] [PAD] sat."  # Either may pad.
    model = plait.pretrained.load(tmp_path, head=True)
    ids = model.tokenize(text)
    assert_close(model.classify(text), their_scores(theirs), 1e-4)

    if kind != "masked":
        model = plait.pretrained.load(tmp_path, labels=["no", "yes"])
    with plait.Graph():
        loss = plait.softmax(model.classify(text))[..., 0].sum()
        plait.optim.Adam(model.parameters(), lr=0.01).step(plait.grad(loss))
    plait.pretrained.save(model, tmp_path / "tuned")
    tuned, report = their_class(kind).from_pretrained(tmp_path / "tuned", output_loading_info=True)
    assert set().union(*report.values()) <= {"lm_head.bias"}  # An untied head does not use it.
    assert_close(model.classify(text), their_scores(tuned), 1e-4)
    again = plait.pretrained.load(tmp_path / "tuned", head=True)
    assert np.array_equal(again.classify(text), model.classify(text))
    assert again.labels == ([] if kind == "masked" else list(tuned.config.id2label.values()))


def test_masked_words(tmp_path):
    theirs, model = write(tmp_path, "bert", "masked"), plait.pretrained.load(tmp_path, head=True)
    best = theirs(torch.tensor([[2, 4, 6, 4, 3]])).logits[0, 3].softmax(-1).topk(2)
    pieces, probabilities = zip(*model.fill_mask("[MASK] cat [MASK]", 2)[1], strict=True)
    assert list(pieces) == model.pieces(best.indices)
    assert_close(probabilities, best.values.tolist(), 1e-5)


@pytest.mark.parametrize("name", REAL)
def test_a_real_model_and_its_tokenizer(name):
    encoder, tokenizer = from_the_hub(name), transformers.AutoTokenizer.from_pretrained(name)
    assert list(map(encoder.tokenize, SENTENCES)) == tokenizer(SENTENCES)["input_ids"]
    compare(name, encoder, tokenizer(SENTENCES, padding=True, return_tensors="pt"))

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, add_prefix_space=True)
    for words in map(str.split, SENTENCES):
        expected = tokenizer(words, is_split_into_words=True)
        spans = [range(*expected.word_to_tokens(number)) for number in range(len(words))]
        assert encoder.tokenize_words(words) == (expected["input_ids"], spans)
