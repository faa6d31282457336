import random

import numpy as np
import pytest

import plait


def random_entry(picker, length, array_shape):
    def bound():
        return picker.choice([None, picker.randint(-length - 2, length + 2)])

    def array():
        shape = [picker.choice([1, n, n]) for n in array_shape[picker.randint(0, 1) :]]
        indices = np.random.default_rng(picker.getrandbits(32)).integers(-length, length, shape)
        return picker.choice([indices, indices.astype(np.int16), indices.tolist()])

    return picker.choice(
        [
            lambda: picker.randint(-length, length),  # One in a few is out of range.
            lambda: np.int32(picker.randrange(length)),
            lambda: slice(bound(), bound(), picker.choice([None, 1, 2, -1, -3, 100])),
            lambda: slice(None),
            array,
        ]
    )()


def random_key(picker, shape):
    array_shape = picker.choice([(3,), (2, 3), (1,)])
    entries = [random_entry(picker, length, array_shape) for length in shape]
    start = picker.randint(0, len(shape))
    if picker.random() < 0.3:
        entries[start : picker.randint(start, len(shape))] = [...]
    elif picker.random() < 0.3:
        del entries[start:]
    for _ in range(picker.choice([0, 0, 1, 2])):
        entries.insert(picker.randint(0, len(entries)), None)
    return entries[0] if len(entries) == 1 and picker.random() < 0.7 else tuple(entries)


def with_pending_indices(key):
    if isinstance(key, tuple):
        return tuple(map(with_pending_indices, key))
    return plait.tensor(key) + 0 if isinstance(key, np.ndarray) else key


@pytest.mark.parametrize("seed", range(10))
def test_random_keys_pick_what_numpy_picks(seed):
    picker = random.Random(seed)
    for _ in range(150):
        shape = [picker.randint(1, 5) for _ in range(picker.randint(0, 4))]
        positions = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        key, x = random_key(picker, shape), plait.Parameter(positions)
        try:
            expected = positions[key]
        except IndexError:
            with pytest.raises(IndexError, match=r"^\[index\] expected"):
                x[key]
            continue
        assert np.array_equal(plait.tensor(positions)[key], expected), key
        with plait.Graph():
            picked = picker.choice([x, x * 1])[with_pending_indices(key)]
            gradient = plait.grad(picked.sum())[x]
        assert np.array_equal(picked, expected), key
        counts = np.bincount(np.ravel(expected), minlength=x.size).reshape(shape)
        assert np.array_equal(gradient, counts), key


def test_an_empty_list_picks_nothing():
    x = plait.ones((3, 2))
    assert x[[]].shape == plait.take(x, []).shape == (0, 2)
    assert x[:, []].shape == (3, 0)


def test_an_argmax_indexes_without_a_read():
    table = plait.Parameter(np.eye(3))
    with plait.Graph() as graph:
        row = table[plait.tanh([0.1, 0.7, 0.2]).argmax()]
    assert graph.stats().nodes == 0
    assert row.tolist() == [0, 1, 0]


def test_iterating_gives_rows():
    assert [row.tolist() for row in plait.tensor([[1, 2], [3, 4]])] == [[1, 2], [3, 4]]
