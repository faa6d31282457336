"""Integers stay exact, long sums do not drift, and nothing is chosen where nothing can be."""

import numpy as np
import pytest

import plait
from plait import nn

BIG = 2**40 + np.array([[1, -3, 2], [5, 4, -7]])
SMALL = np.array([[4097, -3], [2, 5], [-1, 7]])


def added_at(x, indices, values):
    np.add.at(x := x.copy(), indices, values)
    return x


# The operation, its operands, and what NumPy does with them.
INTEGER_CASES = {
    "square": (plait.square, [SMALL], np.square),
    "power": (lambda x: x**5, [SMALL], lambda x: x**5),
    "powers": (lambda n: (-2) ** n, [np.array([0, 1, 25, 63])], lambda n: (-2) ** n),
    "relu": (plait.relu, [BIG * [1, -1, 1]], lambda x: np.maximum(x, 0)),
    "floor": (plait.floor, [BIG], lambda x: x),
    "add_n": (lambda *x: plait.add_n(x), [BIG, BIG, BIG > 2**40], lambda *x: sum(x)),
    "matrices": (plait.matmul, [BIG, SMALL], np.matmul),
    "vectors": (plait.matmul, [BIG[0], SMALL[:, 0]], np.matmul),
    "matrix and vector": (plait.matmul, [BIG, SMALL[:, 0]], np.matmul),
    "stacks": (plait.matmul, [BIG, np.stack([SMALL, -SMALL])], np.matmul),
    "empty product": (plait.matmul, [BIG[:, :0], SMALL[:0]], np.matmul),
    "einsum": (
        lambda a, b: plait.einsum("ij,ji", a, b),
        [BIG, SMALL],
        lambda a, b: (a * b.T).sum(),
    ),
    "segment_sum": (
        lambda x: plait.segment_sum(x, [1, 1], 2),
        [BIG],
        lambda x: np.stack([0 * x[0], x.sum(0)]),
    ),
    "segment_max": (
        lambda x: plait.segment_max(x, [1, 1], 2),
        [BIG],
        lambda x: np.stack([0 * x[0], x.max(0)]),
    ),
    "scatter_add": (
        lambda x: plait.scatter_add(x, [0, 0], x),
        [BIG],
        lambda x: added_at(x, [0, 0], x),
    ),
}


@pytest.mark.parametrize("name", INTEGER_CASES)
def test_integers_stay_exact(name):
    operation, arrays, in_numpy = INTEGER_CASES[name]
    results = [operation(*map(plait.tensor, arrays)).numpy()]
    with plait.Graph() as graph:
        batch = [operation(*map(plait.tensor, arrays)) for _ in range(3)]
    results += [x.numpy() for x in batch] + [plait.testing.ArrayExecutor(graph).value(batch[0])]
    for result in results:
        np.testing.assert_array_equal(result, in_numpy(*arrays), strict=True)


def test_the_spread_of_large_integers():
    assert plait.var(BIG, 1).tolist() == pytest.approx(BIG.var(1))
    assert plait.std([-(2**63), 2**63 - 1]).item() == pytest.approx(2.0**63)


@pytest.mark.parametrize(("base", "exponent"), [(2, -1), (2, 63), (-3, 40), (2**32, 2)])
def test_a_power_that_is_no_int64_is_refused(base, exponent):
    with pytest.raises(ValueError, match=r"astype\(float\)"):
        (plait.tensor([base]) ** exponent).numpy()


def test_many_rows_at_one_index_add_up_without_drift():
    count = 30_000  # Added one after another, the sums are off by a part in 10,000.
    ids, rows = np.resize([2, 0, 2], count), np.full((count, 2), 0.1, np.float32)
    expected = np.outer([1, 0, 2], [0.1, 0.1]) * count / 3
    table, matrix = nn.Embedding(3, 2), plait.Parameter(np.ones((3, 2)))
    with plait.Graph():
        sums = plait.segment_sum(rows, ids, 3)
        wrapping = ids - 3 * (np.arange(count) % 2)
        picked = table(ids) + plait.take(matrix.T, wrapping, axis=1).T
        few = table([0, 2]).sum() + table([2, 0]).sum()  # Rows that other lookups add to as well.
        gradients = plait.grad((picked * rows).sum() + few)
    np.testing.assert_allclose(sums.numpy(), expected, 1e-6)
    np.testing.assert_allclose(gradients[matrix].numpy(), expected, 1e-6)
    np.testing.assert_allclose(gradients[table.weight].numpy(), expected + np.c_[[2, 0, 2]], 1e-6)
    with pytest.raises(IndexError, match="from 0 to 1"):
        plait.segment_sum(rows, plait.tensor(ids) + 0, 2).numpy()


@pytest.mark.parametrize("row", [[np.nan, 0], [0, np.nan], [-np.inf, -np.inf], [np.inf, np.inf]])
def test_a_draw_that_has_no_answer_fails_alone(row):
    with plait.Graph():
        bad, good = (plait.categorical([[0, 0], last]) for last in (row, [-np.inf, 0]))
    assert good[1].item() == 1
    with pytest.raises(ValueError, match=r"\[categorical\] expected a class that can be drawn"):
        bad.numpy()


@pytest.mark.parametrize(
    "scores",
    [[[0, -np.inf], [-np.inf, 0]], [[0, 0], [-np.inf, -np.inf], [0, 0]], [[np.nan, 0], [0, 0]]],
)
def test_a_crf_has_no_best_path_where_all_are_ruled_out(scores):
    crf = nn.CRF(2, allowed=lambda previous, following: (previous, following) != (0, 1))
    with plait.Graph():
        bad, good = crf.decode(np.array(scores)), crf.decode(np.array([[0, 1.0], [1, 0]]))
        assert np.isnan(plait.stack(crf.marginals(np.array(scores))).numpy()).all()
    assert good.tolist() == [1, 0]
    with pytest.raises(ValueError, match="rule out every path"):
        bad.numpy()


def test_a_path_that_is_ruled_out_has_an_infinite_loss_and_trains_nothing():
    crf = nn.CRF(2)
    with plait.Graph():
        loss = crf.loss(np.array([[0, -np.inf], [0, 0]]), [1, 0])
        assert loss.item() == np.inf
        with pytest.raises(FloatingPointError):
            plait.optim.SGD(crf.parameters()).step(plait.grad(loss))
