"""Values, dimensions and gradients of every operation, against the real DyNet."""

import inspect
import re
from pathlib import Path

import dynet_programs as programs
import numpy as np
import pytest

import plait.dynet as dy

# In a case, B stands for a batch of 1 and then of 3, and D for each of these shapes.
SHAPES = ["3", "3, 2", "3, 2, 4"]
FUNCTIONS = """abs acos asin asinh atan atanh cos cosh cube elu erf exp flip_gradient log_sigmoid
    logistic nobackprop rectify selu silu sin sinh square tan tanh
    l2_norm squared_norm sum_elems sum_batches mean_batches max_dim min_dim cumsum"""
STEPS = ["floor", "ceil", "round"]

CASES = [
    *[f"{name}(x(D, B))" for name in FUNCTIONS.split()],
    *[f"{name}(positive(D, B))" for name in ("log", "sqrt", "lgamma")],
    *[f"x(1) + nobackprop({name}(x(D, B) * 3, 'zero_gradient'))" for name in STEPS],
    *"""
    acosh(positive(D, B) + 1)
    lgamma(positive(4) * 9 - 1.5)
    elu(x(D, B), 0.3)
    a = x(3); elu(a - nobackprop(a), 2)
    x(1) + nobackprop(silu(x(D, B), 2.0))
    softsign(x(3, B))
    scale_gradient(x(D, B), 0.3)
    argmax(x(4, B), 'zero_gradient')
    argmax(x(4, B), 'straight_through_gradient')
    -x(D, B) * 2 + 1 - 0.5
    x(D, B) / 4
    x(D, B) ** 2
    pow(positive(D), x(1))
    x(D, B) + x(D)
    x(D) - x(D, B)
    x(D, B) + x(3)
    x(1, 2) + x(3, 1, B)
    x(3) + x(3, 1)
    cmult(x(D, B), x(D))
    cmult(x(3), x(D, B))
    cmult(x(D), x(1, B))
    cdiv(x(D, B), positive(D))
    cdiv(x(D, B), positive(3, B))
    bmax(x(D, B), x(D, B))
    bmin(x(D, B), x(D, B))
    a = x(3); bmax(a, a * 2 - nobackprop(a)) + bmin(a, a * 2 - nobackprop(a))
    emax([x(D, B), x(D, B), x(D, B)])
    esum([x(D, B), x(D), x(D, B)])
    esum([x(3), x(3, 1)])
    esum([x(3, 1), x(3)])
    average([x(D, B), x(D, B)])
    logsumexp([x(1, B), x(1, B), x(1, B)])
    logsumexp_dim(x(3, B))
    logsumexp_dim(x(3, 2, B))
    x(2, 3, B) * x(3)
    x(2, 3) * x(3, 4, B)
    x(2, 3, B) * x(3, 1, B)
    x(3, B) * x(1)
    x(3) * x(1, 2, B)
    transpose(x(3, B)) * x(3)
    affine_transform([x(2), x(2, 3), x(3, B)])
    affine_transform([x(2, B), x(2, 3), x(3, 1)])
    affine_transform([x(2), x(2, 3), x(3, 4, B)])
    affine_transform([x(2), x(2, 3), x(3, B), x(2, 4), x(4)])
    affine_transform([x(2, B)])
    colwise_add(x(3, 2, B), x(3))
    colwise_add(x(3, 2, B), x(3, 1, B))
    dot_product(x(D, B), x(D))
    trace_of_product(x(3, 2), x(3, 2))
    contract3d_1d_bias(x(3, 2, 4), x(4, B), x(3, 2))
    contract3d_1d_1d(x(3, 2, 4), x(4), x(2))
    contract3d_1d_1d_bias(x(3, 2, 4), x(4), x(2), x(3))
    inverse(x(3, 3) + inputTensor(3 * np.eye(3)))
    a = x(3, 3); logdet(a * transpose(a) + inputTensor(np.eye(3)))
    std_batches(x(D, b=3))
    moment_batches(x(D, B), 3)
    moment_elems(x(3, 2, B), 2)
    mean_elems(x(3, B)) + mean_elems(x(3, 2, B))
    std_elems(x(3, B)) + std_elems(x(3, 2, B))
    sum_dim(x(D, B), [0])
    sum_dim(x(3, 2, 4, B), [0, 2], True)
    sum_dim(x(3, 2, B), [0, 1])
    mean_dim(x(3, 2, 4, B), [1], False)
    mean_dim(x(D, B), [0], True, 7)
    moment_dim(x(3, 2, 4, B), [1, 2], 3, False)
    moment_dim(x(D, B), [0], 2, True, 5)
    std_dim(x(3, 2, 4, B), [2], False)
    std_dim(x(D, B), [0], True)
    max_dim(x(3, 2, 4, B), 1)
    min_dim(x(3, 2, 4, B), 2)
    cumsum(x(3, 2, 4, B), 1)
    layer_norm(x(3, B), x(3), x(3))
    layer_norm(x(3, 2, B), x(3, 2), x(3, 2))
    weight_norm(x(D), x(1))
    softmax(x(3, B))
    softmax(x(3, 2, B))
    softmax(x(3, 2, B), 1)
    log_softmax(x(3, B))
    log_softmax(x(3, 2, B))
    select_rows(log_softmax(x(5), [0, 3, 4]), [0, 3, 4])
    sparsemax(x(5))
    constrained_softmax(x(5) * 2, positive(5) * 0.2 + 0.17)
    pickneglogsoftmax(x(4), 2)
    pickneglogsoftmax(x(4, 1), 2)
    pickneglogsoftmax_batch(x(4, b=3), [2, 0, 2])
    hinge(x(4), 1)
    hinge(x(4), 1, 0.2)
    hinge_batch(x(4, b=2), [3, 0])
    hinge_dim(x(4, 2, B), [3, 0])
    hinge_dim(x(2, 4, B), [1, 0], 1, 0.5)
    squared_distance(x(D, B), x(D))
    l1_distance(x(D), x(D))
    huber_distance(x(D) * 3, x(D))
    huber_distance(x(D), x(D), 0.4)
    pairwise_rank_loss(x(1, 4, B), x(1, 4, B), 0.3)
    binary_log_loss(positive(3), nobackprop(positive(3)))
    binary_log_loss(positive(3, 2), nobackprop(positive(3, 2)))
    x(1) + poisson_loss(scalarInput(0.4), 3)
    reshape(x(3, 2, B), (2, 3))
    reshape(x(3, 2, b=2), (4,), batch_size=3)
    reshape(x(3, 2, b=2), (12,))
    transpose(x(3, B))
    transpose(x(3, 2, B))
    transpose(x(1, 3, B))
    transpose(x(3, 2, 4, B), [2, 0, 1])
    transpose(x(3), [2, 0, 1])
    concatenate([x(D, B), x(D), x(D, B)])
    concatenate([x(2), x(3, 1)])
    concatenate([x(2, 1), x(3)])
    concatenate([x(3, 2, B), x(3, 1)], d=1)
    concatenate([x(3, 2, B), x(3, 2)], d=2)
    concatenate([x(3, 2, 4, B), x(3, 2, 1)], d=2)
    concatenate_cols([x(D, B), x(D, B)])
    concatenate_cols([x(3), x(3, 2, B)])
    concatenate_cols([x(3, 2), x(3, B)])
    concatenate_to_batch([x(D, B), x(D)])
    x(D, B)[1]
    x(D, B)[-1]
    x(D, B)[1:]
    x(5, 3, B)[::2, 1:]
    x(3, b=4)[1:, 1:3]
    pick(x(D, B), 2)
    pick(x(3, 2, B), 1, 1)
    pick(x(3, 2, 4, B), 3, 2)
    pick_batch(x(D, B), [2, 0, 1])
    pick_batch(x(3, 2, 4, b=2), [1, 0], 1)
    pick_range(x(D, B), 1, 3)
    pick_range(x(3, 2, 4, B), 1, 3, 2)
    pickrange(x(D, B), 0, 2)
    pick_batch_elem(x(D, b=3), 1)
    pick_batch_elems(x(D, b=3), [2, 2, 0, 1])
    select_rows(x(D, B), [2, 0, 2, 1])
    select_cols(x(3, 4, B), [3, 3, 0])
    strided_select(x(4, 3, b=4), [2, 1, 2], [1, 0, 1], [4, 2, 4])
    strided_select(x(D, B), [2], [], [])
    conv2d(x(5, 6, 2, B), x(2, 3, 2, 4), [1, 1])
    conv2d(x(5, 6, 2, B), x(2, 3, 2, 4), [2, 3], False)
    conv2d(x(5, 6), x(3, 2, 1, 2), [1, 1], False)
    conv2d_bias(x(5, 6, 2, B), x(3, 3, 2, 4), x(4), [2, 1])
    conv2d_bias(x(5, 6, 2, B), x(4, 4, 2, 4), x(4), [1, 2], is_valid=False)
    maxpooling2d(x(5, 6, 2, B), [2, 3], [2, 3])
    maxpooling2d(x(5, 6, 2, B), [2, 2], [2, 2], False)
    maxpooling2d(x(4, 4), [2, 2], [1, 1])
    filter1d_narrow(x(3, 5), x(3, 2))
    filter1d_narrow(x(3, 5), x(3, 2, 4))
    kmax_pooling(x(3, 5), 2)
    kmax_pooling(x(5, 3, 2), 3, 0)
    kmh_ngram(x(3, 5), 2)
    fold_rows(x(6, 2), 3)
    fold_rows(x(4))
    circ_conv(x(5), x(5))
    circ_corr(x(4), x(4))
    vanilla_lstm_gates(x(3, B), x(2, B), x(8, 3), x(8, 2), x(8))
    vanilla_lstm_gates_concat([x(1, B), x(2, B)], x(2, B), x(8, 3), x(8, 2), x(8))
    m = inputVector([2, 0]); vanilla_lstm_gates_dropout(x(2), x(2), x(8, 2), x(8, 2), x(8), m, m)
    m = ones(1) * 2; vanilla_lstm_gates_dropout_concat([x(1)], x(1), x(4, 1), x(4, 1), x(4), m, m)
    vanilla_lstm_c(x(2, B), positive(8, B))
    vanilla_lstm_h(x(2, B), positive(8, B))
    dropout(x(D, B), 0)
    x(1) + scalarInput(2) + inputVector([1, 2, 3]) + vecInput(3)
    x(1) + inputTensor(np.arange(24.0).reshape(2, 3, 4))
    x(1) + inputTensor(np.arange(24.0).reshape(2, 3, 4), batched=True)
    x(1) + inputTensor(np.arange(3.0), batched=True)
    x(1) + inputTensor([np.eye(2, 3), np.ones((2, 3))])
    x(1) + inputTensor([[1, 2, 3], [4, 5, 6]])
    x(1) + inputTensorTranspose(np.arange(12.0), (3, 2), 2)
    x(1) + sparse_inputTensor(([0, 1], [2, 1]), [5, 6], (2, 3))
    x(1) + sparse_inputTensor(([0, 1], [2, 1]), [5, 6], (2, 3), True, 1)
    x(1) + one_hot(3, 1) + one_hot(3, [2, 0])
    x(1) + zeros((2, 3), 2) + zeroes(2) + ones((2,)) + constant((2, 3), 4, batch_size=2)
    t = pc.lookup_parameters_from_numpy(np.eye(4, 3)); t[1] + lookup(t, 2) + lookup(t, 0, False)
    t = pc.lookup_parameters_from_numpy(np.eye(4, 3)); t.batch([1, 1]) + lookup_batch(t, [0, 3])
    t = pc.lookup_parameters_from_numpy(np.eye(4, 3)); transpose(t) * t[1]
    p = pc.parameters_from_numpy(np.eye(2, 3)); parameter(p) + const_parameter(p) + p.expr(True)
    """.strip().splitlines(),
]


def variants(case):
    filled = [
        re.sub(r"\bB\b", f"b={batch}", re.sub(r"\bD\b", shape, case.strip()))
        for shape in SHAPES
        for batch in (1, 3)
    ]
    return list(dict.fromkeys(filled))


@pytest.mark.parametrize("case", CASES, ids=str.strip)
def test_operation(oracle, case):
    for source in variants(case):
        print(source)
        oracle.compare(programs.expression, source)


@pytest.mark.parametrize("seed", range(40))
def test_random_composition(oracle, seed):
    oracle.compare(programs.composition, seed, tolerance=1e-3)


# DyNet refuses these, or gets their values or gradients wrong. NumPy has the batch last.
BY_NUMPY = {
    "logsumexp_dim(a, 1)": ((3, 2, 4), lambda a: np.log(np.exp(a).sum(1))),
    "contract3d_1d(a, inputVector([1, 2, 3, 4]))": (
        (3, 2, 4),
        lambda a: a.swapaxes(2, 3) @ [1, 2, 3, 4],
    ),
    "affine_transform([a, ones((3, 2)), ones(2)])": ((3, 4), lambda a: a + 2),
    "silu(a, 2.0)": ((3,), lambda a: a / (1 + np.exp(-2 * a))),
    "poisson_loss(a, 3)": ((1,), lambda a: np.exp(a) - 3 * a + np.log(6)),
    "binary_log_loss(ones(1) * 0.2, a)": ((1,), lambda a: -a * np.log(0.2) - (1 - a) * np.log(0.8)),
    "to_device(a, 'CPU')": ((3,), lambda a: a),
    "softsign(a)": ((3, 2, 4), lambda a: a / (1 + abs(a))),
    "mean_elems(a) + std_elems(a)": (
        (3, 2, 4),
        lambda a: (a.mean((0, 1, 2)) + a.std((0, 1, 2)))[None],
    ),
    "l1_distance(a, zeros(3))": ((3,), lambda a: abs(a).sum(0)[None]),
    "kmh_ngram(a, 2)": ((3, 4), lambda a: a[:, 1:] + a[:, :-1]),
    "logdet(a + inputTensor(3 * np.eye(2)))": (
        (2, 2),
        lambda a: np.log(np.linalg.det(a.T + 3 * np.eye(2)))[None],
    ),
    "floor(a * 3, 'zero_gradient')": ((3,), lambda a: np.floor(a * 3)),
    "ceil(a * 3, 'zero_gradient')": ((3,), lambda a: np.ceil(a * 3)),
    "round(a * 3, 'zero_gradient')": ((3,), lambda a: np.round(a * 3)),
}


@pytest.mark.parametrize("source", BY_NUMPY)
def test_against_numpy_in_a_batch(source):
    (dim, function), rng = BY_NUMPY[source], np.random.default_rng(0)
    values, direction = rng.uniform(-1, 1, (2, *dim, 2))
    a = dy.inputTensor(values, batched=True)
    y = eval(source, vars(dy) | {"a": a, "np": np})
    np.testing.assert_allclose(y.npvalue(), function(values), atol=1e-5, strict=True)
    weights = rng.uniform(-1, 1, y.npvalue().shape)
    dy.sum_batches(dy.dot_product(y, dy.inputTensor(weights, batched=True))).backward(full=True)
    slope = (function(values + 1e-6 * direction) - function(values - 1e-6 * direction)) / 2e-6
    assert (a.gradient() * direction).sum() == pytest.approx((slope * weights).sum(), abs=1e-4)


@pytest.mark.parametrize("name", STEPS)
def test_gradient_goes_straight_through_on_request(pc, name):
    p = pc.add_parameters(1, 0.3)
    (getattr(dy, name)(p, "straight_through_gradient") * 2).backward()
    assert p.grad_as_array() == 2


def test_every_deterministic_operation_has_a_case():
    functions = {name: inspect.unwrap(getattr(dy, name)) for name in dy.__all__}
    files = {
        name: Path(inspect.getfile(f)) for name, f in functions.items() if inspect.isfunction(f)
    }
    names = {n for n, f in files.items() if f.parent.name == "_operations" and f.stem != "random"}
    refused_by_dynet = {"inputMatrix", "matInput"}
    assert names - set(re.findall(r"\w+", " ".join([*CASES, *BY_NUMPY]))) == refused_by_dynet
