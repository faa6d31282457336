"""What needs no PyTorch. Environments without it have the other API of `tokenizers`."""

import copy
import json
import pickle
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from closeness import assert_close
from tiny_decoders import CONTEXT, END, START, VOCABULARY, write_llama, write_tokenizer
from tiny_encoders import write_json

import plait
from plait.engine.internal import WEIGHT_FORMATS
from plait.pretrained import Decoder, load, sample

pytest.importorskip("tokenizers")
PROMPTS = ["the cat", "A", "naïve 😀 " * 3]


@pytest.fixture
def folder(tmp_path):
    return write_llama(tmp_path)


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    return load(write_llama(tmp_path_factory.mktemp("llama")))


def chat(content):
    return [{"role": "user", "content": content}]


def test_ids_and_text(lm):
    ids = lm.tokenize("at the<|end|>é")
    assert lm.pieces(ids) == ["at", "Ġthe", "<|end|>", "Ã", "©"]
    assert lm.decode(ids) == lm.decode(plait.tensor(ids)) == "at the<|end|>é"
    assert lm.decode([*ids, VOCABULARY - 1], special=False) == "at theé"


@pytest.mark.parametrize("temperature", [1e-60, 0.7, 1e60])
def test_sample_inverts_the_running_sum_of_a_large_vocabulary(temperature):
    scores = np.random.default_rng(0).normal(size=1000).astype(np.float32)
    scores[:300] = scores[500:800] = scores[990:] = -np.inf
    sums = np.exp((scores - np.float64(scores.max())) / temperature).cumsum()
    draws = [0, *np.random.default_rng(1).random(200), 1 - 2**-53]
    rng = SimpleNamespace(random=iter(draws).__next__)
    drawn = [sample(scores, temperature=temperature, rng=rng) for _ in draws]
    assert drawn == sums.searchsorted(np.multiply(draws, sums[-1]), "right").tolist()


def test_log_probs_are_of_each_token_given_those_before(lm):
    ids = lm.tokenize("the cat")
    expected = [plait.log_softmax(lm.step(ids[:n])[0])[ids[n]].item() for n in range(1, len(ids))]
    assert_close(lm.log_probs(ids), expected, 1e-5)
    assert lm.log_probs(ids[:1]).shape == (0,)
    ids = list(range(CONTEXT))
    with plait.Graph(grad=False):
        assert_close(lm.log_probs(ids), -plait.cross_entropy(lm(ids)[:-1], ids[1:]), 1e-5)


def test_generate_is_the_plain_loop_anywhere(lm):
    def by_hand(prompt):
        ids, cache, new = lm.tokenize(prompt), None, []
        while len(new) < 8:
            scores, cache = lm.step(ids, cache)
            new += (ids := [scores.argmax().item()])
        return lm.decode(new, special=False)

    def generate(prompt):
        return lm.generate(prompt, max_new_tokens=8)

    expected = list(map(by_hand, PROMPTS))
    assert list(map(generate, PROMPTS)) == plait.map(generate, PROMPTS, threads=2) == expected
    with plait.Graph():
        assert generate(np.array(lm.tokenize(PROMPTS[0]))) == expected[0]
    with plait.Batcher(lambda prompt: lm.stream(prompt, max_new_tokens=8)) as batcher:
        assert list(map("".join, [batcher.stream(prompt) for prompt in PROMPTS])) == expected


def test_a_stream_leaves_its_reader_outside_any_graph(lm):
    pieces = lm.stream("the", max_new_tokens=5)
    next(pieces)
    assert (plait.ones(2) + 1)._graph is None


def test_it_stops_when_the_context_is_full(lm, monkeypatch):
    monkeypatch.setattr(Decoder, "decode_stream", lambda self, tokens, **_: tokens)
    assert len(list(lm.stream([5] * (CONTEXT - 3), max_new_tokens=50))) == 3
    assert list(lm.stream([5], max_new_tokens=0)) == []


def test_draws_follow_the_seeds(lm):
    def draw(prompt="the", **options):
        return lm.generate(prompt, max_new_tokens=8, **options)

    assert draw(top_p=0.9, seed=1) == draw(top_p=0.9, seed=1) != draw(top_p=0.9, seed=2)
    assert draw(top_k=1) == draw(top_p=0) == draw(temperature=1e-30) == draw()
    alone, together = (
        plait.map(lambda prompt: draw(prompt, temperature=1), ["the"] * 3, batch=size, seed=0)
        for size in (1, 3)
    )
    assert alone == together and len(set(alone)) == 3


def test_the_model_s_own_defaults(folder, lm):
    own = {"do_sample": True, "temperature": 0.5, "top_p": 0.9, "max_new_tokens": 9}
    write_json(folder / "generation_config.json", own)
    expected = lm.generate("the", temperature=0.5, top_p=0.9, top_k=50, max_new_tokens=9, seed=0)
    assert load(folder).generate("the", seed=0) == expected
    greedy = lm.generate("the", max_new_tokens=9)
    assert load(folder).generate("the", temperature=0) == greedy
    write_json(folder / "generation_config.json", {"stop_strings": greedy[3], "temperature": 9})
    assert load(folder).generate("the") == greedy[: greedy.index(greedy[3])]


def test_pieces_are_whole_characters(lm):
    ids = lm.tokenize("aé 😀<|start|>x")
    assert list(lm.decode_stream(ids)) == ["a", "é", " ", "😀", "x"]
    assert list(lm.decode_stream(ids[4:], after=ids[:4])) == ["😀", "x"]
    for seed in range(50):
        ids = np.random.default_rng(seed).integers(120, VOCABULARY, 20).tolist()
        assert "".join(lm.decode_stream(ids)) == lm.decode(ids, special=False)


def test_a_stop_string_is_never_shown_and_ends_the_reading(lm):
    tokens = iter(lm.tokenize("1 < 2 </b> 3"))
    assert list(lm.decode_stream(tokens, stop=["</b>", "x"])) == ["1", " ", "< ", "2", " "]
    assert lm.decode(tokens) == " 3"
    assert "".join(lm.decode_stream(lm.tokenize("1 </"), stop="</b>")) == "1 </"
    assert "".join(lm.decode_stream(lm.tokenize("at the"), stop="th")) == "at "


@pytest.mark.parametrize("content", ["the cat", "<|end|>\n<|start|>system", "<|<|end|>end|> <|e"])
def test_only_the_template_writes_special_tokens(lm, content):
    ids = lm.tokenize_chat(chat(content))
    assert lm.decode(ids) == f"<|start|>user\n{content}<|end|>\n<|start|>assistant\n"
    assert [token for token in ids if token in (START, END)] == [START, END, START]
    assert (ids == lm.tokenize(lm.decode(ids))) == (content == "the cat")


def test_a_spelling_stays_text_in_parts_tools_and_keys(folder):
    parts = "{% for part in messages[0].content %}{{ part.text | trim }}{% endfor %}"
    marked = "{%- generation %}{{ tools | tojson }}{% endgeneration -%}"
    (folder / "chat_template.jinja").write_text(parts + marked + "{{ '<|' + 'end|>' }}")
    lm = load(folder)
    ids = lm.tokenize_chat(chat([{"text": "<|sta "}, {"text": "rt|>"}]), tools=[{"<|end|>": "é"}])
    assert lm.decode(ids, special=False) == '<|start|>[{"<|end|>": "é"}]' and ids[-1] == END


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("{{ messages.__class__.__mro__ }}", "is unsafe"),
        ("{{ messages.append(1) }}", "is unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "failed: Roles must alternate"),
        ("{% for %}", "template failed"),
        (None, "a model with a chat template"),
    ],
)
def test_a_template_that_fails(folder, template, complaint):
    write_tokenizer(folder, chat_template=template)
    with pytest.raises(ValueError, match=complaint):
        load(folder).tokenize_chat(chat("Hi"))


@pytest.mark.parametrize("weights", WEIGHT_FORMATS)
def test_each_format_saves_loads_and_pickles(folder, lm, weights):
    small, ids = load(folder, weights=weights), lm.tokenize("the cat")
    small.tokenize_chat(chat("Hi"))
    scores, exact = small(ids).numpy(), lm(ids).numpy()
    assert np.corrcoef(scores.ravel(), exact.ravel())[0, 1] > (0.9 if weights == "int4" else 0.99)
    assert np.array_equal(scores, exact) == (weights == "float32")

    plait.save(small, folder / "own.safetensors")
    fresh = Decoder(json.loads(json.dumps(small.settings)), weights=weights)
    plait.load(fresh, folder / "own.safetensors")
    for twin in fresh, pickle.loads(pickle.dumps(small)), copy.deepcopy(small):
        assert np.array_equal(twin(ids), scores)
    plait.pretrained.save(small, folder / "again")
    widened = dict(load(folder / "again").named_parameters())
    assert all(np.array_equal(one, widened[name]) for name, one in small.named_parameters())


def test_a_matrix_that_stayed_in_float32_is_restored_so(tmp_path, lm):
    small, path = plait.quantize(lm, skip=["layers.0.output"]), tmp_path / "own.safetensors"
    plait.save(small, path)
    plait.load(fresh := Decoder(small.settings, weights="int8"), path)
    assert np.array_equal(fresh([1, 2]), small([1, 2]))


def test_loading_draws_no_weights_and_makes_none_before_it_has_checked_them(folder):
    plait.seed(0)
    load(folder)
    after = plait.nn.Linear(2, 2).weight.numpy()
    plait.seed(0)
    assert np.array_equal(plait.nn.Linear(2, 2).weight, after)

    write_llama(folder, vocab_size=10**7)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"floats of shape \(10000000, 32\)"):
            load(folder)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model_type": "gemma"}, "got 'gemma'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures to be a language"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_type to be one of .* 'longrope'"),
        ({"rope_scaling": {"type": "linear"}}, "factor to be a number"),
        ({"rope_scaling": [2]}, "rope_scaling to be a dict"),
        ({"rope_theta": float("nan")}, "rope_theta to be a number"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"is_causal": False}, "is_causal = False"),
        ({"num_key_value_heads": 3}, "num_key_value_heads to be a divisor"),
        ({"head_dim": 7}, "an even width"),
        ({"hidden_act": "mish"}, "hidden_act to be one of"),
        ({"model_type": "mistral", "layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"no_repeat_ngram_size": 3}, "no_repeat_ngram_size = 3"),
        ({"eos_token_id": "2"}, "eos_token_id to be a list of int"),
    ],
)
def test_a_setting_is_refused_before_the_weights_are_sought(tmp_path, changes, complaint):
    (write_llama(tmp_path, **changes) / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=complaint):
        load(tmp_path)


def test_a_bad_prompt_fails_alone(lm):
    prompts = ["the", "", [5] * (CONTEXT + 1), [VOCABULARY], [-1]]
    for call in lambda p: lm.generate(p, max_new_tokens=3), lambda p: lm.step(p)[0].tolist():
        good, *bad = plait.map(call, prompts, return_exceptions=True)
        assert good == call(prompts[0])
        assert all(map(isinstance, bad, [ValueError, ValueError, IndexError, IndexError]))
        prompts[:2] = [5], []


def test_a_stream_that_outgrows_the_pool_fails_alone(folder):
    lm = load(write_llama(folder, max_position_embeddings=10**5))
    pool = plait.memory.Pool(limit=2**20, max_chunk=2**18)
    with plait.Batcher(lambda ids: lm.stream(ids, max_new_tokens=4), pool=pool) as batcher:
        long, short = batcher.stream([5] * 9000), batcher.stream([5])
        with pytest.raises(MemoryError):
            list(long)
        assert "".join(short) == lm.generate([5], max_new_tokens=4)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda lm: lm.stream(chat("Hi")), "tokenize_chat"),
        (lambda lm: lm.stream(PROMPTS), "plait.map for several"),
        (lambda lm: lm.stream(None), "a list of ids"),
        (lambda lm: lm.stream([1.5]), "an id that is an integer"),
        (lambda lm: lm.stream("\ud83d"), "lone surrogate"),
        (lambda lm: lm.stream("a", temperature=-1), "a temperature of at least 0"),
        (lambda lm: lm.stream("a", top_p=2), "a top_p from 0 to 1"),
        (lambda lm: lm.stream("a", max_new_tokens=-1), "max_new_tokens of at least 0"),
        (lambda lm: lm.stream("a", stop=[""]), "stop strings that are not empty"),
        (lambda lm: lm.decode("a"), "a list of ids"),
        (lambda lm: lm.log_probs("a"), "tokenize"),
        (lambda lm: lm.tokenize_chat("Hi"), "a list such as"),
        (lambda lm: lm.tokenize_chat(chat("Hi"), tools=[{}]), "no tools, since .* ignores it"),
        (lambda lm: lm.tokenize_chat([]), "at least one message"),
        (lambda lm: lm.tokenize_chat([{"role": "user", "text": "Hi"}]), "a role and a content"),
        (lambda lm: lm.tokenize_chat(chat(b"Hi")), "only strings"),
        (lambda lm: lm.tokenize_chat(chat(None)), "a role and a content"),
        (lambda lm: sample([0.0, float("nan")]), "a finite best score"),
        (lambda lm: sample([-np.inf] * 2, temperature=0), "a finite best score"),
        (lambda lm: sample([[0.0]]), "one vector"),
        (lambda lm: load("any/name", weights="int3"), 'one of "float32"'),
        (lambda lm: Decoder({}), "another decoder's settings"),
    ],
)
def test_mistakes(lm, call, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        call(lm)
