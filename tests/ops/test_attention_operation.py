import numpy as np
import pytest

import plait
from plait.testing import ArrayExecutor, check_gradients


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def inputs(queries, keys, heads=4, key_heads=2, width=5, value_width=3):
    shapes = (queries, heads, width), (keys, key_heads, width), (keys, key_heads, value_width)
    return [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def by_definition(queries, keys, values, causal=False, window=None, bias=0, scale=None):
    (count, heads, width), length = queries.shape, len(keys)
    bias = np.broadcast_to(bias, (heads, count, length))
    result = np.zeros((count, heads, values.shape[2]))
    behind = np.arange(length - count, length)[:, None] - np.arange(length)
    seen = (behind >= (0 if causal else -np.inf)) & (abs(behind) < (window or np.inf))
    for head in range(heads):
        own = head // (heads // keys.shape[1])
        scores = np.float64(queries[:, head]) @ keys[:, own].T * (scale or width**-0.5) + bias[head]
        shares = np.exp(scores) * seen
        result[:, head] = shares @ values[:, own] / (shares.sum(1, keepdims=True) + 1e-300)
    return result


REACHES = [{}, {"causal": True}, {"window": 7}, {"causal": True, "window": 70}]
# Queries, keys, heads, key heads and widths. Some cross a panel of rows, and a chunk of keys.
SIZES = [(1, 1, 1, 1, 1, 1), (5, 9, 4, 2, 5, 3), (1, 600, 3, 1, 64, 64), (150, 530, 2, 2, 40, 70)]


@pytest.mark.parametrize("reach", REACHES)
def test_values_and_gradients_of_one_batch_of_many_sizes(reach):
    examples = [[plait.Parameter(x) for x in inputs(*size)] for size in SIZES]
    with plait.Graph() as graph:
        results = [plait.attention(*example, **reach) for example in examples]
        loss = plait.add_n([(x * normal(*x.shape)).sum() for x in results])
        gradients, expected = plait.grad(loss), ArrayExecutor(graph, np.float64).grad(loss)
    for size, result in zip(SIZES, results, strict=True):
        np.testing.assert_allclose(result, by_definition(*inputs(*size), **reach), atol=3e-6)
    for parameter, gradient in expected.items():
        np.testing.assert_allclose(gradients[parameter], gradient, atol=2e-5)


@pytest.mark.parametrize("shape", [(), (9,), (5, 1), (4, 1, 9), (4, 5, 9)])
def test_a_bias_broadcasts_and_gets_its_gradient(shape):
    bias, settings = normal(*shape), {"causal": True, "window": 6, "scale": 0.3}
    expected = by_definition(*inputs(5, 9), bias=bias, **settings)
    np.testing.assert_allclose(
        plait.attention(*inputs(5, 9), bias=bias, **settings), expected, atol=1e-6
    )
    check_gradients(
        lambda q, k, v, b: plait.attention(q, k, v, bias=b, dropout=0.2, **settings),
        *inputs(5, 9),
        bias,
        directions=1,
    )


def test_a_query_that_sees_nothing_gives_zeros_and_takes_no_gradient():
    queries, keys, values = inputs(5, 9)
    mask, leaf = normal(5, 9) > 0, plait.Parameter(queries)
    mask[2], keys[4], mask[:, 4] = False, np.nan, False
    expected = by_definition(queries, np.nan_to_num(keys), values, bias=np.where(mask, 0, -np.inf))
    np.testing.assert_allclose(
        plait.attention(queries, keys, values, bias=mask), expected, atol=1e-6
    )
    with plait.Graph():
        gradient = plait.grad(plait.attention(leaf, np.nan_to_num(keys), values, bias=mask).sum())
    assert not expected[2].any() and not np.any(gradient[leaf][2])


@pytest.mark.parametrize("window", [None, 37])
def test_a_row_has_the_same_bits_with_any_other_rows(window):
    queries, keys, values = inputs(530, 530, 3, 1, 20, 20)
    keys[-1] = values[-1] = np.inf  # Only the last query may see these.
    whole = plait.attention(queries, keys, values, causal=True, window=window).numpy()
    with plait.Graph(grad=False, device="cpu"):
        cuts = [(0, 1), (1, 3), (3, 20), (20, 511), (511, 514), (528, 529)]
        parts = [
            plait.attention(queries[a:b], keys[:b], values[:b], causal=True, window=window)
            for a, b in cuts
        ]
    assert np.isfinite(whole[:-1]).all()
    for (a, b), part in zip(cuts, parts, strict=True):
        np.testing.assert_array_equal(part, whole[a:b])


@pytest.mark.parametrize("heads", [1, 8])
def test_more_cores_change_no_bit(heads):
    example = inputs(700, 700, heads, heads, 64 // heads, 256 // heads)
    spread = plait.attention(*example, causal=True)
    plait.set_num_threads(1)
    try:
        np.testing.assert_array_equal(plait.attention(*example, causal=True), spread)
    finally:
        plait.set_num_threads(None)


def test_memory_is_linear_in_the_length():
    def peak(length):
        pool = plait.memory.Pool()
        with plait.Graph(pool=pool):
            x = plait.tensor(normal(length, 1, 4))
            plait.grad(plait.attention(x, x, x, causal=True).sum(), wrt=[x])
        return pool.stats().peak

    assert peak(2048) < 5 * peak(512)


def test_heads_too_wide_for_a_thread_s_own_memory():
    wide = inputs(2, 3, 1, 1, 4000, 4000)
    np.testing.assert_allclose(plait.attention(*wide), by_definition(*wide), atol=1e-5)


def test_rotary_positions_turn_pairs_and_leave_only_distances():
    x, angles = (
        normal(3, 2, 6),
        np.array([7, 8, 9])[:, None, None] * 100.0 ** -np.r_[0, 1 / 3, 2 / 3],
    )
    turned = (x[..., :3] + 1j * x[..., 3:]) * np.exp(1j * angles)
    expected = np.concatenate([turned.real, turned.imag], -1)
    np.testing.assert_allclose(plait.rotary(x, 7, base=100), expected, atol=1e-5)
    np.testing.assert_allclose(
        plait.rotary(x[:, 0], [7, 8, 9], base=100), expected[:, 0], atol=1e-5
    )
    np.testing.assert_array_equal(plait.rotary(x, frequencies=[1])[..., 2:], x[..., 2:])
    near, far = (plait.attention(*[plait.rotary(x, start)] * 2, x) for start in (0, 50))
    np.testing.assert_allclose(near, far, atol=1e-4)


Q, K, V = inputs(5, 9)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: plait.attention(Q[0], K, V), r"queries of shape \(n, heads, width\)"),
        (lambda: plait.attention(Q, K, V[:3]), r"queries of shape \(n, heads, width\)"),
        (lambda: plait.attention(Q[:, :3], K, V), "as many heads of queries for each of 2"),
        (lambda: plait.attention(Q, K[:0], V[:0]), "keys and values that are not empty"),
        (lambda: plait.attention(Q, K[:2], V[:2], causal=True), "a key for each of 5 causal"),
        (lambda: plait.attention(Q, K, V, window=0), "a window of at least 1"),
        (lambda: plait.attention(Q, K, V, scale=np.nan), "a scale"),
        (lambda: plait.attention(Q, K, V, bias=np.ones(5)), r"a bias that .* \(4, 5, 9\)"),
        (lambda: plait.rotary(Q), "an even width"),
        (lambda: plait.rotary(Q, [1, 2]), "one position, or one for each of 5 rows"),
        (lambda: plait.rotary(Q, frequencies=[1, 2, 3]), "a list of at most 2 frequencies"),
    ],
)
def test_mistakes(call, complaint):
    with pytest.raises(ValueError, match=rf"\[(attention|rotary)\] expected {complaint}"):
        call()
