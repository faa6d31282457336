"""Work along an axis, against NumPy, at the sizes where the kernels change their method."""

import numpy as np
import pytest
from closeness import assert_close

import plait

# The middle axis is the one worked on.
SHAPES = [
    (1, 5000, 1),
    (3, 1100, 1),
    (131, 3, 1),
    (17, 32, 1),
    (9, 33, 1),
    (2, 7, 1030),
    (2, 45, 3),
]
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def awkward(shape):
    """Arrays with no ties, with many, with a few NaN, with only infinities, and in order."""
    x = normal(*shape)
    some_nan = np.where(abs(x) > (3 if shape[1] > 100 else 1.8), np.nan * x, np.round(x))
    return x, np.round(x), some_nan, np.full(shape, -np.inf, "f4"), np.sort(x, 1), -np.sort(x, 1)


def gradient_of(function, x):
    """Of a weighted sum. `x` is used twice, so that one use overwrites and one adds."""
    leaf = plait.Parameter(x)
    with plait.Graph(passes=False):
        results = function(leaf), function(leaf)
        weights = normal(*results[0].shape)
        loss = plait.add_n([(y * (weights / 2)).sum() for y in results])
        return plait.grad(loss)[leaf].numpy(), weights


@each_shape
@pytest.mark.parametrize("name", ["max", "min"])
def test_the_first_extreme_wins_and_nan_beats_all(name, shape):
    for x in awkward(shape):
        winners = getattr(np, f"arg{name}")(x, 1)
        assert np.array_equal(getattr(plait, f"arg{name}")(x, 1), winners)
        np.testing.assert_array_equal(getattr(plait, name)(x, 1), getattr(np, name)(x, 1))
    x = awkward(shape)[1]
    gradient, weights = gradient_of(lambda x: getattr(x, name)(1), x)
    is_winner = np.arange(shape[1])[:, None] == getattr(x, f"arg{name}")(1)[:, None]
    assert np.array_equal(gradient, is_winner * weights[:, None])


@each_shape
def test_each_segment_has_its_first_extreme(shape):
    for x in awkward(shape):
        rows = x.reshape(-1, shape[2])
        ids = np.arange(len(rows)) % 3 * 2
        expected = [rows[ids == k].max(0) if k % 2 == 0 else np.zeros(shape[2]) for k in range(5)]
        np.testing.assert_array_equal(plait.segment_max(rows, ids, 5), expected)
    gradient, _ = gradient_of(lambda x: plait.segment_max(x, ids, 5), np.ones_like(rows))
    assert gradient[:3].all() and not gradient[3:].any()


@each_shape
@pytest.mark.parametrize("largest", [True, False])
def test_the_top_few_are_the_first_of_a_stable_sort(shape, largest):
    wide = np.int64(normal(*shape) * 2**60)
    for x in *awkward(shape), wide, wide % 3 - 1, wide > 0:
        ranks = np.unique(x, return_inverse=True)[1].reshape(shape)
        order = np.argsort(-ranks if largest else ranks, 1, "stable")
        for k in {0, 1, min(25, shape[1]), shape[1] // 2, shape[1]}:
            assert np.array_equal(plait.topk(x, k, 1, largest=largest).indices, order[:, :k])


@each_shape
@pytest.mark.parametrize("size", [1, 1e-30, 1e30])
def test_a_norm_neither_overflows_nor_vanishes(shape, size):
    x = normal(*shape) * np.float32(size)
    exact = np.linalg.norm(x.astype(float), axis=1)
    np.testing.assert_allclose(plait.norm(x, axis=1), exact, 1e-7)
    gradient, weights = gradient_of(lambda x: plait.norm(x, axis=1), x)
    np.testing.assert_allclose(gradient, x * (weights / exact)[:, None], 3e-7)
    assert not gradient_of(lambda x: plait.norm(x, axis=1), 0 * x)[0].any()


@each_shape
def test_running_sums(shape):
    x = normal(*shape)
    assert np.array_equal(plait.cumsum(x, 1), x.cumsum(1, float).astype("f4"))
    gradient, weights = gradient_of(lambda x: x.cumsum(1), x)
    assert_close(gradient, weights[:, ::-1].cumsum(1, float)[:, ::-1])


@each_shape
@pytest.mark.parametrize("choices", [2, 10_000])
def test_picking_along_an_axis(shape, choices):
    """With two choices, a long line repeats an index so often that its gradient is a `Sum`."""
    x, reach = normal(*shape), min(choices // 2, shape[1])
    indices = np.random.default_rng(0).integers(-reach, reach, shape)
    assert np.array_equal(plait.take_along_axis(x, indices, 1), np.take_along_axis(x, indices, 1))
    gradient, weights = gradient_of(lambda x: plait.take_along_axis(x, indices, 1), x)
    expected, (outer, _, inner) = np.zeros(shape), np.indices(shape)
    np.add.at(expected, (outer, indices, inner), weights)
    assert_close(gradient, expected)
    with pytest.raises(IndexError, match=rf"\[take_along_axis\] .* got {shape[1]}"):
        plait.take_along_axis(x, np.where(indices == indices.max(), shape[1], indices), 1)


@pytest.mark.parametrize("shape", [(1, 67, 35), (3, 16, 32), (5, 9, 8), (70, 2, 3)], ids=str)
@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0), (1, 2, 0), (2, 0, 1), (1, 0, 2)], ids=str)
def test_transposes_and_reversals(shape, order):
    x = normal(*shape)
    assert np.array_equal(plait.transpose(x, order), x.transpose(order))
    gradient, weights = gradient_of(lambda x: x.transpose(order)[..., ::-1], x)
    assert np.array_equal(gradient, weights[..., ::-1].transpose(np.argsort(order)))


@pytest.mark.parametrize("width", [129, 201, 512, 1030])
def test_broadcasting_along_long_rows(width):
    x, row, column = normal(3, width), normal(width), normal(3, 1)
    assert np.array_equal(plait.tensor(x) * row + column, x * row + column)
    gradient, weights = gradient_of(lambda column: column * x, column)
    assert_close(gradient, (weights * x).sum(1, keepdims=True))
    with plait.Graph(seed=0):
        kept = plait.dropout(np.ones(x.shape), 0.5).numpy()
    with plait.Graph(seed=0):
        assert np.array_equal(plait.dropout(plait.tensor(x) * row, 0.5), kept * (x * row))


def test_integers_and_bools_in_long_rows():
    a, b = np.random.default_rng(0).integers(1, 2**40, (2, 3, 2100))
    ours = plait.tensor(a)
    assert np.array_equal((ours - b[0]) * 3 // b[:, :1] % 7, (a - b[0]) * 3 // b[:, :1] % 7)
    assert np.array_equal(~(ours < b) & (a % 2 == 0)[0], (a >= b) & (a % 2 == 0)[0])
    assert np.array_equal(plait.where(a < b, -ours, b), np.where(a < b, -a, b))
