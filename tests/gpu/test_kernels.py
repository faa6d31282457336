"""The paths that only a GPU has: colliding writes, shared sums, merge passes, NVRTC and cuBLAS."""

import numpy as np
import pytest
from gpu.programs import GPU, assert_as_on_cpu, noise, run_on

import plait

COLLISIONS = {
    "one bias": lambda x, b: [plait.tanh(x[i] + b) for i in range(9)],
    "one operand twice": lambda x, b: [(y := x * 2) * y],
    "overlapping slices": lambda x, b: [x.reshape(-1)[i : i + 7] * b for i in range(0, 20, 3)],
    "columns": lambda x, b: [x[:, i] for i in (0, 1, 1, 6)] + [x.T, x[::-1, ::-2]],
    "broadcast rows and columns": lambda x, b: [x * b, x * x[:, :1], x * b[0]],
    "products of overlapping rows": lambda x, b: [x @ x.reshape(-1)[i : i + 7] for i in range(9)],
    "repeated indices": lambda x, b: [(x * 2)[[0, 3, 0, -1, 3]], *[b[[1, 1, 2]] for _ in range(3)]],
    "softmax of one row": lambda x, b: [plait.softmax(x.reshape(-1)[i : i + 7]) for i in (0, 0, 2)],
    "maxima of one array": lambda x, b: [x.max(axis=0), x.max(axis=1), x.max(axis=1), x.max()],
    "running sums": lambda x, b: [plait.cumsum(x, axis) for axis in (0, 1, 1)],
}


@pytest.mark.parametrize("name", COLLISIONS)
def test_colliding_gradients_are_right_and_repeatable(name):
    arrays = noise(9, 7), noise(7)
    first = assert_as_on_cpu(COLLISIONS[name], *arrays)
    for ours, again in zip(first, run_on(GPU, COLLISIONS[name], arrays), strict=True):
        np.testing.assert_array_equal(ours, again)


@pytest.mark.parametrize("shape", [(1, 5000, 1), (3, 700, 2), (2, 257, 40), (130, 33, 1)])
def test_long_axes(shape):
    def along_axis(x):
        rounded = (x * 20).astype(int)  # It has ties.
        reductions = [x.sum(1), x.max(1), x.min(1), rounded.argmax(1), rounded.sum(1)]
        sums = [plait.cumsum(x, 1), plait.cumsum(rounded, 1)]
        return [*reductions, *sums, plait.argsort(rounded, 1), *plait.topk(x, 5, 1)]

    assert_as_on_cpu(along_axis, noise(*shape), tolerance=1e-4)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (33, 65, 129), (70, 31, 3), (512, 520, 516)])
def test_products(sizes):
    rows, inner, columns = sizes
    layer = plait.engine.internal.operation("affine")
    arrays = noise(rows, inner), noise(inner, columns, seed=1), noise(columns)
    # The rows are separate tensors, as those of a batch are.
    assert_as_on_cpu(lambda x, w, b: plait.stack([layer(row, w, b) for row in -x]), *arrays)


def test_large_products_go_to_cublas(count):
    before = count("product")
    assert_as_on_cpu(lambda a, b: a @ b, noise(512, 512), noise(512, 512, seed=1))
    assert count("product") == before


def test_a_compiled_expression_gives_the_same_bits_as_the_interpreter(count):
    def function(x, y):
        kept = plait.where(x > y, plait.erf(x) * y + 0.3, plait.sigmoid(y) ** 2)
        return plait.dropout(plait.gelu(kept), 0.25)

    arrays, before = (noise(40), noise(40, seed=1)), count("map_compiled")
    first = assert_as_on_cpu(function, *arrays)
    for _ in range(130):
        latest = run_on(GPU, function, arrays)
    assert count("map_compiled") > before
    for ours, theirs in zip(first, latest, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_copies_that_are_too_large_to_stage():
    assert_as_on_cpu(lambda x: x * noise(600, 500), noise(600, 500, seed=1))


def test_more_constants_than_one_page_of_staging_holds():
    arrays = [noise(100_000, seed=seed) for seed in range(7)]
    for _ in range(3):
        with plait.Graph(device=GPU):
            joined = plait.concat([plait.tensor(array) for array in arrays])
        np.testing.assert_array_equal(joined.numpy(), np.concatenate(arrays))


@pytest.mark.parametrize("reach", [{}, {"causal": True}, {"window": 3}])
def test_attention(reach):
    def attend(queries, keys, bias):
        queries, keys = plait.rotary(queries, 2), plait.rotary(keys)
        plain = plait.attention(queries, keys, keys, **reach)
        return [plain, plait.attention(queries, keys, keys, bias=bias, dropout=0.2, **reach)]

    assert_as_on_cpu(attend, noise(5, 4, 6), noise(7, 2, 6), noise(4, 1, 7))


def test_a_memory_outlives_its_graph():
    layer, xs = plait.nn.MultiHeadAttention(8, 2), noise(40, 8)
    expected = layer(xs[-1:], xs)[0].numpy()
    with plait.Graph(device=GPU, grad=False):
        prefix = layer.to(GPU).remember(xs[:38])

    def last_output(_):
        return layer(xs[-1:], layer.remember(xs[38:], prefix))[0].numpy()

    np.testing.assert_allclose(plait.map(last_output, range(2)), [expected] * 2, atol=1e-5)
