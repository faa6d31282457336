"""An operation that a graph has seen before takes a shorter way, which must check just as much."""

import numpy as np
import pytest

import plait
from plait import nn


@pytest.mark.parametrize("bad", [3, -4, 2**40])
def test_an_index_is_checked_each_time(bad):
    table = nn.Embedding(3, 3)
    with plait.Graph():
        scores = table(0) * 2
        for call in table, scores.__getitem__, lambda label: plait.cross_entropy(scores, label):
            for index in 0, 1, 2:
                call(index)
            with pytest.raises(IndexError):
                call(bad)


def test_one_operation_takes_a_row_as_a_view_or_from_a_table():
    weights = plait.Parameter(np.arange(6.0).reshape(3, 2))
    with plait.Graph():
        doubled = weights * np.full((3, 2), 2.0)
        rows = [source[index] for index in (0, 2, -1, 1) for source in (weights, doubled)]
        gradient = plait.grad(plait.add_n(rows).sum())[weights]
        assert [row.tolist()[0] for row in rows] == [0, 0, 4, 8, 4, 8, 2, 4]
    assert gradient.tolist() == [[3, 3], [3, 3], [6, 6]]


def test_an_operation_keeps_apart_more_operands_than_it_remembers():
    numbers = np.random.default_rng(0)
    arrays = [numbers.integers(9, size=(1 + at % 40, 1 + at // 40)) for at in range(600)]
    with plait.Graph():
        for _ in range(2):
            for at, array in enumerate(arrays):
                x = plait.tensor(array) * 1
                joined = plait.concat([x] * (1 + at % 5)) + x[0]
                assert np.array_equal(joined.numpy(), np.tile(array, (1 + at % 5, 1)) + array[0])


def test_a_product_with_a_transpose_is_not_taken_for_one_without():
    matrix = np.arange(4.0).reshape(2, 2)
    weights = plait.Parameter(matrix)
    with plait.Graph(grad=False):
        x = plait.tensor([1.0, 10.0]) * 1
        for _ in range(3):
            assert (x @ weights.T).tolist() == [10, 32]
            assert (x @ weights).tolist() == [20, 31]
