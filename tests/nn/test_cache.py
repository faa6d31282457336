"""Caches, through the layer that remembers and through the decoders' network."""

import copy
import dataclasses
import pickle
import threading
import weakref

import numpy as np
import pytest
from layer_checks import randomised

import plait
from plait import _core, nn, optim
from plait.nn.internal import attend_in
from plait.pretrained._decoder_network import Architecture, DecoderNetwork
from plait.testing import ArrayExecutor

ROTARY = Architecture(
    **{"vocabulary": 20, "context": 2100, "width": 12, "layers": 2, "hidden": 16},
    **{"heads": 6, "key_heads": 2, "head_width": 10, "norm": "rms", "eps": 1e-5},
    **{"activation": plait.silu, "gated": True, "frequencies": (1, 0.3, 0.1, 0.03, 0.01)},
    **{"rotary_scale": 1.1, "query_key_norm": True, "windows": (None, 21)},
)
LEARNED = dataclasses.replace(
    ROTARY, norm="layer", gated=False, frequencies=(), query_key_norm=False, scales=(0.5, 0.2)
)
IDS = np.random.default_rng(0).integers(20, size=2000).tolist()


def network(form=ROTARY, narrow=False):
    plait.seed(0)
    return plait.quantize(DecoderNetwork(form)) if narrow else DecoderNetwork(form)


def last_scores(model, ids):
    with plait.Graph(grad=False):
        return model.step(ids)[0].numpy()


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("form", [ROTARY, LEARNED])
def test_scores_have_the_same_bits_however_the_ids_are_cut(form, narrow):
    model, cache, parts = network(form, narrow), None, []
    with plait.Graph(grad=False):
        for a, b in zip(cuts := [0, 1, 2, 5, 16, 17, 18, 19, 50, 511, 512, 513, 530], cuts[1:]):  # noqa: B905
            scores, cache = model.step(IDS[a:b], cache, every=True)
            parts.append(scores)
        np.testing.assert_array_equal(plait.concat(parts), model(IDS[:530]))
    assert len(cache) == 530 and cache.nbytes == 530 * 2 * 2 * 2 * 10 * (2 if narrow else 4)


@pytest.mark.parametrize("form", [ROTARY, LEARNED])
def test_pages_give_what_tensors_give(form):
    model = network(form)
    with plait.Graph():
        trainable = model(IDS[:40]).numpy()
    np.testing.assert_array_equal(last_scores(model, IDS[:40]), trainable[-1])


@pytest.mark.parametrize("width", [5, 64, 80])
def test_pages_of_bfloat16_are_as_good_as_their_rounding(width):
    rows = np.random.default_rng(0).standard_normal((600, 4, width), np.float32)
    rows = (rows.view(np.uint32) & 0xFFFF0000).view(np.float32)
    queries, keys, values = np.split(rows, [2, 3], 1)
    pool = plait.memory.default_pool()._native
    pages, use = _core.Cache(1, 1, width, True).extend(plait.Tensor, 600, pool)
    mixed = attend_in((use, 0.0), 0, plait.tensor(rows.reshape(600, -1)), 2, 1, 0.125, window=555)
    exact = plait.attention(queries, keys, values, causal=True, window=555, scale=0.125)
    np.testing.assert_allclose(mixed.reshape(exact.shape), exact, atol=6e-3)
    np.testing.assert_array_equal(pages.read(plait.Tensor, 0), [keys, values])


@pytest.mark.parametrize("narrow", [False, True])
def test_a_tree_of_continuations_that_is_never_read_on_the_way(narrow):
    model, random = network(narrow=narrow), np.random.default_rng(0)
    with plait.Graph(grad=False):
        branches = [(IDS[:3], *model.step(IDS[:3]))]
        for _ in range(60):
            ids, _, cache = branches[random.integers(len(branches))]
            kept = len(ids) if random.random() < 0.7 else random.integers(len(ids)) + 1
            more = random.integers(20, size=random.choice([1, 1, 2, 15])).tolist()
            branches.append((ids[:kept] + more, *model.step(more, cache[:kept])))
        for ids, scores, _ in branches:
            np.testing.assert_array_equal(scores, model.step(ids)[0])


@pytest.mark.parametrize("ending", ["open", "closed", "none"])
@pytest.mark.parametrize("grad", [False, True])
def test_a_cache_outlives_its_graph_and_serves_any_thread(grad, ending):
    model, graph = network(), plait.Graph(grad=grad)
    if ending == "none":
        cache = model.step(IDS[:21])[1]
    else:
        with graph:
            cache = model.step(IDS[:21])[1]
    if ending == "closed":
        graph.close()
    del graph

    def continued(token):
        return model.step([token], model.step([token], cache)[1])[0].numpy()

    expected = [last_scores(model, [*IDS[:21], token, token]) for token in range(8)]
    np.testing.assert_array_equal(plait.map(continued, range(8), batch=2, threads=3), expected)
    np.testing.assert_array_equal(plait.map(continued, range(8), grad=True), expected)
    np.testing.assert_array_equal(continued(7), expected[7])
    with plait.Batcher(continued) as batcher:
        np.testing.assert_array_equal(batcher(3), expected[3])


def test_a_prefix_is_stored_once_and_freed_with_its_last_user():
    model, pool = network(), plait.memory.Pool()
    with plait.Graph(grad=False, pool=pool) as graph:
        scores, prompt = model.step(IDS)
        scores.numpy()
    graph = weakref.ref(graph)
    del scores
    assert graph() is None
    alone = pool.stats().used

    def continued(token, cache=prompt):
        for _ in range(16):
            scores, cache = model.step([token % 20], cache)
            scores.numpy()
        return cache

    caches = plait.map(continued, range(32), pool=pool)
    assert alone < pool.stats().used < 1.3 * alone
    del continued, prompt, caches[1:]
    assert alone < pool.stats().used < 1.01 * alone
    del caches
    assert pool.stats().used == 0


def test_a_cache_that_outgrows_the_pool_fails_alone():
    model = network()

    def request(length):
        try:
            return model.step(IDS[:length])[0].numpy()
        except MemoryError as error:
            return error

    pool = plait.memory.Pool(limit=1 << 19, max_chunk=1 << 16)
    first, error, last = plait.map(request, [5, 2000, 9], pool=pool)
    assert "[step] expected room for a cache of 2,000 tokens" in str(error)
    np.testing.assert_array_equal([first, last], [last_scores(model, IDS[:n]) for n in (5, 9)])


def test_the_stream_that_has_filled_the_pool_is_the_one_that_fails():
    model = network()

    def request(lengths):
        ids, cache = IDS[: lengths[0]], None
        try:
            for _ in range(lengths[1]):
                scores, cache = model.step(ids, cache)
                ids = [scores.argmax().item()]
        except MemoryError:
            return None
        return len(cache)

    pool = plait.memory.Pool(limit=1 << 20, max_chunk=1 << 16)
    assert plait.map(request, [(1, 300), (1700, 390), (2, 300)], pool=pool) == [300, None, 301]


def take_a_step(model):
    with plait.Graph():
        optim.SGD(model.parameters(), 0.1).step(plait.grad(model([1, 2]).sum()))


def replace_a_weight(model):
    model.layers[1].qkv.weight = plait.Parameter(model.layers[1].qkv.weight.numpy() * 2)


def replace_a_layer(model):
    model.layers[0] = copy.deepcopy(model.layers[1])


@pytest.mark.parametrize(
    "change",
    [take_a_step, replace_a_weight, replace_a_layer, lambda m: m.load_state_dict(m.state_dict())],
)
def test_a_cache_of_other_weights_is_refused(change):
    model, other = network(), network()
    cache = model.step(IDS[:5])[1]
    change(other)
    model.layers[0].note = "This changes no weight."
    model.step([1], cache)
    with pytest.raises(ValueError, match="got another's"):
        other.step([1], cache)
    change(model)
    with pytest.raises(RuntimeError, match="expected a cache from the weights that are in use"):
        model.step([1], cache)


class Scaled(nn.Module):
    def __init__(self, layer, settings):
        self.layer, self.settings = layer, settings

    def __call__(self, x):
        return self.layer(x) * self.settings["scale"]


def test_a_step_of_one_token_is_traced_and_follows_every_change(monkeypatch):
    model, settings, seen = network(), {"scale": 2.0}, set()
    changes = [
        lambda: None,
        lambda: setattr(model.layers[0].feedforward_norm, "eps", 1.0),
        lambda: monkeypatch.setattr(nn.RMSNorm, "__call__", lambda _, x: x * settings["scale"]),
        lambda: settings.update(scale=0.5),
        monkeypatch.undo,
        lambda: setattr(model.layers[1], "gate", Scaled(model.layers[1].gate, settings)),
        lambda: settings.update(scale=3.0),
    ]
    for change in changes:
        change()
        with plait.Graph(grad=False):
            expected = model([4, 5])[0].numpy()
        for _ in range(2):
            with plait.profile() as report:
                np.testing.assert_array_equal(last_scores(model, [4]), expected)
        assert next(row.calls for row in report.rows() if row.name == "recording") < 10
        seen.add(expected.tobytes())
    assert len(seen) == len(changes) - 1


def test_a_graph_goes_on_with_its_own_version_of_the_weights():
    model = network()
    expected = last_scores(model, IDS[:6])
    with plait.Graph(grad=False):
        cache = model.step(IDS[:5])[1]
        (trainer := threading.Thread(target=take_a_step, args=[model])).start()
        trainer.join()
        np.testing.assert_array_equal(model.step(IDS[5:6], cache)[0], expected)


def test_gradients_flow_through_the_steps_of_one_graph():
    model, cache = network(), None
    with plait.Graph():
        expected = plait.grad(plait.cross_entropy(model(IDS[:12])[-1], 3))
    with plait.Graph() as graph:
        for token in [*IDS[:11], 0, 0]:
            cache = model.step([token], cache)[1]
        loss = plait.cross_entropy(model.step(IDS[11:12], cache[:11])[0], 3)
        gradients, by_the_oracle = plait.grad(loss), ArrayExecutor(graph).grad(loss)
    for parameter in model.parameters():
        np.testing.assert_allclose(gradients[parameter], expected[parameter], atol=2e-5)
        np.testing.assert_allclose(by_the_oracle[parameter], expected[parameter], atol=2e-5)


def test_a_gradient_is_never_cut_in_silence():
    model = network()
    outside, cache = model.step(IDS[:5])
    with plait.Graph(), pytest.raises(RuntimeError, match="outside any graph, by a decoder"):
        plait.grad(outside.sum())
    with plait.Graph(), pytest.raises(RuntimeError, match=r"cache\.detach\(\)"):
        plait.grad(model.step([2], model.step([1], cache)[1])[0].sum())
    with plait.Graph():
        assert model.layers[0].qkv.weight in plait.grad(model.step([1], cache.detach())[0].sum())
    model.freeze().head.unfreeze()
    with plait.Graph():
        assert list(plait.grad(model.step([1], cache)[0].sum())) == [model.head.weight]


def test_a_layer_s_memory_is_such_a_cache():
    layer = randomised(nn.MultiHeadAttention(6, 2))
    xs, mask = np.random.default_rng(0).standard_normal((20, 6)), np.arange(20) % 3 > 0
    expected = [layer(xs[-2:], xs, mask=mask, causal=True), layer.weights(xs[-2:], xs)]
    with plait.Graph(grad=False):
        prefix = layer.remember(xs[5:18], layer.remember(xs[:5]))

    def check(_):
        memory = layer.remember(xs[-2:], prefix)
        outputs = layer(xs[-2:], memory, mask=mask, causal=True)
        np.testing.assert_allclose(plait.stack(outputs), plait.stack(expected[0]), atol=1e-6)
        np.testing.assert_allclose(layer.weights(xs[-2:], memory), expected[1], atol=1e-6)

    check(plait.map(check, range(3)))
    with_history = layer.remember(xs)
    with plait.Graph():
        assert layer.key.weight in plait.grad(layer(xs[:1], with_history)[0].sum())
    layer.freeze()  # Its inputs may still have come from something that is being trained.
    with plait.Graph(), pytest.raises(RuntimeError, match=r"cache\.detach\(\)"):
        plait.grad(layer(xs[:1], prefix)[0].sum())


def test_streams_of_any_lengths_batch_whole():
    model = network()

    def calls(lengths):
        caches = [model.step(IDS[:length])[1] for length in lengths]
        with plait.Graph(grad=False) as graph:
            plait.add_n([model.step([1 + at], c)[0] for at, c in enumerate(caches)]).numpy()
        return graph.stats().kernel_calls

    assert calls([1, 30, 17, 2000, 300]) == calls([4, 4])

    def generate(length):
        ids, cache = IDS[:length], None
        for _ in range(4):
            scores, cache = model.step(ids, cache)
            ids = [scores.argmax().item()]

    with plait.profile() as report:
        plait.map(generate, [3, 40, 17])
    assert sum(row.calls for row in report.rows() if "attention" in row.name) == 4 * 2


@pytest.mark.parametrize(
    ("call", "error", "complaint"),
    [
        (lambda model, cache: model.step([]), ValueError, "one token's id or more"),
        (lambda model, cache: model.step("text"), TypeError, "ids, got text"),
        (lambda model, cache: model.step([20], cache), IndexError, "20"),
        (lambda model, cache: model.step([-1], cache), IndexError, "-1"),
        (lambda model, cache: model.step([1] * 2096, cache), ValueError, "at most 2,100 tokens"),
        (lambda model, cache: model.step([1], [cache]), TypeError, "a cache from step"),
        (lambda model, cache: cache[1:], IndexError, r"\[:n\]"),
        (lambda model, cache: list(cache), TypeError, "a slice"),
        (lambda model, cache: cache[:0], IndexError, "from 1 to 5"),
        (lambda model, cache: pickle.dumps(cache), TypeError, "cannot be pickled"),
    ],
)
def test_mistakes(call, error, complaint):
    model = network()
    with pytest.raises(error, match=complaint):
        call(model, model.step(IDS[:5])[1])


def test_a_long_prompt_is_read_in_pieces_between_the_tokens_of_a_stream():
    model, ticks, has_ended = network(), [], threading.Event()

    def request(length):
        if not length:
            yield None  # Only once, since a stream that is ahead of its reader would stand aside.
        while not length and not has_ended.is_set():
            ticks.append(model.step([1])[0].sum().item())
        before = len(ticks)
        yield length and model.step(IDS[:length])[0].numpy()
        yield len(ticks) - before

    with plait.Batcher(request) as batcher:
        next(stream := batcher.stream(0))
        scores, ticks_meanwhile = batcher.stream(2000)
        has_ended.set()
        assert list(stream) == [0, 0]
    np.testing.assert_array_equal(scores, last_scores(model, IDS))
    assert ticks_meanwhile > 2000 // 128
