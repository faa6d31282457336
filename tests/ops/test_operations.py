"""Every operation, against NumPy and against finite differences. A case is one line."""

import functools
import math
import operator

import numpy as np
import pytest
from closeness import assert_close

import plait
from plait import _core, nn
from plait.engine._native import operation
from plait.testing import ArrayExecutor, check_gradients

numbers = np.random.default_rng(0)


def normal(*shape):
    return numbers.normal(size=shape).astype(np.float32)


S, V, M, T = normal(), normal(37), normal(5, 37), normal(3, 5, 37)
W, COLUMN, POSITIVE = normal(37, 19), normal(5, 1), np.abs(normal(5, 37)) + 0.1
INTS, DIVISORS = np.array([7, -7, 0, 5, -12]), np.array([2, 2, -3, -5, 5])
MASK, LABELS = normal(5, 37) > 0, np.array([0, 36, 5, 5, 17])
UNIT = 0.9 * np.tanh(M)

erf = np.vectorize(math.erf)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def logsumexp(x, axis=None, keepdims=False):
    return np.log(np.exp(x).sum(axis, keepdims=keepdims))


def log_softmax(x, axis=-1):
    return x - logsumexp(x, axis, keepdims=True)


def gelu_tanh(x, approximate):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def rms_norm(x, weight=1, eps=1e-6):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def by_segment(reduce):
    def reference(x, ids, count):
        return np.array([reduce(x[ids == n], 0) if n in ids else 0 * x[0] for n in range(count)])

    return reference


def segment_softmax(x, ids, count):
    return np.exp(x) / by_segment(np.sum)(np.exp(x), ids, count)[ids]


def scatter_add(x, indices, values, axis=0):
    total = x.copy()
    np.add.at(total, (slice(None),) * axis + (indices,), values)
    return total


def einsum(subscripts, *inputs):
    functions = (functools.partial(module.einsum, subscripts) for module in (plait, np))
    return other("einsum", *functions, *inputs)


def case(name, reference, *inputs, **settings):
    """`plait.name(*inputs, **settings)`, beside the same call of `reference`."""
    return pytest.param(getattr(plait, name), reference, inputs, settings, id=name)


def same(name, function, *inputs):
    """An expression that means the same on tensors and on arrays."""
    return pytest.param(function, function, inputs, {}, id=name)


def other(name, function, reference, *inputs):
    return pytest.param(function, reference, inputs, {}, id=name)


def hinge(x):
    excess = np.maximum(x - x[np.arange(len(x)), LABELS, None] + 0.7, 0)
    return excess.sum(-1, keepdims=True) - 0.7  # The label's own score takes no part.


def huber(x, cutoff):
    return np.where(abs(x) < cutoff, x * x / 2, cutoff * (abs(x) - cutoff / 2))


def binary_log_loss(p, target):
    return -target * np.log(p) - (1 - target) * np.log(1 - p)


def linear_cross_entropy(*inputs, transposed=False, frozen=None):
    labels, settings = LABELS % 19, {"transposed": transposed, "saves_slopes": frozen is not None}

    def ours(x, w=frozen):
        return operation("linear_cross_entropy").apply((x, labels, w), **settings)

    def reference(x, w=frozen):
        return -log_softmax(x @ (w.T if transposed else w))[range(len(x)), labels]

    return other("linear_cross_entropy", ours, reference, *inputs)


def column_affine(w, x, b):
    return x @ w[0] + b


CASES = [
    case("abs", np.abs, M),
    case("abs", np.abs, INTS),
    case("square", np.square, M),
    case("sqrt", np.sqrt, POSITIVE),
    case("exp", np.exp, M),
    case("log", np.log, POSITIVE),
    case("expm1", np.expm1, np.concatenate([V, 1e-9 * V])),
    case("log1p", np.log1p, POSITIVE - 1),
    case("sin", np.sin, 5 * M),
    case("cos", np.cos, 5 * M),
    case("erf", erf, M),
    case("floor", np.floor, 3 * M),
    case("tanh", np.tanh, M),
    case("tanh", np.tanh, S),
    case("tanh", np.tanh, INTS),
    case("sigmoid", sigmoid, 3 * M),
    case("relu", lambda x: np.maximum(x, 0), M),
    case("softplus", lambda x: np.logaddexp(x, 0), 9 * M),
    case("log_sigmoid", lambda x: -np.logaddexp(-x, 0), 9 * M),
    case("leaky_relu", lambda x, slope: np.maximum(x, slope * x), M, slope=0.2),
    case("elu", lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)), M, alpha=2.0),
    case("gelu", lambda x: x * (1 + erf(x / math.sqrt(2))) / 2, M),
    case("gelu", gelu_tanh, 2 * M, approximate="tanh"),
    case("rms_norm", rms_norm, T, V, eps=0.1),
    case("rms_norm", rms_norm, normal(37, 5), normal(5)),
    case("rms_norm", rms_norm, V),
    case("cross_entropy", lambda x, p: -(p * log_softmax(x)).sum(-1), M, POSITIVE),
    case("silu", lambda x: x * sigmoid(x), M),
    case("maximum", np.maximum, M, V),
    case("maximum", np.maximum, INTS, DIVISORS),
    case("minimum", np.minimum, COLUMN, V),
    case("clip", lambda x, low, high: np.clip(x, low, high), M, low=-0.5, high=1),
    case("clip", np.maximum, M, V),
    case("where", np.where, MASK, M, V),
    case("where", np.where, MASK[0], S, T),
    case("where", np.where, INTS > 0, INTS, DIVISORS),
    case("add_n", sum, [M, POSITIVE, M]),
    case("add_n", sum, [S]),
    case("matmul", np.matmul, V, V),
    case("matmul", np.matmul, V, W),
    case("matmul", np.matmul, M, V),
    case("matmul", np.matmul, M, W),
    case("matmul", np.matmul, T, W),
    case("matmul", np.matmul, T, V),
    case("matmul", np.matmul, V, normal(2, 37, 3)),
    case("matmul", np.matmul, M, normal(2, 37, 1)),
    case("matmul", np.matmul, T, normal(2, 1, 37, 4)),
    *[
        case(name, getattr(np, name), T, axis=axis, keepdims=keepdims)
        for name in ["sum", "mean", "max", "min", "argmax", "argmin"]
        for axis, keepdims in [(None, False), (None, True), (0, False), (1, True), (-1, False)]
    ],
    case("sum", np.sum, T, axis=(0, 2)),
    case("sum", np.sum, S),
    case("sum", np.sum, MASK, axis=1),
    case("mean", np.mean, T, axis=(-1, 0), keepdims=True),
    case("mean", np.mean, INTS),
    case("max", np.max, T, axis=(1, 2)),
    case("min", np.min, INTS),
    case("argmax", np.argmax, MASK, axis=1),
    case("segment_sum", lambda x, ids, count: np.eye(count)[ids].T @ x, M, LABELS, count=40),
    case("segment_mean", by_segment(np.mean), M, LABELS, count=40),
    case("segment_max", by_segment(np.max), M, LABELS, count=40),
    case("segment_max", by_segment(np.max), V, np.arange(37) % 5, count=5),
    case("segment_softmax", segment_softmax, T, np.array([2, 0, 2]), count=4),
    case("scatter_add", scatter_add, W, LABELS, normal(5, 19)),
    case("scatter_add", scatter_add, T, np.array([[0, 4], [4, 4]]), V, axis=1),
    case("scatter_add", scatter_add, V, LABELS[1], S),
    case("logaddexp", np.logaddexp, 9 * M, V),
    case("isnan", np.isnan, np.float32([0, np.nan, np.inf])),
    case("isfinite", np.isfinite, np.float32([3e38, np.nan, np.inf, -np.inf])),
    case("isfinite", np.isfinite, INTS),
    *[
        case(name, reference, x, axis=axis, keepdims=keepdims)
        for name, reference, x in [
            ("var", np.var, T),
            ("std", np.std, T),
            ("norm", np.linalg.norm, T),
            ("any", np.any, T > 1.5),
            ("all", np.all, np.floor(T + 2)),
        ]
        for axis, keepdims in [(None, False), (None, True), (1, True), ((-1, 0), False)]
    ],
    case("var", np.var, INTS, ddof=1),
    case("std", np.std, M, axis=0, ddof=1),
    *[
        case("norm", np.linalg.norm, M, ord=order, axis=1)
        for order in [1, 2, 3, 0.5, -2, np.inf, -np.inf]
    ],
    *[
        case("norm", np.linalg.norm, T, ord=order, axis=axis)
        for order in ["fro", 1, -1, np.inf, -np.inf]
        for axis in [(1, 2), (2, 0)]
    ],
    case("norm", np.linalg.norm, INTS, ord=0),
    other(
        "slogdet",
        lambda x: plait.stack(plait.slogdet(x)),
        lambda x: np.stack(np.linalg.slogdet(x)),
        normal(3, 4, 4),
    ),
    *[
        case(name, getattr(np, name), x, axis=axis)
        for name in ["sort", "cumsum"]
        for x, axis in [(M, None), (T, 0), (T, 1), (T, -1), (INTS, 0), (MASK, 1)]
    ],
    *[
        case("argsort", functools.partial(np.argsort, kind="stable"), x, axis=axis)
        for x, axis in [(T, None), (T, 1), (INTS, 0), (MASK, 1)]
    ],
    case("sort", lambda x, descending: -np.sort(-x), M, descending=True),
    other("topk", lambda x: plait.topk(x, 3).values, lambda x: -np.sort(-x)[:, :3], M),
    other(
        "topk", lambda x: plait.topk(x, 2, 1, largest=False)[1], lambda x: x.argsort(1)[:, :2], T
    ),
    einsum("ij,jk->ik", M, W),
    einsum("ij,jk", M, W),
    einsum("ji", M),
    einsum("ii", W[:19]),
    einsum("iji->ji", T[:, :, :3]),
    einsum("i,j->ji", V, V[:4]),
    einsum("ij,ij,ik->", M, POSITIVE, COLUMN),
    einsum(",i", S, V),
    einsum("ij,ij->j", M, COLUMN),
    einsum("hqd, hkd -> hqk", T, T[:, :2]),
    einsum("xi,oij,yj->xyo", M[:, :5], T, M[:2]),
    einsum("...ij,...kj->...ik", T, normal(2, 1, 4, 37)),
    einsum("i...,i...", T, T[:, 0]),
    case("repeat", np.repeat, M, repeats=2),
    case("repeat", np.repeat, T, repeats=[2, 0, 1], axis=0),
    case("binary_cross_entropy", lambda x, t: np.logaddexp(x, 0) - x * t, 9 * M, sigmoid(M[::-1])),
    case("binary_cross_entropy", lambda x, t: np.logaddexp(x, 0) - x * t, M, MASK),
    case("one_hot", lambda labels, count: np.eye(count)[labels], LABELS, count=37),
    case("squeeze", np.squeeze, COLUMN[None]),
    case("squeeze", np.squeeze, COLUMN[None], axis=-1),
    case("expand_dims", np.expand_dims, M, axis=-1),
    case("expand_dims", np.expand_dims, M, axis=(3, 0)),
    case("pad", np.pad, M, pad_width=2),
    case("pad", np.pad, M, pad_width=[(1, 0), (2, 3)], constant_values=[(1, 2), (3, 4)]),
    case("pad", np.pad, INTS, pad_width=(0, 2), constant_values=-100),
    *[
        case("pad", np.pad, M, pad_width=(7, 1), mode=mode)
        for mode in ["edge", "reflect", "symmetric", "wrap"]
    ],
    case("take_along_axis", np.take_along_axis, M, np.stack([LABELS, INTS], 1), axis=1),
    case("take_along_axis", np.take_along_axis, T, np.array([[[4], [-1]]]), axis=1),
    case("take_along_axis", np.take_along_axis, COLUMN, np.array([[4, 0, 2]]), axis=0),
    case("softmax", lambda x: np.exp(log_softmax(x)), V),
    case("softmax", lambda x, axis: np.exp(log_softmax(x, axis)), T, axis=0),
    case("log_softmax", log_softmax, M),
    case("log_softmax", log_softmax, T, axis=1),
    case("logsumexp", logsumexp, T),
    case("logsumexp", logsumexp, M, keepdims=True),
    case("logsumexp", logsumexp, T, axis=0),
    case("logsumexp", logsumexp, T, axis=-1, keepdims=True),
    case("cross_entropy", lambda x, label: -log_softmax(x)[label], V, label=36),
    case("cross_entropy", lambda x, labels: -log_softmax(x)[range(5), labels], M, LABELS),
    case("concat", np.concatenate, [V, V[:3], V]),
    case("concat", np.concatenate, [M, COLUMN], axis=-1),
    case("concat", np.concatenate, [T, T[:, :2]], axis=1),
    case("concat", np.concatenate, [INTS, V]),
    case("stack", np.stack, [S, S]),
    case("stack", np.stack, [M, POSITIVE], axis=1),
    case("stack", np.stack, [MASK, ~MASK], axis=-1),
    other("split", lambda x: plait.split(x, 3)[1], lambda x: np.split(x, 3)[1], T),
    other("split", lambda x: plait.split(x, 5, 1)[4], lambda x: np.split(x, 5, 1)[4], T),
    case("take", np.take, V, LABELS),
    case("take", np.take, M, INTS, axis=1),
    case("take", np.take, T, np.array([[0, -1], [2, 2]]), axis=0),
    case("reshape", lambda x, shape: x.reshape(shape), T, shape=(-1, 15)),
    case("transpose", np.transpose, T),
    case("transpose", np.transpose, T, axes=(1, -1, 0)),
    case("broadcast_to", np.broadcast_to, COLUMN, shape=(2, 5, 3)),
    case("zeros", np.zeros, shape=(2, 3)),
    case("ones", np.ones, shape=4, dtype=bool),
    *[
        same(function.__name__, function, *inputs)
        for function in [operator.add, operator.sub, operator.mul, operator.truediv]
        for inputs in [(M, POSITIVE), (T, V), (COLUMN, V), (S, M), (M, S), (INTS, DIVISORS)]
    ],
    *[
        same(function.__name__, function, *inputs)
        for function in [operator.lt, operator.le, operator.gt, operator.ge, operator.eq]
        for inputs in [(M, M[2]), (INTS, INTS[::-1])]
    ],
    same("ne", operator.ne, M, M[2]),
    same("numbers", lambda x: (2 - x) * 3 + 1 / (x * x + 1.5) - x / 4, M),
    same("numpy scalars", lambda x: np.float64(2) * x + np.int8(3), M),
    same("array first", lambda x: V - M @ x.T @ M * 0.01, M),
    same("neg", operator.neg, M),
    same("neg", operator.neg, INTS),
    same("pow", operator.pow, POSITIVE, V),
    same("pow", lambda x: x**3 + 2**x, M),
    same("floordiv", operator.floordiv, INTS, DIVISORS),
    same("floordiv", operator.floordiv, 5 * M, POSITIVE),
    same("mod", operator.mod, INTS, DIVISORS),
    same("mod", lambda x: x % 0.75, M),
    same("logic", lambda a, b: (a & b) | ~a, MASK, MASK[0]),
    same("mask", operator.mul, M, MASK),
    same("astype", lambda x: (3 * x).astype(int), M),
    same("astype", lambda x: x.astype(bool), INTS),
    same("astype", lambda x: x.astype(float), M),
    same("mask index", operator.getitem, M, MASK),
    same("index", lambda x: x[1:, ::-2, 3], T),
    other("matmul_transposed", operation("matmul_transposed"), lambda x, w: x @ w.T, M, W.T.copy()),
    other("thin_affine", operation("thin_affine"), lambda x, w, b: x @ w + b, M, W, normal(19)),
    linear_cross_entropy(M, W / 4),
    linear_cross_entropy(M, W.T / 4, transposed=True),
    linear_cross_entropy(M, frozen=W / 4),
    other("affine", operation("affine"), lambda x, w, b: x @ w + b, M, W, normal(19)),
    *[
        other(name, operation(name), getattr(np, name.replace("a", "arc", name[0] == "a")), x)
        for names, x in [("tan asin acos atanh", UNIT), ("atan sinh cosh asinh", M)]
        for name in names.split()
    ],
    other("acosh", operation("acosh"), np.arccosh, POSITIVE + 1),
    other("softsign", operation("softsign"), lambda x: x / (1 + abs(x)), M),
    other("round", operation("round"), np.round, 3 * M),
    other("lgamma", operation("lgamma"), np.vectorize(math.lgamma), POSITIVE),
    other("lgamma", operation("lgamma"), np.vectorize(math.lgamma), UNIT / 4 - 2.5),
    other("hinge", lambda x: operation("hinge")(x, LABELS, 0.7), hinge, M),
    other("huber", operation("huber"), huber, M, POSITIVE),
    other("binary_log_loss", operation("binary_log_loss"), binary_log_loss, UNIT / 2 + 0.5, M),
    # With these operands, what they do to the gradient leaves it true.
    other("scale_gradient", lambda x: operation("scale_gradient")(x, 1.0), lambda x: x, M),
    other("straight_through", lambda x: operation("straight_through")(x, x), lambda x: x, M),
    other("chain_rule", operation("chain_rule"), np.multiply, M, V),
    other("column_affine", operation("column_affine"), column_affine, W[None], M, normal(1, 19)),
    other("column_lookup", operation("column_lookup", axis=1), lambda x, i: x[:, i], M[:1], LABELS),
    other(
        "column_pick", operation("column_pick", axis=1), lambda x, i: x[:, i, None], M, LABELS[2]
    ),
]


def each(function, inputs):
    return [each(function, x) if isinstance(x, list) else function(x) for x in inputs]


def as_leaf(array):
    return plait.Parameter(array) if array.dtype.kind == "f" else plait.tensor(array)


def widened(array):
    return array.astype(float) if array.dtype.kind == "f" else array


@pytest.mark.parametrize(("function", "reference", "inputs", "settings"), CASES)
def test_value(function, reference, inputs, settings):
    expected = np.asarray(reference(*each(widened, inputs), **settings))
    at_once = function(*each(plait.tensor, inputs), **settings)
    with plait.Graph() as graph:
        batch = [function(*each(as_leaf, inputs), **settings) for _ in range(3)]
    by_arrays = [ArrayExecutor(graph).value(x) for x in batch[:1] if x.graph]
    for got in [at_once, *batch, *by_arrays]:
        assert got.dtype == {"f": np.float32, "i": np.int64, "b": bool}[expected.dtype.kind]
        assert_close(got, expected, 2e-6)


def has_gradient(function, reference, inputs, settings):
    floats = each(lambda x: x.dtype.kind == "f", inputs)
    result = np.asarray(reference(*inputs, **settings))
    return result.dtype.kind == "f" and any(np.any(flags) for flags in floats)


@pytest.mark.parametrize(
    ("function", "reference", "inputs", "settings"), [c for c in CASES if has_gradient(*c.values)]
)
def test_gradient(function, reference, inputs, settings):
    leaves = each(as_leaf, inputs)
    check_gradients(lambda: function(*leaves, **settings), rtol=1e-4)


cube = plait.custom_op(lambda x: x**3, lambda gradient, output, x: 3 * x**2 * gradient)
lstm, gru, tree = nn.LSTMCell(37, 19), nn.GRUCell(37, 19), nn.TreeLSTM(37, 19)
sequence = nn.LSTM(37, 19)
attention = nn.MultiHeadAttention(37, 1, dropout=0.2)

# These have no twin in NumPy. Their values are tested in files of their own.
GRADIENT_ONLY = {
    "custom_op": cube,
    "dropout": lambda x: plait.dropout(x, 0.3),
    "uniform": lambda x: x * plait.uniform(37),
    "normal": lambda x: x * plait.normal(37),
    "categorical": lambda x: x[0, plait.categorical(x)],
    "decode": lambda x: x[0, plait.nn.CRF(x.shape[1]).freeze().decode(x)],
    "stop_gradient": lambda x: x * plait.stop_gradient(V),
    "attention": lambda x: plait.stack(attention(x, causal=True)),
    "rotary": lambda x: plait.rotary(x, 3, frequencies=[1, 0.1]),
    "layer norm": nn.LayerNorm(37),
    "lstm": lambda x: plait.concat(lstm(x, lstm(x))),
    "lstm over a sequence": lambda x: plait.concat(sequence([x, x * 2, -x])[0]),
    "gru": lambda x: gru(x, gru(x)),
    "tree": lambda x: plait.concat(tree(x, [tree(x), tree(-x)])),
}


@pytest.mark.parametrize("name", GRADIENT_ONLY)
def test_gradient_alone(name):
    check_gradients(GRADIENT_ONLY[name], M, rtol=1e-4)


def test_stop_gradient_passes_the_value_and_no_gradient():
    x = plait.Parameter(V)
    with plait.Graph():
        assert_close(plait.grad((x * plait.stop_gradient(x)).sum())[x], V)


def test_every_operation_has_a_case():
    assert set(plait.ops.__all__) <= {c.id for c in CASES} | set(GRADIENT_ONLY)


def test_every_primitive_has_a_case():
    with plait.Graph() as graph:
        for function, _, inputs, settings in (c.values for c in CASES):
            function(*each(as_leaf, inputs), **settings)
        for function in GRADIENT_ONLY.values():
            function(as_leaf(M))
    used = {primitive for primitive, *_ in graph._export()[1]}
    # A reshape is a view, which never runs. tests/gpu has the copies between devices, and
    # tests/nn/test_cache.py has the pages of a cache, which no graph with gradients uses.
    assert set(_core.primitive_names()) - used - {"to_device", "cached_attention"} == {"reshape"}
