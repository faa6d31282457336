"""Each family against `transformers`, in states and in gradients.

PLAIT_ENCODERS may list more of the hub's models to compare, with spaces between them.
"""

import os

import numpy as np
import pytest
from tiny_encoders import MINILM, PIECES, from_the_hub

import plait
from plait.pretrained._families import read_config, stored_name
from plait.pretrained._folder import SETTINGS_FILES, fetch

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
    family, _ = read_config(fetch(name, None, SETTINGS_FILES))
    for own, parameter in encoder.named_parameters():
        wanted = theirs.get_parameter(stored_name(family, own)).grad.numpy()
        wanted = wanted.T if own.startswith("layers.") else wanted
        error = np.abs(gradients[parameter].numpy() - wanted).max()
        errors[own] = error / max(1, np.abs(wanted).max())
    worst = max(errors, key=errors.get)
    print(f"{name}: {errors['states']:.1e} in states, and at most {errors[worst]:.1e} in {worst}")
    assert all(error <= 1e-4 for error in errors.values())


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {"intermediate_size": 20}),
        ("bert", {"intermediate_size": 20, "hidden_act": "gelu_new"}),
        ("distilbert", {"hidden_dim": 20, "activation": "relu"}),
        ("roberta", {"intermediate_size": 20, "type_vocab_size": 1}),
        ("xlm-roberta", {"intermediate_size": 20, "layer_norm_eps": 1e-2}),
    ],
)
def test_a_tiny_model_with_a_head_in_several_files(tmp_path, family, options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(PIECES), **sizes, **options)
    model = transformers.AutoModelForMaskedLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    (tmp_path / "vocab.txt").write_text("\n".join(PIECES))

    real = torch.arange(9) < torch.tensor([[9], [2], [5]])
    ids = torch.randint(5, len(PIECES), real.shape).where(real, config.pad_token_id)
    batch = {"input_ids": ids, "attention_mask": real.long()}
    if family == "bert":
        batch["token_type_ids"] = torch.randint(2, real.shape)
    compare(tmp_path, plait.pretrained.load(tmp_path), batch)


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
