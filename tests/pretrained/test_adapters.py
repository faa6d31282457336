"""Low-rank adapters and `log_probs`, alone and against PEFT."""

import copy
import json
import pickle

import numpy as np
import pytest
from closeness import assert_close
from shared_folder import ROOT
from tiny_decoders import END, VOCABULARY, write_llama, write_tokenizer

import plait
from plait import nn

pytest.importorskip("tokenizers")

IDS = np.random.default_rng(0).integers(256, size=90).tolist()
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def lm(folder):
    return plait.pretrained.load(folder)


def trained(model):
    return {name: one for name, one in model.named_parameters() if one.requires_grad}


def tuned(model, seed=0, **options):
    """Its adapters are not zero."""
    adapted, numbers = (
        plait.adapt(model, **{"rank": 3, "alpha": 5} | options),
        np.random.default_rng(seed),
    )
    for parameter in trained(adapted).values():
        parameter.assign(numbers.normal(0, 0.2, parameter.shape))
    return adapted


def gradients_of(loss):
    with plait.Graph():
        return dict(plait.grad(loss()).items())


def assert_same_gradients(found, wanted):
    assert found.keys() == wanted.keys()
    for parameter, gradient in wanted.items():
        assert_close(found[parameter], gradient, 1e-3)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("adapters", [False, True])
def test_log_probs_are_those_of_the_whole_scores(tmp_path, tied, adapters):
    lm = plait.pretrained.load(write_llama(tmp_path))
    lm.head = None if tied else lm.head
    lm = tuned(lm) if adapters else lm
    texts = [IDS[at : at + 80] for at in range(8)]  # Their rows fill more than one chunk.
    mask = np.arange(80) % 3 == 1

    def plain(ids):
        return -plait.cross_entropy(lm(ids[:-1]) / 0.7, ids[1:])

    for options, rows in [
        ({}, slice(None)),
        ({"start": 9}, slice(8, None)),
        ({"mask": mask}, np.flatnonzero(mask) - 1),
    ]:
        ours = lambda: plait.concat([lm.log_probs(t, temperature=0.7, **options) for t in texts])  # noqa: B023, E731
        theirs = lambda: plait.concat([plain(ids)[rows] for ids in texts])  # noqa: B023, E731
        assert_close(ours(), theirs(), 1e-4)
        assert_same_gradients(
            *(gradients_of(lambda f=f: plait.sin(f()).mean()) for f in (ours, theirs))
        )


@pytest.mark.parametrize(
    "options",
    [
        {"start": 0},
        {"start": 5},
        {"mask": [0, 1]},
        {"mask": [0, 2, 1, 1]},
        {"mask": [1] * 4},
        {"temperature": 0},
    ],
)
def test_log_probs_refuses_bad_options(lm, options):
    with pytest.raises(ValueError, match=f"log_probs.*{next(iter(options))}"):
        lm.log_probs(IDS[:4], **options)


def test_log_probs_checks_the_last_id_and_may_score_nothing(lm):
    assert lm.log_probs(IDS[:4], start=4).shape == lm.log_probs(IDS[:1]).shape == (0,)
    for bad in VOCABULARY, -1:
        with pytest.raises(IndexError):
            lm.log_probs([1, 2, bad]).numpy()


def test_log_probs_trains_a_head_alone(lm):
    lm.freeze().head.unfreeze()
    assert_same_gradients(
        gradients_of(lambda: lm.log_probs(IDS).sum()),
        gradients_of(lambda: -plait.cross_entropy(lm(IDS[:-1]), IDS[1:]).sum()),
    )


@pytest.mark.parametrize("adapters", [False, True])
def test_log_probs_never_holds_all_the_scores(lm, adapters):
    settings, tokens, vocabulary = lm.settings, 4000, 10_000
    settings["network"] |= {"vocabulary": vocabulary, "context": tokens, "layers": 1}
    lm = plait.pretrained.Decoder(settings)
    lm = plait.adapt(lm) if adapters else lm
    with plait.Graph(pool=plait.memory.Pool(limit=tokens * vocabulary * 4 // 2)):
        losses = [lm.log_probs(ids).sum() for ids in np.arange(tokens).reshape(8, -1)]
        assert len(plait.grad(plait.add_n(losses))) == len(trained(lm))


@pytest.mark.parametrize("weights", ["float32", "bfloat16", "int8", "int4"])
@pytest.mark.parametrize("recomputes", [False, True])
def test_a_token_is_trained_on_with_the_probability_that_it_was_drawn_with(
    folder, weights, recomputes
):
    lm = tuned(plait.pretrained.load(folder, weights=weights))
    lm.layers = [plait.recompute(layer) if recomputes else layer for layer in lm.layers]

    def write(prompt):
        ids, new, cache, chances = list(prompt), prompt, None, []
        for _ in range(20):
            scores, cache = lm.step(new, cache)
            ids += (new := [plait.pretrained.sample(scores)])
            chances.append(plait.log_softmax(scores)[ids[-1]].item())
        return ids, chances

    for ids, chances in plait.map(write, [IDS[:5], IDS[:70]]):
        with plait.Graph():
            whole = lm.log_probs(ids, start=len(ids) - 20)
            shared = lm.log_probs(ids[-21:], lm.step(ids[:-21])[1])
            for found in whole, shared:
                np.testing.assert_allclose(found.numpy(), chances, rtol=0, atol=1e-4)
            assert_same_gradients(*(dict(plait.grad(x.sum()).items()) for x in (whole, shared)))


@pytest.mark.parametrize("weights", ["bfloat16", "int8"])
def test_gradients_over_narrow_weights_are_near_those_over_floats(folder, weights):
    models = [tuned(plait.pretrained.load(folder, weights=w)) for w in (weights, "float32")]
    found = [(gradients_of(lambda m=m: m.log_probs(IDS).sum()), trained(m)) for m in models]
    ours, exact = (np.concatenate([g[p].numpy().ravel() for p in own.values()]) for g, own in found)
    assert np.linalg.norm(ours - exact) < 0.2 * np.linalg.norm(exact)


def test_it_starts_as_the_base_and_trains_only_its_adapters(lm):
    before, adapted = lm(IDS).numpy(), plait.adapt(lm, layers=["q_proj", "v_proj", "1.contract"])
    assert_close(adapted(IDS), before, 1e-5)
    assert set(lm.parameters()) == set(adapted.parameters()) - set(trained(adapted).values())
    assert len(trained(adapted)) == 2 * 5
    optimizer, losses = plait.optim.Adam(adapted.parameters(), lr=0.03), []
    for _ in range(10):
        with plait.Graph():
            optimizer.step(plait.grad(loss := -adapted.log_probs(IDS).mean()))
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.5
    assert np.array_equal(lm(IDS).numpy(), before)


def test_merging_and_copying_keep_the_scores(lm, tmp_path):
    adapted = tuned(lm, layers=["k_proj", "output"])
    with pytest.raises(ValueError, match="merge_adapters"):
        plait.pretrained.save(adapted, tmp_path / "whole")
    plait.pretrained.save(merged := plait.merge_adapters(adapted), tmp_path / "whole")
    assert not set(merged.parameters()) & set(adapted.parameters())
    plait.save(adapted, tmp_path / "all.safetensors")
    plait.load(filled := tuned(lm, 1, layers=["k_proj", "output"]), tmp_path / "all.safetensors")
    copies = copy.deepcopy(adapted), pickle.loads(pickle.dumps(adapted))
    for model in merged, plait.pretrained.load(tmp_path / "whole"), filled, *copies:
        assert_close(model(IDS), adapted(IDS), 1e-4)


def test_merging_into_narrow_weights_keeps_a_small_change():
    adapted = plait.adapt(narrow := plait.quantize(nn.Linear(16, 16), weights="int4"))
    (adapter,) = adapted.adapters
    adapter.up.assign(np.full((8, 16), 1e-3))
    change = plait.merge_adapters(adapted).weight.numpy() - narrow.weight.numpy()
    assert_close(change, adapter.down.numpy() @ adapter.up.numpy(), 1e-3)


@pytest.mark.parametrize("with_base", [False, True])
def test_requests_with_different_adapters_share_the_base_products(lm, with_base):
    models = [tuned(lm, 1), tuned(lm, 2, rank=5), tuned(lm, 3, layers=["qkv"]), *[lm] * with_base]
    alone = [model.generate(IDS[:9], max_new_tokens=6) for model in models]
    assert len(set(alone)) == len(models)
    with plait.profile() as report:
        assert plait.map(lambda model: model.generate(IDS[:9], max_new_tokens=6), models) == alone
    (contracting,) = [r for r in report.rows() if r[:2] == ("affine forward", "(64, 32)")]
    assert contracting.nodes == contracting.calls * len(models)


def test_a_cache_serves_only_the_adapters_that_made_it(lm):
    first, second = tuned(lm, 1), tuned(lm, 2)
    _, cache = first.step(IDS[:5])
    for other in lm, second:
        with pytest.raises(ValueError, match="another's"):
            other.step([1], cache)
    for change in (
        lambda: first.layers[0].qkv.adapters[1].up.assign(np.zeros((3, 16))),
        lambda: first.layers[0].qkv.adapters.pop(),
        lambda: setattr(first, "layers", second.layers),
    ):
        _, cache = first.step([1], first.step(IDS[:5])[1])
        change()
        with pytest.raises(RuntimeError, match="another version"):
            first.log_probs([1, 2], cache)


class Network(nn.Module):
    def __init__(self):
        self.output, self.block = nn.Linear(8, 8), nn.TransformerEncoderLayer(8, 2)
        self.again, last = self.output, nn.Linear(8, 2, bias=False)
        self.finish = lambda x: last(x)

    def __call__(self, x):
        return self.finish(self.again(self.block(self.output(x))))


def test_any_module_saves_loads_and_merges(tmp_path):
    base, x = Network(), np.random.default_rng(0).normal(size=(3, 8))
    adapted = tuned(plait.compile(base), dropout=0.5)
    assert adapted.again is adapted.output and len(trained(adapted)) == 2 * 8
    plait.save_adapters(tuned(base, rank=2), tmp_path)
    plait.save_adapters(adapted, tmp_path)
    for model in plait.load_adapters(base, tmp_path), plait.merge_adapters(adapted):
        assert_close(model(x), adapted(x), 1e-4)
    assert not np.allclose(base(x).numpy(), adapted(x).numpy())
    with plait.Graph(train=True):
        dropping = plait.load_adapters(base, tmp_path).output
        assert not np.allclose(dropping(x).numpy(), dropping(x).numpy())


def test_a_lone_layer_saves_and_loads(tmp_path):
    plait.save_adapters(adapted := tuned(base := nn.Linear(4, 3)), tmp_path)
    assert_close(plait.load_adapters(base, tmp_path)(np.ones(4)), adapted(np.ones(4)), 1e-6)


def test_mistakes_are_named(lm, folder, tmp_path):
    adapted = tuned(lm)
    for call, message in [
        (lambda: plait.adapt(lm, layers=["q_prj"]), "q_prj.*q_proj"),
        (lambda: plait.adapt(lm, layers="qkv"), "a list"),
        (lambda: plait.adapt(lm, layers=[]), "some layers"),
        (lambda: plait.adapt(lm, rank=0), "rank"),
        (lambda: plait.adapt(len), "Module"),
        (lambda: plait.adapt(nn.LayerNorm(3)), "got none"),
        (lambda: plait.adapt(adapted), "no adapters yet"),
        (lambda: plait.merge_adapters(lm), "with adapters"),
        (lambda: plait.save_adapters(adapted, folder), "a model at"),
        (lambda: plait.load_adapters(lm, tmp_path), CONFIG),
        (lambda: (adapted.norm.unfreeze(), plait.save_adapters(adapted, tmp_path)), "norm.weight"),
    ]:
        with pytest.raises((ValueError, TypeError, OSError), match=message):
            call()


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"bias": "all"},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2]]},
        {"a_later_setting": 2},
        {"r": "3"},
        {"lora_alpha": float("nan")},
        {"lora_alpha": None},
        {"rank_pattern": {"(": 2}},
    ],
)
def test_a_setting_that_plait_cannot_follow_is_refused_by_name(lm, tmp_path, change):
    plait.save_adapters(tuned(lm), tmp_path)
    (tmp_path / CONFIG).write_text(json.dumps(json.loads((tmp_path / CONFIG).read_text()) | change))
    with pytest.raises(ValueError, match=next(iter(change))):
        plait.load_adapters(lm, tmp_path)


@pytest.mark.parametrize(
    "change", [{"r": 4}, {"target_modules": ["q_proj"]}, {"target_modules": ".*_proj"}]
)
def test_the_weights_must_be_those_that_the_settings_imply(lm, tmp_path, change):
    plait.save_adapters(tuned(lm, layers=["qkv"]), tmp_path)
    (tmp_path / CONFIG).write_text(json.dumps(json.loads((tmp_path / CONFIG).read_text()) | change))
    with pytest.raises(ValueError, match=r"_proj.*" + CONFIG + "|" + CONFIG + ".*_proj"):
        plait.load_adapters(lm, tmp_path)


def test_stored_adapters_still_load(lm):
    adapted = plait.load_adapters(lm, ROOT / "tests/data/adapters-1")
    assert_close(adapted(IDS), tuned(lm, rank=1, layers=["0.qkv"])(IDS), 1e-5)


def in_transformers(folder, family):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 24, "num_key_value_heads": 2} if family != "gpt2" else {}
    sizes |= {"vocab_size": VOCABULARY, "bos_token_id": END, "eos_token_id": END}
    config = transformers.AutoConfig.for_model(family, initializer_range=0.3, **sizes)
    kind = transformers.AutoModel if family == "bert" else transformers.AutoModelForCausalLM
    (model := kind.from_config(config).eval()).save_pretrained(folder)
    write_tokenizer(folder)
    return model


def assert_same_training(ours, theirs, tmp_path):
    """Our gradients are put in the place of the weights and saved, to get PEFT's names."""
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    ids, is_decoder = torch.tensor([IDS]), isinstance(ours, plait.pretrained.Decoder)
    wanted = theirs(ids, labels=ids).loss if is_decoder else theirs(ids)[0].sin().mean()
    wanted.backward()
    with plait.Graph(train=False):
        loss = -ours.log_probs(IDS).mean() if is_decoder else plait.sin(ours(IDS)).mean()
        gradients = plait.grad(loss)
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-4)
    for parameter in trained(ours).values():
        parameter.assign(gradients[parameter])
    plait.save_adapters(ours, tmp_path / "gradients")
    found, _ = plait.io.read_arrays(tmp_path / "gradients" / WEIGHTS)
    all_theirs = {name: one.grad for name, one in theirs.named_parameters() if one.requires_grad}
    named = peft.get_peft_model_state_dict(theirs, all_theirs, save_embedding_layers=False)
    assert found.keys() == named.keys()
    for name, gradient in named.items():
        assert_close(found[name], gradient.numpy(), 1e-3, name)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear", "lora_alpha": 5}),
        ("llama", {"use_rslora": True, "layers_to_transform": 1, "lora_dropout": 0.5}),
        ("qwen2", {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {r"0\..*q_proj": 1}}),
        ("qwen3", {"target_modules": ".*_proj", "exclude_modules": ["q_proj", "up_proj"]}),
        (
            "gpt2",
            {
                "target_modules": ["c_attn", "c_proj"],
                "layers_to_transform": [0],
                "layers_pattern": "h",
            },
        ),
        ("bert", {"target_modules": ["query", "output.dense"]}),
    ],
)
def test_peft_s_adapters_load_and_train_alike(tmp_path, family, options):
    base, peft = in_transformers(tmp_path / "base", family), pytest.importorskip("peft")
    config = peft.LoraConfig(r=3, init_lora_weights=False, **options)
    (theirs := peft.get_peft_model(base, config).eval()).save_pretrained(tmp_path / "theirs")
    ours = plait.load_adapters(plait.pretrained.load(tmp_path / "base"), tmp_path / "theirs")
    plait.save_adapters(ours, tmp_path / "ours")
    assert_same_training(ours, theirs, tmp_path)

    ours = plait.load_adapters(plait.pretrained.load(tmp_path / "base"), tmp_path / "theirs")
    base = in_transformers(tmp_path / "base", family)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "ours", is_trainable=True).eval()
    assert_same_training(ours, theirs, tmp_path)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "modernbert"])
@pytest.mark.parametrize("kind", ["text", "tokens"])
def test_a_new_head_is_trained_and_saved_with_the_adapters(tmp_path, family, kind):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    ends = {f"{name}_token_id": END for name in ("pad", "bos", "eos", "cls", "sep")}
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **sizes | ends)
    transformers.AutoModel.from_config(config).save_pretrained(folder := tmp_path / "base")
    write_tokenizer(folder)
    task, auto = {
        "text": ("SEQ_CLS", transformers.AutoModelForSequenceClassification),
        "tokens": ("TOKEN_CLS", transformers.AutoModelForTokenClassification),
    }[kind]

    def base(labels="abc"):
        return plait.pretrained.load(folder, head=kind, labels=list(labels))

    def scores(model):
        return model.head(model(IDS)).numpy()

    def their_scores(model):
        return model.eval()(input_ids=torch.tensor([IDS])).logits[0].detach().numpy()

    before = scores(shared := base())
    plait.save_adapters(ours := tuned(shared), tmp_path / "ours")
    assert ours.head.output.weight.requires_grad and np.array_equal(scores(shared), before)
    for again in plait.load_adapters(base(), tmp_path / "ours"), plait.merge_adapters(ours):
        assert_close(scores(again), scores(ours), 1e-4)
    theirs = peft.PeftModel.from_pretrained(
        auto.from_pretrained(folder, num_labels=3), tmp_path / "ours"
    )
    assert_close(their_scores(theirs), scores(ours), 1e-3)
    with pytest.raises(ValueError, match="floats of shape"):
        plait.load_adapters(base("ab"), tmp_path / "ours")
    with pytest.raises(ValueError, match=r"modules_to_save.*labels="):
        plait.load_adapters(plait.pretrained.load(folder), tmp_path / "ours")

    # PEFT saves only a head's last layers, so the base must have the rest.
    (model := auto.from_pretrained(folder, num_labels=3)).save_pretrained(folder)
    layers = ["query", "q_lin", "Wqkv"]
    config = peft.LoraConfig(task_type=task, target_modules=layers, init_lora_weights=False)
    (theirs := peft.get_peft_model(model, config)).save_pretrained(tmp_path / "theirs")
    loaded = plait.load_adapters(base(), tmp_path / "theirs")
    assert_close(scores(loaded), their_scores(theirs), 1e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_peft_loads_our_adapters(tmp_path, family):
    base, peft = in_transformers(tmp_path / "base", family), pytest.importorskip("peft")
    plait.save_adapters(ours := tuned(plait.pretrained.load(tmp_path / "base")), tmp_path / "ours")
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "ours", is_trainable=True).eval()
    assert_same_training(ours, theirs, tmp_path)
