"""Attention, caches, narrow weights and the other parts of large models, beside the CPU."""

import copy
import pickle

import numpy as np
import pytest
from closeness import assert_close
from gpu.programs import GPU, assert_as_on_cpu, noise

import plait
from plait import nn
from plait.engine.internal import operation
from plait.ops._attention import attend
from plait.pretrained._decoder_network import Architecture, DecoderNetwork

IDS = [3, 1, 4, 1, 5, 9, 2, 6]


def decoder():
    plait.seed(0)
    sizes = {"vocabulary": 70, "context": 64, "width": 16, "layers": 2, "hidden": 24}
    heads = {"heads": 4, "key_heads": 2, "head_width": 4, "frequencies": (1.0, 0.1)}
    parts = {"norm": "rms", "eps": 1e-5, "activation": plait.silu, "gated": True, "tied": True}
    return DecoderNetwork(Architecture(**sizes, **heads, **parts, windows=(None, 5)))


def assert_model_as_on_cpu(make, use, tolerance=1e-4):
    """`use` takes the model, and gives a list of arrays."""
    found, expected = use(make().to(GPU)), use(make())
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert_close(ours, theirs, tolerance, f"array {number}")


@pytest.mark.parametrize("reach", [{}, {"causal": True}, {"window": 3}])
def test_attention(reach):
    def both_ways(queries, keys, bias):
        queries, keys = plait.rotary(queries, 2), plait.rotary(keys)
        plain = plait.attention(queries, keys, keys, **reach)
        return [plain, plait.attention(queries, keys, keys, bias=bias, dropout=0.2, **reach)]

    assert_as_on_cpu(both_ways, noise(5, 4, 6), noise(7, 2, 6), noise(4, 1, 7))


def test_attention_over_several_lengths_that_share_their_keys():
    def over_lengths(queries, keys):
        return [plait.attention(queries[:n], keys[:m], -keys[:m]) for n, m in [(40, 70), (9, 33)]]

    assert_as_on_cpu(over_lengths, noise(40, 4, 8), noise(70, 2, 8, seed=1))


@pytest.mark.parametrize("causal", [False, True])
def test_attention_over_rows_whose_heads_lie_side_by_side(causal):
    def over_lengths(queries, keys, values):
        def over(n):
            return attend(queries[:n], [(keys[:n], values[:n])], causal, 0, None, 0.5, heads=3)

        return [over(n) for n in (1, 9, 9, 4)]

    assert_as_on_cpu(over_lengths, noise(9, 12), noise(9, 12, seed=1), noise(9, 6, seed=2))


def test_a_memory_outlives_its_graph():
    layer, xs = nn.MultiHeadAttention(8, 2), noise(40, 8)
    expected = layer(xs[-1:], xs)[0].numpy()
    with plait.Graph(device=GPU, grad=False):
        prefix = layer.to(GPU).remember(xs[:38])

    def last_output(_):
        return layer(xs[-1:], layer.remember(xs[38:], prefix))[0].numpy()

    np.testing.assert_allclose(plait.map(last_output, range(2)), [expected] * 2, atol=1e-5)


def continuations(model):
    """Several streams go on from one cache."""
    prefix = model.step(IDS)[1]

    def stream(token):
        cache = prefix[: len(IDS) - token]
        for later in range(token + 2):
            scores, cache = model.step([token + later], cache)
        return scores.numpy()

    return plait.map(stream, range(3))


def test_a_decoder_continues_a_cache():
    assert_model_as_on_cpu(decoder, continuations)


def test_a_decoder_with_bfloat16_weights():
    # The CPU keeps such a model's cache in bfloat16 too, and a GPU keeps it in float32.
    assert_model_as_on_cpu(
        lambda: plait.quantize(decoder(), weights="bfloat16"), continuations, tolerance=3e-2
    )


@pytest.mark.parametrize(("rows", "inner", "columns"), [(3, 9, 83), (2, 1100, 8), (512, 513, 530)])
def test_bfloat16_weights_in_products_lookups_and_gradients(rows, inner, columns):
    def make():
        plait.seed(0)
        model = nn.Module()
        model.layer, model.table = nn.Linear(inner, columns), nn.Embedding(columns, inner)
        return plait.quantize(model, weights="bfloat16")

    def use(model):
        x, table = plait.Parameter(noise(rows, inner)), model.table.weight
        with plait.Graph():
            results = [model.layer(x), table @ x[0], model.table([0, columns - 1]), table * 2]
            loss = plait.add_n([(y * noise(*y.shape)).sum() for y in results])
            assert loss.device == table.device
            return [y.numpy() for y in [*results, plait.grad(loss)[x]]]

    assert_model_as_on_cpu(make, use, tolerance=2e-5)


def test_bfloat16_weights_are_saved_loaded_copied_and_pickled(tmp_path):
    model, other = (plait.quantize(nn.Linear(9, 20), weights="bfloat16") for _ in range(2))
    expected = model.weight.numpy()
    plait.save(model.to(GPU), tmp_path / "model.safetensors")
    plait.load(other.to(GPU), tmp_path / "model.safetensors")
    for twin in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.weight.device == GPU
        np.testing.assert_array_equal(twin.weight.numpy(), expected)
    np.testing.assert_array_equal(model.to("cpu").weight.numpy(), expected)


def gradients_of(model, loss):
    gradients = plait.grad(loss)
    return [loss.numpy(), *(gradients[p].numpy() for p in model.parameters() if p.requires_grad)]


@pytest.mark.parametrize("wrap", [plait.compile, plait.recompute])
def test_a_block_that_is_compiled_or_recomputed_trains(wrap):
    def make():
        plait.seed(0)
        return nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0)

    def use(layer):
        block = wrap(lambda x: plait.stack(layer(x)))
        with plait.Graph():
            outputs = [block(block(plait.tensor(noise(n, 8)))) for n in (3, 3, 5)]
            return gradients_of(layer, plait.add_n([(y * noise(*y.shape)).sum() for y in outputs]))

    assert_model_as_on_cpu(make, use)


def test_second_order_gradients():
    def penalty(x, w):
        rows = plait.tanh(x @ w).reshape(5, 2, 3)
        energy = plait.logsumexp(plait.attention(rows, rows, rows, causal=True)[[0, 4, 4]], -1)
        return plait.grad(energy.sum(), wrt=[x], create_graph=True)[x] ** 2

    assert_as_on_cpu(penalty, noise(5, 4), noise(4, 6, seed=1), tolerance=1e-4)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("weights", ["trained", "frozen", "bfloat16"])
def test_linear_cross_entropy_in_chunks_that_span_its_members(weights, transposed):
    def make():
        plait.seed(0)
        layer = nn.Linear(*((70, 8) if transposed else (8, 70)), bias=False)
        if weights == "frozen":
            layer.freeze()
        return plait.quantize(layer, weights=weights) if weights == "bfloat16" else layer

    def use(layer):
        layer.rows = plait.Parameter(noise(400, 8)).to(layer.weight.device)
        settings = {"transposed": transposed, "saves_slopes": weights != "trained"}

        def loss(n):
            operands = layer.rows[:n], plait.tensor(np.arange(n) % 70), layer.weight
            return operation("linear_cross_entropy").apply(operands, **settings) @ noise(n)

        with plait.Graph():
            return gradients_of(layer, plait.add_n([loss(n) for n in (400, 3, 200)]))

    # A last bit of a score's gradient can change how that rounds to bfloat16.
    assert_model_as_on_cpu(make, use, tolerance=2e-3 if weights == "bfloat16" else 1e-4)


def total_loss(model, ids):
    """As a decoder's `log_probs` finds it, with no tokenizer."""
    states, _ = model._states("log_probs", ids[:-1], None, every=True)
    return model._losses(states, plait.tensor(ids[1:]), 1).sum()


@pytest.mark.parametrize(("weights", "tolerance"), [("float32", 1e-4), ("bfloat16", 3e-2)])
def test_adapters_train_and_merge(weights, tolerance):
    def make():
        return decoder() if weights == "float32" else plait.quantize(decoder(), weights=weights)

    def use(base):
        model, found = plait.adapt(base, rank=2), []
        optimizer = plait.optim.SGD(model.parameters(), lr=0.05)
        for _ in range(2):
            with plait.Graph():
                loss = plait.add_n([total_loss(model, IDS[:n]) for n in (3, 8)])
                optimizer.step(plait.grad(loss))
            found.append(loss.numpy())
        assert found[1] < found[0]
        merged = plait.merge_adapters(model)
        assert {p.device for p in [*model.parameters(), *merged.parameters()]} == {loss.device}
        return [*found, model(IDS).numpy(), merged(IDS).numpy()]

    assert_model_as_on_cpu(make, use, tolerance)
