"""Each family of decoders against `transformers`, on a checkpoint that it wrote."""

import json

import numpy as np
import pytest
from closeness import assert_close
from tiny_decoders import END, VOCABULARY, write_tokenizer
from tiny_encoders import write_json

import plait

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

IDS = np.random.default_rng(0).integers(256, size=40).tolist()
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
SHORT = {"original_max_position_embeddings": 16, "rope_theta": 100.0}
WINDOWED = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}


def write(folder, family, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"max_position_embeddings": 64, "bos_token_id": END, "eos_token_id": END}
    if family != "gpt2":
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **sizes | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, parameter.ndim == 1 and "bias" not in name, 0.3)
    model.save_pretrained(folder, max_shard_size="40KB")
    write_tokenizer(folder)
    return model


def scores_in_transformers(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model(torch.tensor([IDS])).logits[0].detach().numpy()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {}),
        ("gpt2", {"n_inner": 24, "scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "hidden_act": "gelu"}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
        ("llama", {"rope_parameters": LLAMA3 | SHORT}),
        ("llama", {"rope_parameters": YARN | SHORT}),
        ("llama", {"rope_parameters": YARN | SHORT | {"truncate": False, "beta_fast": 2.0}}),
        ("mistral", {"sliding_window": 6, "rms_norm_eps": 0.01}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", WINDOWED),
        ("qwen3", {"head_dim": 16, "sliding_window": 6}),
    ],
)
def test_scores_greedy_tokens_and_the_way_back(tmp_path, family, options):
    theirs, lm = write(tmp_path, family, **options), plait.pretrained.load(tmp_path)
    with torch.no_grad():
        expected = theirs(torch.tensor([IDS])).logits[0].numpy()
        greedy = theirs.generate(torch.tensor([IDS[:9]]), max_new_tokens=6)[0, 9:].tolist()
    assert_close(lm(IDS), expected, 1e-4)
    assert_close(lm.step(IDS[-1:], lm.step(IDS[:-1])[1])[0], expected[-1], 1e-4)
    assert lm.generate(IDS[:9], max_new_tokens=6) == "".join(
        lm.decode_stream(greedy, after=IDS[:9])
    )

    with plait.Graph():
        plait.optim.SGD(lm.parameters(), lr=0.1).step(plait.grad(-lm.log_probs(IDS).mean()))
    plait.pretrained.save(lm, tmp_path)  # Over the shards that it came from.
    assert np.abs(lm(IDS).numpy() - expected).max() > 0.01
    assert_close(scores_in_transformers(tmp_path), lm(IDS), 1e-4)
    assert np.array_equal(plait.pretrained.load(tmp_path)(IDS), lm(IDS))


def test_the_older_keys_for_rotary_positions(tmp_path):
    write(tmp_path, "llama")
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    older = {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 3.0}}
    write_json(tmp_path / "config.json", config | older)
    assert_close(plait.pretrained.load(tmp_path)(IDS), scores_in_transformers(tmp_path), 1e-4)


def test_a_head_that_differs_from_the_table_is_not_tied(tmp_path):
    write(tmp_path, "llama")
    config = json.loads((tmp_path / "config.json").read_text())
    write_json(tmp_path / "config.json", config | {"tie_word_embeddings": True})
    assert_close(plait.pretrained.load(tmp_path)(IDS), scores_in_transformers(tmp_path), 1e-4)


def test_the_model_s_own_penalty_and_end_tokens(tmp_path):
    theirs, prompt = write(tmp_path, "qwen2"), torch.tensor([IDS])
    ids = theirs.generate(prompt, max_new_tokens=20, repetition_penalty=3.0)[0, 40:].tolist()
    own = {"repetition_penalty": 3.0, "eos_token_id": [END, ids[12]]}
    write_json(tmp_path / "generation_config.json", own)
    lm = plait.pretrained.load(tmp_path)
    assert lm.generate(IDS) == "".join(lm.decode_stream(ids[: ids.index(ids[12])], after=IDS))
    assert lm.generate(IDS) != lm.generate(IDS, repetition_penalty=1)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"top_k": 6, "top_p": 0.8},
    ],
)
def test_sample_has_the_probabilities_of_their_filters(settings):
    class EvenDraws:
        random = iter(np.arange(0.5, 500) / 500).__next__

    scores = torch.tensor(np.random.default_rng(1).normal(size=(1, 12)), dtype=torch.float32)
    drawn = [
        plait.pretrained.sample(scores[0].numpy(), rng=EvenDraws, **settings) for _ in range(500)
    ]
    for key, value in settings.items():
        scores = getattr(transformers, f"{key.title().replace('_', '')}LogitsWarper")(value)(
            None, scores
        )
    assert np.bincount(drawn, minlength=12) / 500 == pytest.approx(scores.softmax(-1)[0], abs=0.003)
