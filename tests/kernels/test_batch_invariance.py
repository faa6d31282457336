"""A product gives a row the same bits alone, in any batch, and on any number of cores."""

import numpy as np
import pytest

import plait
from plait.engine.internal import encoded_parameter

# Each is given the weights with the inner axis where its name has it.
FORMS = {
    "x @ w": lambda x, w: x @ w,
    "w @ x": lambda x, w: w @ x,
    "x @ w.T": lambda x, w: x @ w.T,
}
FORMATS = [
    ("float32", "float32"),
    ("float32", "bfloat16"),
    ("bfloat16", "float32"),
    ("int8", "float32"),
    ("int4", "float32"),
]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def frozen(matrix, weights="float32", is_table=False):
    parameter = encoded_parameter(matrix, weights, "w", is_table)
    parameter.requires_grad = False
    return parameter


@pytest.mark.parametrize(
    ("inner", "columns"), [(1, 20), (50, 3), (127, 70), (128, 83), (300, 1), (700, 530), (4200, 21)]
)
@pytest.mark.parametrize(("weights", "precision"), FORMATS)
@pytest.mark.parametrize("form", FORMS)
def test_a_row_has_the_same_bits_in_any_batch(form, weights, precision, inner, columns):
    matrix, xs = normal(inner, columns), normal(100, inner)
    w = frozen(matrix if form == "x @ w" else matrix.T, weights, is_table=form == "x @ w.T")

    def run(rows):
        with plait.Graph(precision=precision):
            return plait.stack([FORMS[form](plait.tensor(x), w) for x in rows]).numpy()

    alone = np.concatenate([run(xs[at : at + 1]) for at in range(5)])
    for count in 2, 5, 9, 16, 100:
        np.testing.assert_array_equal(run(xs[:count])[:5], alone[:count])


@pytest.mark.parametrize(("weights", "precision"), FORMATS)
@pytest.mark.parametrize("form", ["x @ w", "x @ w.T"])
def test_the_number_of_cores_changes_no_bit(form, weights, precision):
    w, x, before = frozen(normal(900, 900), weights), normal(200, 900), plait.get_num_threads()
    results = []
    try:
        for threads in 1, 4:
            plait.set_num_threads(threads)
            with plait.Graph(precision=precision):
                results.append(FORMS[form](plait.tensor(x), w).numpy())
    finally:
        plait.set_num_threads(before)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("weights", ["float32", "int8"])
def test_a_product_reads_a_transposed_parameter_where_it_lies(weights):
    table, x = frozen(normal(3000, 200), weights, is_table=True), plait.Parameter(normal(3, 200))
    with plait.Graph(), plait.profile() as report:
        for _ in range(2):
            y = x @ table.T
            np.testing.assert_array_equal(y, plait.stack([table @ row for row in x]))
        gradient = plait.grad(y.sum())[x].numpy()
    assert "strided" not in str(report)
    np.testing.assert_allclose(gradient[0], table.numpy().sum(0), atol=1.5)


def test_a_transpose_that_a_product_passed_by_is_still_there():
    matrix, x = normal(20, 12), normal(3, 12)
    for w in frozen(matrix), frozen(matrix, "int8"):
        with plait.Graph():
            held = w.T
            y, doubled = x @ held, w.T * 2
            np.testing.assert_allclose(y, x @ w.numpy().T, atol=0.1)
            np.testing.assert_array_equal([held, doubled / 2], [w.numpy().T] * 2)
            np.testing.assert_allclose(x.T @ (x @ w.reshape(20, 12).T), x.T @ y, atol=0.5)


def test_a_transpose_that_takes_a_gradient_gets_it():
    w, x = plait.Parameter(normal(20, 12)), normal(12)
    with plait.Graph():
        transposed = w.T
        gradient = plait.grad((x @ transposed).sum(), wrt=[transposed])[transposed]
        np.testing.assert_array_equal(gradient, np.outer(x, np.ones(20)))


def test_a_very_long_sum_stays_accurate():
    length, tenth = 1_000_000, np.float32(0.1)
    x, w = plait.Parameter(np.ones((2, length))), plait.Parameter(np.full((length, 5), tenth))
    small = plait.Parameter(np.ones((5, 2)))
    with plait.Graph():
        np.testing.assert_allclose(x @ w, length * float(tenth), rtol=5e-6)
        np.testing.assert_allclose(
            plait.grad((w @ small).sum())[small], length * float(tenth), rtol=5e-6
        )
