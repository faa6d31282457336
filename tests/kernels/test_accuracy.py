"""Every operation against float64, on the inputs that make float32 cancel, overflow or drift."""

import operator

import numpy as np
import pytest
from accuracy import assert_accurate, bands, normal, positive, torch

import plait

F = torch.nn.functional
INF = np.inf
MILLION = 1_000_000

UNARY = {
    **{
        name: getattr(torch, name)
        for name in ["abs", "cos", "erf", "exp", "log", "relu", "sigmoid", "sin", "sqrt", "square"]
    },
    **{name: getattr(F, name) for name in ["elu", "gelu", "leaky_relu", "silu", "softplus"]},
    "expm1": torch.expm1,
    "log1p": torch.log1p,
    "log_sigmoid": F.logsigmoid,
    "tanh": torch.tanh,
}
EXACT = {
    "gelu": lambda x: x * torch.special.erfc(-x * 0.5**0.5) / 2,
    "expm1": lambda x: torch.where(x < -1, x.clamp(max=0).exp() - 1, x.expm1()),
}
SIZES = {
    "tiny": bands(1e-36, 1e-3),
    "ordinary": bands(1e-3, 120),
    "huge": bands(120, 3e38),
    "infinite": np.float32([[-INF], [INF]]),
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_number(name, size):
    x = SIZES[size]
    if name == "silu":  # Just here its sigmoid is a denormal, and kernels flush those to zero.
        x = np.where((x > -93) & (x < -87), -86, x)
    assert_accurate(getattr(plait, name), UNARY[name], [x], EXACT.get(name), by_row=True)


@pytest.mark.parametrize("size", SIZES)
def test_the_tanh_form_of_gelu(size):
    assert_accurate(
        lambda x: plait.gelu(x, approximate="tanh"),
        lambda x: F.gelu(x, approximate="tanh"),
        [SIZES[size]],
        lambda x: x * torch.sigmoid((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)),
        by_row=True,
    )


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "mod"])
@pytest.mark.parametrize(
    ("left", "right"), [(1, 1), (1e-30, 1e-30), (1e30, 1e30), (1e-20, 1e10), (1e9, 1), (1e-30, 1)]
)
def test_functions_of_two_numbers(name, left, right):
    function = getattr(operator, name)
    assert_accurate(function, function, [left * positive(9, 40), right * normal(9, 40)])


@pytest.mark.parametrize("name", ["floordiv", "mod"])
def test_floor_division_and_remainder_are_numpys(name):
    numbers = np.float32([-INF, -1e10, -7, -1, -0.1, -1e-10, 1e-10, 0.1, 1, 3, 6, 1e10, INF])
    function = getattr(operator, name)
    with np.errstate(invalid="ignore"):
        expected = function(numbers[:, None], numbers)
    np.testing.assert_allclose(function(plait.tensor(numbers[:, None]), numbers), expected, 2e-7)


def masked(scores):
    scores[:, 1::2] = -INF
    return scores


SCORES = {
    "ordinary": lambda: normal(6, 40),
    "offset 1e4": lambda: normal(6, 40) + 1e4,
    "offset -1e6": lambda: normal(6, 40) - 1e6,
    "offset 1e8": lambda: normal(6, 40) + 1e8,
    "spread": lambda: normal(6, 40) * 30,
    "huge": lambda: normal(6, 40) * 5e37,
    "confident": lambda: normal(6, 40) + 15 * (np.arange(40) == 0),
    "masked": lambda: masked(normal(6, 40)),
    "long": lambda: normal(1, MILLION),
    "no rows": lambda: normal(0, 3),
    "no scores": lambda: normal(2, 0),
}
OF_SCORES = {
    "softmax": (plait.softmax, lambda x: x.softmax(-1)),
    "log_softmax": (plait.log_softmax, lambda x: x.log_softmax(-1)),
    "logsumexp": (lambda x: plait.logsumexp(x, 1), lambda x: x.logsumexp(1)),
    "cross_entropy": (
        lambda x: plait.cross_entropy(x, [0] * len(x)),
        lambda x: F.cross_entropy(x, torch.zeros(len(x), dtype=int), reduction="none"),
    ),
}


@pytest.mark.parametrize(
    ("name", "scores"),
    [(n, s) for n in OF_SCORES for s in SCORES if (n, s) != ("cross_entropy", "no scores")],
)
def test_softmax_and_its_relatives(name, scores):
    assert_accurate(*OF_SCORES[name], [SCORES[scores]()])


@pytest.mark.parametrize("offset", [1e4, 1e6, 1e8, -1e30])
def test_the_gradient_of_logsumexp_sums_to_one_at_any_offset(offset):
    """PyTorch's does not, so it is no measure here."""
    scores = plait.Parameter([offset, offset])
    with plait.Graph():
        gradient = plait.grad(plait.logsumexp(scores))[scores]
    assert gradient.tolist() == pytest.approx([0.5, 0.5], rel=1e-6)


def same(function, *shapes):
    return function, function, shapes


# Each has a sum of very many terms, in its value or in a gradient.
LONG_SUMS = {
    "sum of all": same(lambda x: x.sum(), (3 * MILLION,)),
    "sum of the last axis": same(lambda x: x.sum(1), (2, MILLION)),
    "sum of the first axis": same(lambda x: x.sum(0), (MILLION, 2)),
    "sum of a middle axis": same(lambda x: x.sum(1), (2, MILLION // 4, 3)),
    "sum of two axes": same(lambda x: x.sum((0, 2)), (MILLION // 2, 2, 2)),
    "mean of the first axis": same(lambda x: x.mean(0), (MILLION, 2)),
    "broadcast number": same(operator.mul, (MILLION,), ()),
    "broadcast row in add": same(operator.add, (MILLION, 2), (2,)),
    "broadcast row in multiply": same(operator.mul, (MILLION, 2), (2,)),
    "broadcast column": same(operator.truediv, (2, MILLION), (2, 1)),
    "broadcast both ways": same(operator.sub, (MILLION // 2, 1), (1, 3)),
    "broadcast in where": (
        lambda x, y: plait.where(x > 0.5, x, y),
        lambda x, y: torch.where(x > 0.5, x, y),
        [(MILLION, 2), (2,)],
    ),
    "broadcast_to": (
        lambda x: plait.broadcast_to(x, (MILLION, 2)),
        lambda x: x.expand(MILLION, 2),
        [(2,)],
    ),
    "one row taken often": same(lambda x: x[np.zeros(MILLION // 4, int)], (3, 2)),
    "dot product": same(operator.matmul, (MILLION,), (MILLION,)),
    "matrix by vector": same(operator.matmul, (2, MILLION), (MILLION,)),
    "vector by matrix": same(operator.matmul, (MILLION // 4,), (MILLION // 4, 4)),
    "long inner axis": same(operator.matmul, (8, MILLION // 8), (MILLION // 8, 8)),
    "many rows": same(operator.matmul, (MILLION // 4, 4), (4, 4)),
    "many columns": same(operator.matmul, (4, 4), (4, MILLION // 4)),
    "many matrices": same(operator.matmul, (MILLION // 16, 2, 4), (4, 4)),
    "add_n": (plait.add_n, lambda x: x.sum(0), [(MILLION // 10, 2)]),
    "add_n of numbers": (plait.add_n, lambda x: x.sum(0), [(MILLION // 10,)]),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_long_sums(name):
    ours, theirs, shapes = LONG_SUMS[name]
    assert_accurate(ours, theirs, [positive(*shape, seed=n) for n, shape in enumerate(shapes)])


@pytest.mark.parametrize("name", ["sum of all", "sum of the first axis", "dot product", "add_n"])
def test_long_sums_of_equal_terms(name):
    """These round the same way at every step, so they drift the most."""
    ours, theirs, shapes = LONG_SUMS[name]
    assert_accurate(ours, theirs, [np.full(shape, 0.1) for shape in shapes])


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x.sum(0), id="sum"),
        pytest.param(lambda x: x.mean(0), id="mean"),
        pytest.param(lambda x: x.mean(1), id="mean of the last axis"),
        pytest.param(lambda x: x.T @ x, id="product"),
    ],
)
@pytest.mark.parametrize(
    "x",
    [
        pytest.param(normal(300, 40) * 1e-18, id="tiny"),
        pytest.param(normal(300, 40) * 1e17, id="huge"),
        pytest.param(normal(300, 40) + 1e6, id="offset"),
        pytest.param(normal(0, 3), id="empty"),
    ],
)
def test_reductions(function, x):
    assert_accurate(function, function, [x])


def test_the_mean_of_integers_does_not_wrap_around():
    assert plait.mean([2**62] * 4).item() == 2.0**62
    assert plait.mean([2**40 + 1, -(2**40)]).item() == 0.5


def test_adams_first_step_is_its_learning_rate():
    weight = plait.Parameter([0.0])
    optimizer = plait.optim.Adam([weight], lr=0.1)
    with plait.Graph():
        optimizer.step(plait.grad((weight * 3).sum()))
    assert weight.item() == pytest.approx(-0.1, rel=1e-6)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        pytest.param(lambda: plait.logsumexp(np.zeros(0)), -INF, id="logsumexp"),
        pytest.param(lambda: plait.softmax(np.zeros((0, 2)), 0), [], id="softmax"),
        pytest.param(lambda: plait.cross_entropy(np.zeros((0, 3)), []), [], id="cross_entropy"),
    ],
)
def test_no_scores(function, expected):
    assert function().tolist() == expected


@pytest.mark.parametrize(("size", "offset"), [(1e-15, 0), (1, 0), (30, 0), (1, 10), (1e15, 0)])
def test_attention_over_many_keys(size, offset):
    def reference(queries, keys, values):
        return (torch.einsum("qhw,khw->hqk", queries, keys) / 2).softmax(-1)[0] @ values[:, 0]

    inputs = [normal(n, 1, 4, seed=seed) * size + offset for seed, n in enumerate([7, 3000, 3000])]
    assert_accurate(lambda *three: plait.attention(*three)[:, 0], reference, inputs)


def test_rotary_positions():
    def reference(x):
        angles = (torch.arange(9) + 30_000).to(x.dtype)[:, None] / torch.tensor([1, 64])
        (a, b), cos, sin = x.chunk(2, 1), angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], 1)

    assert_accurate(lambda x: plait.rotary(x, 30_000, base=4096), reference, [normal(9, 4)])
