"""DyNet's operations against float64, on inputs that make float32 cancel, overflow or drift."""

import numpy as np
import pytest
from accuracy import assert_accurate, bands, cotangent, normal, positive, torch

import plait.dynet as dy

F = torch.nn.functional


def run_dynet(function, inputs):
    model = dy.ParameterCollection()
    parameters = [model.parameters_from_numpy(np.float32(x)) for x in inputs]
    y = function(*parameters)
    value = y.npvalue()
    dy.sum_elems(dy.cmult(y, dy.inputTensor(cotangent(value.shape)))).backward()
    return [value, *(p.grad_as_array() for p in parameters)]


def check(ours, theirs, *inputs, by_row=False):
    """DyNet has no tensor without axes, so a number is a vector of one."""
    assert_accurate(
        ours, lambda *xs: torch.atleast_1d(theirs(*xs)), inputs, by_row=by_row, run=run_dynet
    )


NAMED_ALIKE = "acos acosh asin asinh atan atanh cosh lgamma sinh tan"
UNARY = {
    **{name: getattr(torch, name) for name in NAMED_ALIKE.split()},
    **{name: getattr(F, name) for name in ["elu", "selu", "silu", "softsign"]},
    "cube": lambda x: x**3,
    "log_sigmoid": F.logsigmoid,
}
NEAR_ONE = np.float32([[sign + step] for sign in (-1, 1) for step in (-1e-3, -1e-6, 1e-6, 1e-3)])
SIZES = {
    "tiny": bands(1e-36, 1e-3),
    "ordinary": bands(1e-3, 120),
    "near one": np.repeat(NEAR_ONE, 2, 1),
    "huge": bands(120, 3e38),
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_number(name, size):
    x = SIZES[size]
    if name == "silu":  # Just here its sigmoid is a denormal, and kernels flush those to zero.
        x = np.where((x > -93) & (x < -87), -86, x)
    check(getattr(dy, name), UNARY[name], x, by_row=True)


def layer_norm(x):
    ones = dy.ones(x.dim()[0])
    return dy.layer_norm(x, ones, ones)


OF_A_VECTOR = {
    "sum_elems": (dy.sum_elems, torch.sum),
    "mean_elems": (dy.mean_elems, torch.mean),
    "moment_elems": (lambda x: dy.moment_elems(x, 2), lambda x: (x**2).mean()),
    "std_elems": (dy.std_elems, lambda x: x.std(correction=0)),
    "squared_norm": (dy.squared_norm, lambda x: (x**2).sum()),
    "l2_norm": (dy.l2_norm, torch.linalg.norm),
    "cumsum": (dy.cumsum, lambda x: x.cumsum(0)),
    "softmax": (dy.softmax, lambda x: x.softmax(0)),
    "log_softmax": (dy.log_softmax, lambda x: x.log_softmax(0)),
    "logsumexp_dim": (dy.logsumexp_dim, lambda x: x.logsumexp(0)),
    "pickneglogsoftmax": (lambda x: dy.pickneglogsoftmax(x, 0), lambda x: -x.log_softmax(0)[0]),
    "hinge": (lambda x: dy.hinge(x, 0), lambda x: (x[1:] - x[0] + 1).relu().sum()),
    "layer_norm": (layer_norm, lambda x: (x - x.mean()) / (x.std(correction=0) + 1e-8) + 1),
    "weight_norm": (lambda x: dy.weight_norm(x, dy.ones(1)), lambda x: x / x.norm()),
}
VECTORS = {
    "tiny": positive(300) * 1e-25,
    "huge": positive(300) * 1e25,
    "offset": normal(300) + 1e6,
    "long": positive(500_000),
}


@pytest.mark.parametrize("vector", VECTORS)
@pytest.mark.parametrize("name", OF_A_VECTOR)
def test_functions_of_a_vector(name, vector):
    check(*OF_A_VECTOR[name], VECTORS[vector])


OF_TWO_VECTORS = {
    "dot_product": lambda x, y: (x * y).sum(),
    "squared_distance": lambda x, y: F.mse_loss(x, y, reduction="sum"),
    "l1_distance": lambda x, y: F.l1_loss(x, y, reduction="sum"),
    "huber_distance": lambda x, y: F.huber_loss(x, y, reduction="sum", delta=1.345),
    "pairwise_rank_loss": lambda x, y: (1 - (x - y)).relu(),
    "cdiv": torch.div,
}


@pytest.mark.parametrize("vector", VECTORS)
@pytest.mark.parametrize("name", OF_TWO_VECTORS)
def test_functions_of_two_vectors(name, vector):
    check(getattr(dy, name), OF_TWO_VECTORS[name], VECTORS[vector], VECTORS[vector][::-1].copy())


@pytest.mark.parametrize("target", [0.0, 1.0])
@pytest.mark.parametrize("probability", [1e-10, 1e-5, 0.3, 1 - 1e-6])
def test_binary_log_loss(probability, target):
    check(
        lambda x: dy.binary_log_loss(x, dy.inputVector([target])),
        lambda x: F.binary_cross_entropy(x, torch.full_like(x, target)),
        [probability],
    )


@pytest.mark.parametrize("count", [0, 3, 1000, 1_000_000])
def test_poisson_loss(count):
    check(
        lambda x: dy.poisson_loss(x, count),
        lambda x: -torch.distributions.Poisson(x.exp()).log_prob(torch.full_like(x, count)),
        [np.log(count + 0.5) * 1.001],
    )


@pytest.mark.parametrize("offset", [0, 1e6, 1e20])
def test_sparsemax_depends_only_on_the_gaps_between_scores(offset):
    assert dy.sparsemax(dy.inputVector([offset, offset, -np.inf])).value() == [0.5, 0.5, 0]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("shape", [(2, 300_000), (300_000, 2)])
def test_long_sums_along_an_axis(shape, axis):
    check(lambda x: dy.sum_dim(x, [axis]), lambda x: x.sum(axis), positive(*shape))


@pytest.mark.parametrize("size", [1e-10, 1, 1e10])
def test_functions_of_a_square_matrix(size):
    matrix = size * (normal(40, 40) + 20 * np.eye(40))
    check(dy.logdet, torch.logdet, matrix)
    check(dy.inverse, torch.linalg.inv, matrix)
