"""Products on both sides of every edge of a tile, a panel, a block and a thread's share."""

import ctypes
import random

import numpy as np
import pytest
from closeness import assert_close

import plait
from plait.engine._native import operation

affine = operation("affine")

ROWS = [*range(1, 15), 17, 25, 33, 64, 97, 257, 530]
INNER = [1, 2, 3, 7, 16, 31, 33, 64, 128, 255, 256, 257, 513, 770]
COLUMNS = [1, 2, 3, 4, 5, 8, 9, 15, 16, 17, 24, 47, 63, 64, 65, 127, 129, 200, 384, 521, 1024, 1100]


def sizes():
    """Each listed length at least twice, among others picked at random."""
    picker = random.Random(0)
    for axis, lengths in enumerate([ROWS, INNER, COLUMNS] * 2):
        for length in lengths:
            size = [picker.choice(choices) for choices in (ROWS, INNER, COLUMNS)]
            size[axis % 3] = length
            yield tuple(size)
    # A side that is one number wide has kernels of its own.
    yield from [(530, 1100, 1), (257, 61, 1), (7, 4200, 1), (530, 1, 129), (1, 1, 1100)]
    # Backward takes the long sums of a few rows piece by piece.
    yield from [(13, 7, 513), (19, 33, 1100), (24, 5, 2049)]
    # A tiny product has a kernel of its own.
    yield from [(8, 8, 8), (16, 16, 16), (5, 4, 4), (3, 7, 13), (6, 16, 7), (1, 3, 2)]


# Each gives `x @ w + b`, and is handed `w` in the layout that its name says.
FORMS = {
    "matrix": lambda x, w, b: x @ w + b,
    "rows": lambda x, w, b: plait.stack([affine(row, w, b) for row in x]),
    "rows, transposed": lambda x, w, b: plait.stack([w @ row for row in x]) + b,
    "computed": lambda x, w, b: affine(x * 1, w * 1, b),
}


@pytest.mark.parametrize(("rows", "inner", "columns"), sorted(set(sizes())))
def test_values_and_gradients(rows, inner, columns):
    numbers = np.random.default_rng(0)
    # Small integers multiply and add exactly, in any order.
    x, w, b, dy = (
        numbers.integers(-4, 5, shape).astype(np.float32)
        for shape in [(rows, inner), (inner, columns), (columns,), (rows, columns)]
    )
    expected = x @ w + b, dy @ w.T, x.T @ dy, dy.sum(0)
    for name, form in FORMS.items():
        layout = np.transpose if "transposed" in name else np.asarray
        parameters = [plait.Parameter(array) for array in (x, layout(w), b)]
        with plait.Graph():
            y = form(parameters[0] * 1, *parameters[1:])
            gradients = plait.grad((y * dy).sum())
        dx, dw, db = (gradients[parameter].numpy() for parameter in parameters)
        for got, wanted in zip((y.numpy(), dx, layout(dw), db), expected, strict=True):
            assert np.array_equal(got, wanted), name


@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize(("inner", "columns"), [(5, 3), (64, 128), (130, 70), (300, 521)])
@pytest.mark.parametrize("hogwild", [False, True])
def test_packed_weights_follow_every_change(rows, inner, columns, hogwild):
    numbers = np.random.default_rng(0)
    w = plait.Parameter(numbers.normal(size=(inner, columns)))
    x = plait.Parameter(numbers.normal(size=(rows, inner)))
    optimizer = plait.optim.SGD([w], lr=0.5, hogwild=hogwild)
    for step in range(7):
        dy = numbers.normal(size=(rows, columns))
        with plait.Graph():
            y = x @ w
            gradients = plait.grad((y * dy).sum())
            by_rows = plait.grad(w[1].sum())
        assert_close(y, x.numpy() @ w.numpy())
        assert_close(gradients[x], dy @ w.numpy().T)
        if step == 4:
            w.assign(numbers.normal(size=w.shape))
        elif step > 0:
            optimizer.step(by_rows if step == 3 else gradients)


def test_weights_written_through_a_view_compute_as_they_read():
    weight, x = plait.Parameter(np.ones((64, 64))), np.ones((40, 64), np.float32)
    for _ in range(5):  # Enough uses for the weights to be kept packed.
        x @ weight
    view = weight.numpy()
    for value in 2, 3:
        ctypes.c_float.from_address(view.ctypes.data).value = value
        for _ in range(5):
            assert_close(x @ weight, x @ view)
    del view
    assert (x @ weight)[0, 0].item() == 66


@pytest.mark.parametrize("rows", [3, 7, 13, 30, 48, 70])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("width", "uses"), [(300, 4), (144, 64)])
def test_a_kept_packed_copy_gives_the_same_bits(rows, transposed, width, uses):
    generator = np.random.default_rng(rows)
    weight = plait.Parameter(generator.normal(size=(width, width)))
    inputs = generator.normal(size=(rows, width))

    def product():
        with plait.Graph():
            return plait.stack(
                [weight @ x if transposed else x @ weight for x in map(plait.tensor, inputs)]
            ).tolist()

    first = product()
    assert all(product() == first for _ in range(uses))
