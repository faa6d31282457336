"""The paths that only a GPU has: colliding writes, shared sums, merge passes, NVRTC and cuBLAS."""

import numpy as np
import pytest
from closeness import assert_close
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
    "blocks of columns": lambda x, b: [(x * 2)[:, i : i + 3] * b[:3] for i in (0, 3, 3, 2, 4)],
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


def test_cublas_reads_and_writes_a_matrix_where_it_is(counts):
    a, b = (plait.Parameter(noise(512, 512, seed=seed)).to(GPU) for seed in range(2))
    with counts("product", "sum") as made, plait.Graph():
        assert_close(a @ b, a.numpy() @ b.numpy(), 1e-5)
    assert not any(made.values())


def test_large_products_that_add_to_a_bias_and_to_one_gradient():
    def twice(x, w, b):
        layer, x = plait.engine.internal.operation("affine"), -x
        return [layer(x, w, b) * 2, layer(x, -w, b)]

    assert_as_on_cpu(twice, noise(512, 516), noise(516, 520, seed=1), noise(520))


@pytest.mark.parametrize("rows", [3, 512])
def test_products_round_to_bfloat16_whoever_computes_them(rows):
    a, b = noise(rows, 512), noise(512, 513, seed=1)
    assert_as_on_cpu(lambda a, b: a @ b, a, b, precision="bfloat16")


def test_a_long_inner_axis_is_shared_among_blocks_and_gives_the_same_bits(counts):
    weight, bias = (plait.Parameter(noise(*shape)).to(GPU) for shape in [(1100, 2), (2,)])
    layer, rows = plait.engine.internal.operation("affine"), noise(8200, 1100)
    with counts("product blocks") as made, plait.Graph():
        few = layer(rows[:3], weight, bias).numpy()
    with plait.Graph():
        np.testing.assert_array_equal(layer(rows, weight, bias).numpy()[:3], few)
    assert_close(few, rows[:3] @ weight.numpy() + bias.numpy(), 1e-5)
    assert not made or made["product blocks"] == 5


@pytest.mark.parametrize("shape", [(20_001,), (9001, 3), (3, 9001)])
def test_a_long_sum_is_shared_among_blocks(shape, counts):
    x, axis = noise(*shape), int(np.argmax(shape))
    with counts("sum") as made, plait.Graph(device=GPU):
        assert_close(plait.tensor(x).sum(axis), x.sum(axis, np.float64), 1e-6)
    assert not made or made["sum"] == 2


@pytest.mark.parametrize("shape", [(1000,), (1000, 3)])
def test_a_long_scatter_is_shared_among_threads(shape):
    segments = np.random.default_rng(0).integers(50, size=1000)
    assert_as_on_cpu(lambda x: [plait.segment_sum(x, segments, 50), (-x)[segments]], noise(*shape))


def test_a_compiled_expression_gives_the_same_bits_as_the_interpreter(counts):
    def function(x, y):
        kept = plait.where(x > y, plait.erf(x) * y + 0.3, plait.sigmoid(y) ** 2)
        return plait.dropout(plait.gelu(kept), 0.25)

    arrays = noise(40), noise(40, seed=1)
    first = assert_as_on_cpu(function, *arrays)
    with counts("map_compiled") as made:
        for _ in range(130):
            latest = run_on(GPU, function, arrays)
    assert all(made.values())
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
