"""Infinities, NaN, masks, ties and empty tensors, and the accuracy of the fast functions."""

import numpy as np
import pytest
from closeness import assert_close

import plait
from plait import nn

INF, NAN = np.inf, np.nan
SPECIAL = np.float32([-INF, -3e38, -200, -1, -1e-30, 0, 1e-30, 1, 200, 3e38, INF, NAN])

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, at these inputs.

REFERENCES = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "log_sigmoid": lambda x: -np.logaddexp(-x, 0),
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    **{
        name: getattr(np, name)
        for name in ["exp", "log", "tanh", "sqrt", "square", "abs", "floor", "sin", "cos"]
    },
}


def gradient_of(function, values):
    x = plait.Parameter(values)
    with plait.Graph():
        return plait.grad(function(x).sum())[x].numpy()


@pytest.mark.parametrize("name", REFERENCES)
def test_special_values(name):
    expected = REFERENCES[name](SPECIAL.astype(float)).astype(np.float32)
    np.testing.assert_allclose(getattr(plait, name)(SPECIAL), expected, rtol=1e-6, atol=1e-29)


@pytest.mark.parametrize(
    "name", ["add", "subtract", "multiply", "less", "equal", "maximum", "minimum", "power"]
)
def test_special_pairs(name):
    ours = {
        "add": lambda a, b: a + b,
        "subtract": lambda a, b: a - b,
        "multiply": lambda a, b: a * b,
        "less": lambda a, b: a < b,
        "equal": lambda a, b: a == b,
        "power": lambda a, b: a**b,
    }.get(name) or getattr(plait, name)
    got = ours(plait.tensor(SPECIAL[:, None]), SPECIAL)
    np.testing.assert_allclose(got, getattr(np, name)(SPECIAL[:, None], SPECIAL), 1e-6, 1e-37)


@pytest.mark.parametrize(
    ("name", "units"), [("exp", 2), ("tanh", 4), ("sigmoid", 4), ("softplus", 4), ("log", 2)]
)
def test_accuracy_in_units_of_the_last_place(name, units):
    sizes = np.concatenate([np.geomspace(1e-30, 80, 50_000), np.linspace(1e-3, 80, 50_000)])
    x = np.float32(sizes if name == "log" else [sizes, -sizes])
    exact = REFERENCES[name](x.astype(float))
    errors = np.abs(getattr(plait, name)(x).numpy() - exact)
    assert (errors / np.spacing(np.float32(abs(exact)))).max() <= units


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "softplus", "log_sigmoid", "elu", "silu"])
def test_saturated_gradients_are_finite(name):
    assert np.isfinite(gradient_of(getattr(plait, name), [-1e30, -200, 0, 200, 1e30])).all()


@pytest.mark.parametrize("length", [1, 3, 16, 37])
@pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin", "sum"])
def test_reductions_notice_nan_wherever_it_is(name, length):
    x = np.where(np.eye(length), NAN, 1)
    np.testing.assert_array_equal(getattr(plait, name)(x, 1), getattr(np, name)(x, 1))


def test_softmax_and_the_loss_pass_nan_on():
    scores = [0, NAN, 1]
    assert np.isnan(plait.softmax(scores)).all()
    assert np.isnan(plait.logsumexp(scores).item())
    assert np.isnan(plait.cross_entropy(scores, 0).item())


def test_minus_infinity_masks_a_class():
    scores = [0, -INF, 0, -INF]
    assert plait.softmax(scores).tolist() == [0.5, 0, 0.5, 0]
    assert_close(plait.log_softmax(scores), [-np.log(2), -INF, -np.log(2), -INF])
    assert plait.cross_entropy(scores, 1).item() == INF
    for loss in [lambda x: plait.cross_entropy(x, 0), lambda x: -plait.log_softmax(x)[0]]:
        assert_close(gradient_of(loss, scores), [-0.5, 0, 0.5, 0])
    assert_close(gradient_of(plait.logsumexp, scores), [0.5, 0, 0.5, 0])


def test_a_row_that_is_wholly_masked_adds_nothing_to_a_logsumexp():
    scores = [[-INF, -INF], [0, 0]]
    assert plait.logsumexp(scores, 1)[0].item() == -INF
    gradient = gradient_of(lambda x: plait.logsumexp(plait.logsumexp(x, 1)), scores)
    assert_close(gradient, [[0, 0], [0.5, 0.5]])


def test_huge_scores_do_not_overflow():
    assert plait.softmax([1e30, 0, -1e30]).tolist() == [1, 0, 0]
    assert plait.cross_entropy([1e4, 0], 1).item() == 1e4
    assert_close(plait.log_softmax([1e6, 1e6]), [-np.log(2)] * 2)
    assert plait.logsumexp([INF, 0]).item() == INF


@pytest.mark.parametrize("function", [plait.log, plait.sqrt, lambda x: 1 / x, lambda x: x**-0.5])
def test_the_branch_that_where_leaves_out_does_not_spoil_the_gradient(function):
    gradient = gradient_of(lambda x: plait.where(x > 0, function(x), 0), [-1, 0, 1])
    assert gradient[:2].tolist() == [0, 0]


def test_a_result_that_the_loss_does_not_use_does_not_spoil_the_gradient():
    layer = nn.Linear(2, 2)
    with plait.Graph():
        good, _ = (plait.tanh(layer(x)) for x in ([1.0, 2.0], [NAN, INF]))
        assert np.isfinite(plait.grad(good.sum()).norm())


def test_ties_go_to_the_first():
    assert gradient_of(plait.max, [1, 3, 3]).tolist() == [0, 1, 0]
    assert gradient_of(lambda x: plait.maximum(x[0], x[1]), [2, 2]).tolist() == [1, 0]
    assert gradient_of(lambda x: plait.relu(x) + abs(x), [0]).tolist() == [0]


def test_a_long_sum_keeps_its_digits():
    x = np.full(3_000_000, 0.1, np.float32)
    assert plait.mean(x).item() == pytest.approx(0.1, rel=1e-5)


def test_integers_keep_all_of_their_digits():
    big = plait.tensor([2**62 + 1, -5])
    assert (big - 1).tolist() == [2**62, -6]
    assert (big.sum().item(), big.max().item()) == (2**62 - 4, 2**62 + 1)
    assert (big == 2**62).tolist() == [False, False]


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (plait.tanh, (0, 3)),
        (lambda x: x + np.ones(3), (0, 3)),
        (lambda x: x.sum(0), (3,)),
        (lambda x: x.max(1), (0,)),
        (lambda x: x.T @ x, (3, 3)),
        (lambda x: x @ np.ones((3, 2)), (0, 2)),
        (lambda x: np.ones((2, 3)) @ x.T, (2, 0)),
        (lambda x: x[:, [0, 0]], (0, 2)),
        (lambda x: x.T[1], (0,)),
        (lambda x: plait.concat([x, np.zeros((2, 3)), x]), (2, 3)),
        (lambda x: plait.stack([x, x]), (2, 0, 3)),
        (plait.softmax, (0, 3)),
        (plait.dropout, (0, 3)),
        (lambda x: plait.cross_entropy(x, np.zeros(0, int)), (0,)),
        (lambda x: nn.LSTMCell(3, 2)(x)[0], (0, 2)),
    ],
)
def test_empty_tensors(function, shape):
    x = plait.Parameter(np.zeros((0, 3)))
    with plait.Graph():
        y = function(x)
        assert plait.grad(y.sum())[x].shape == (0, 3)
    assert np.array_equal(y, np.zeros(shape))


def test_powers_are_the_c_librarys_at_special_values():
    bases = np.float32([*SPECIAL, -0.0, -2, -0.5, 0.5, 10])
    exponents = np.float32([*SPECIAL, *np.arange(-9, 10) / 2, 0.3, -0.3, 5, -5, 2**24 + 2])
    expected = np.float32(
        [[np.power([a, a], [b, b], dtype=float)[0] for b in exponents] for a in bases]
    )
    got = (plait.tensor(bases[:, None]) ** exponents).numpy()
    np.testing.assert_allclose(got, expected, rtol=3e-7, atol=2e-38)
    assert np.array_equal(np.signbit(got[expected == 0]), np.signbit(expected[expected == 0]))


def test_a_power_that_a_float_can_hold_is_exact():
    bases, exponents = np.arange(-15.0, 16)[:, None], np.arange(7.0)
    assert np.array_equal(plait.tensor(bases) ** exponents, bases**exponents)
    assert (plait.tensor([16.0, 81.0, 625.0]) ** 0.75).tolist() == [8, 27, 125]


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sines_keep_their_digits_beside_their_zeros(name):
    x = np.float32(np.round(np.geomspace(1, 1e8, 5000)) * np.pi / 2)
    np.testing.assert_allclose(getattr(plait, name)(x), getattr(np, name)(x.astype(float)), 2e-7)


def test_remainders_are_exact():
    numbers = np.random.default_rng(0)
    a, b = np.float32(numbers.normal(size=(2, 5000)) * 10 ** numbers.uniform(-3, 3, (2, 5000)))
    a[::2] = np.round(a[::2] / b[::2] * 2) / 2 * b[::2]  # On or beside a multiple, or halfway.
    assert np.array_equal(plait.tensor(a) % b, a % b)
    assert np.array_equal(plait.tensor(a) // b, np.float32(a.astype(float) // b))


@pytest.mark.parametrize(
    "function", [plait.sin, lambda x: x**x, lambda x: 100 % x, lambda x: 1e7 // x]
)
def test_an_element_does_not_depend_on_its_neighbours(function):
    x = np.float32([*SPECIAL, *np.arange(-20, 20) / 4, 1e7])
    alone = [function(plait.tensor(value)).item() for value in x]
    np.testing.assert_array_equal(function(plait.tensor(x)), alone)
