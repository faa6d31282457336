"""Sorting, segments, losses and the like: at unequal lengths, at the extremes, and misused."""

import numpy as np
import pytest
from closeness import assert_close

import plait

INF, NAN = np.inf, np.nan


def thirds(x):
    return np.arange(len(x)) % 3


# Each takes a matrix of any number of rows, and four columns.
ANY_LENGTH = {
    "sort": lambda x: plait.sort(x, 0),
    "topk": lambda x: plait.topk(x, 2).values,
    "cumsum": lambda x: plait.cumsum(x, 0) + plait.cumsum(x, 1),
    "einsum": lambda x: plait.einsum("ij,kj->ki", x, x),
    "pad": lambda x: plait.pad(x, 1),
    "var": lambda x: plait.var(x, 1),
    "std": lambda x: plait.std(x, 1),
    "norm": lambda x: plait.norm(x, axis=0),
    "logaddexp": lambda x: plait.logaddexp(x, 0.5),
    "one_hot": lambda x: x * plait.one_hot(x.argmax(1), 4),
    "any": lambda x: x * (x > 1).any(0) + x * (x > -1).all(0),
    "mask": lambda x: x[thirds(x) != 1],
    "segment_mean": lambda x: plait.segment_mean(x, thirds(x), 4),
    "segment_max": lambda x: plait.segment_max(x, thirds(x), 4),
    "segment_softmax": lambda x: plait.segment_softmax(x, thirds(x), 4),
    "scatter_add": lambda x: plait.scatter_add(np.ones((3, 4)), thirds(x), x),
    "smoothing": lambda x: plait.cross_entropy(x, thirds(x), label_smoothing=0.2, ignore_index=1),
    "soft targets": lambda x: plait.cross_entropy(x, plait.softmax(-x)),
}


def run(function, inputs):
    with plait.Graph() as graph:
        outputs = [function(x * 1) for x in inputs]
        gradients = plait.grad(plait.add_n([plait.sin(y).sum() for y in outputs]))
    return outputs, [gradients[x] for x in inputs], graph.stats().kernel_calls


@pytest.mark.parametrize("name", ANY_LENGTH)
def test_unequal_lengths_batch_and_agree_with_each_alone(name):
    random = np.random.default_rng(0)
    inputs = [plait.Parameter(random.normal(size=(length, 4))) for length in range(12)]
    outputs, gradients, _ = run(ANY_LENGTH[name], inputs)
    for x, output, gradient in zip(inputs, outputs, gradients, strict=True):
        (alone,), (gradient_alone,), _ = run(ANY_LENGTH[name], [x])
        assert_close(output, alone)
        assert_close(gradient, gradient_alone)

    def kernel_calls(inputs):
        constants = [plait.tensor(x) for x in inputs]
        with plait.Graph() as graph:
            outputs = [ANY_LENGTH[name](x) for x in constants]
        outputs[0].numpy()
        return graph.stats().kernel_calls

    assert kernel_calls(inputs[3:]) == kernel_calls(inputs[3:5])


EXTREMES = [
    np.float32([[NAN, 1, -INF, INF], [0, -0.0, NAN, NAN], [INF, INF, 1, 1], [-INF, -INF, 0, 0]]),
    np.float32([[3e30, -4e30], [3e-30, 4e-30], [0, 0]]),
    np.zeros((0, 3), np.float32),
    np.zeros((3, 0), np.float32),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("x", EXTREMES)
@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("name", ["sort", "argsort", "cumsum", "any", "all", "std", "norm"])
def test_extreme_and_empty_inputs(name, axis, x):
    references = {"norm": np.linalg.norm, "argsort": lambda x, axis: x.argsort(axis, "stable")}
    expected = (references.get(name) or getattr(np, name))(x.astype(float), axis=axis)
    np.testing.assert_allclose(getattr(plait, name)(x, axis=axis), expected, 1e-6, strict=False)


def gradient(function, x):
    x = plait.Parameter(x)
    with plait.Graph():
        return plait.grad(function(x).sum())[x].numpy()


def test_ties_keep_their_order_and_nan_is_largest():
    x = [1.0, NAN, 2.0, 1.0, 2.0]
    assert plait.argsort(x, descending=True).tolist() == [1, 2, 4, 0, 3]
    assert plait.topk(x, 2, largest=False).indices.tolist() == [0, 3]
    assert plait.topk(x, 0).values.shape == (0,)
    assert plait.sort([2**62 + 1, 2**62]).tolist() == [2**62, 2**62 + 1]


def test_segments_at_the_extremes():
    rows, ids = [-INF, -5.0, -5.0, 1.0, NAN, 1e4, -INF], [0, 1, 1, 2, 2, 4, 4]
    np.testing.assert_equal(plait.segment_max(rows, ids, 5).numpy(), [-INF, -5, NAN, 0, 1e4])
    assert gradient(lambda x: plait.segment_max(x, ids, 5), rows).tolist() == [1, 1, 0, 0, 1, 1, 0]
    weights = plait.segment_softmax(rows, ids, 5).numpy()
    np.testing.assert_equal(weights, [NAN, 0.5, 0.5, NAN, NAN, 1, 0])
    for function in plait.segment_max, plait.segment_mean:
        assert function(np.zeros((0, 1)), [], 2).tolist() == [[0], [0]]
        assert function(np.zeros((0, 1)), [], 0).shape == (0, 1)


@pytest.mark.parametrize("function", [plait.norm, plait.std, lambda x: plait.norm(x, 3)])
def test_a_length_of_zero_has_a_gradient_of_zero(function):
    assert gradient(function, [0.0, 0.0]).tolist() == [0, 0]


def test_logaddexp_of_infinities():
    a, b = [-INF, -INF, INF, 1e30, NAN], [-INF, 1, INF, 1e30, 0]
    np.testing.assert_equal(plait.logaddexp(a, b).numpy(), np.float32([-INF, 1, INF, 1e30, NAN]))
    assert gradient(lambda x: plait.logaddexp(x, b[:4]), a[:4]).tolist() == [0.5, 0, 0.5, 0.5]


def test_a_singular_matrix_spoils_no_other():
    matrices = [np.ones((2, 2)), np.diag([1e30, -1e30])]
    sign, logarithm = plait.slogdet(matrices)
    assert sign.tolist() == [0, -1]
    assert np.allclose(logarithm, [-INF, 60 * np.log(10)])
    assert np.allclose(1e30 * gradient(lambda x: plait.slogdet(x)[1][1], matrices)[:, 0, 0], [0, 1])
    assert [part.item() for part in plait.slogdet(np.zeros((0, 0)))] == [1, 0]


def test_masks_pick_what_numpy_picks():
    x = np.arange(24).reshape(2, 3, 4)
    rows, plane = np.array([True, False, True]), x[0] % 3 == 0
    keys = [x > 7, x < 0, [False, True], (0, rows), (..., plane), (None, slice(None), rows, 1)]
    for key in [*keys, ([False, True], ..., plane[0]), (slice(None), rows, [0, 3])]:
        assert np.array_equal(plait.tensor(x)[key], x[key])
    with plait.Graph():
        assert np.array_equal((plait.tensor(x) + 0)[plait.tensor(x > 7)], x[x > 7])


def test_smoothing_and_soft_targets_skip_masked_classes():
    for label, options in [(0, {"label_smoothing": 0.2}), ([0.9, 0.1, 0.0], {})]:

        def loss(x, label=label, options=options):
            return plait.cross_entropy(x, label, **options)

        assert loss([1.0, 1.0, -INF]).item() == pytest.approx(np.log(2))
        assert_close(gradient(loss, [1.0, 1.0, -INF]), [-0.4, 0.4, 0])


def test_draws_have_their_distributions_and_need_no_read():
    scores = np.append(np.log([0.1, 0.2, 0.7]) + 1000, -INF)
    with plait.Graph(seed=0) as graph:
        normal, classes = plait.normal(100_000), plait.categorical(np.tile(scores, (100_000, 1)))
    assert graph.stats().nodes == 0
    quantiles = np.quantile(normal.numpy(), [0.02275, 0.5, 0.84134])
    assert np.allclose(quantiles, [-2, 0, 1], atol=0.03)
    assert np.allclose(np.bincount(classes.numpy()) / 100_000, [0.1, 0.2, 0.7], atol=0.005)


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("name", "arguments", "error", "complaint"),
    [
        ("topk", (X, 4), ValueError, "a count from 0 to 3"),
        ("sort", (X, 2), ValueError, "an axis"),
        ("squeeze", (X, 0), ValueError, "axis 0 to have length 1"),
        ("expand_dims", (X, (0, 0)), ValueError, "each axis once"),
        ("any", (X, 2), ValueError, "an axis"),
        ("pad", (X, -1), ValueError, "a width of at least 0"),
        ("pad", (X, (1, 1, 2, 2)), ValueError, "pad_width to be a number, a pair"),
        ("pad", (X, 1, "mean"), ValueError, "a mode among"),
        ("repeat", (X, [1, 2], 1), ValueError, "one count of 0 or more, or 3"),
        ("one_hot", ([3], 3), IndexError, "an index"),
        ("one_hot", ([-1], 3), IndexError, "an index"),
        ("take_along_axis", (X, [[3], [0]]), IndexError, "an index"),
        ("take_along_axis", (X, [0]), ValueError, "indices that match"),
        ("segment_max", (X, [0, 2], 2), IndexError, "an index"),
        ("segment_mean", (X, [0], 2), ValueError, "an id for each row"),
        ("scatter_add", (X, [0], X), ValueError, "values that broadcast"),
        ("norm", (X, 2), ValueError, "one axis, or two"),
        ("slogdet", (X,), ValueError, "square matrices"),
        ("einsum", ("ij,jk", X, X), ValueError, "one length for 'j'"),
        ("einsum", ("ii", X[:1]), ValueError, "one length for 'i'"),
        ("einsum", ("ijk", X), ValueError, "axes 'ijk'"),
        ("einsum", ("ij->k", X), ValueError, "an output of the operands' letters"),
        ("einsum", ("ij,jk", X), ValueError, "2 operands"),
        ("einsum", ("i-j", X), ValueError, "subscripts such as"),
        ("categorical", ([],), ValueError, "at least one class"),
        ("cross_entropy", (X, [0.0, 1.0]), TypeError, "integer labels"),
        ("binary_cross_entropy", (X[:, :1], [0, 1]), ValueError, "targets of shape"),
    ],
)
def test_mistakes(name, arguments, error, complaint):
    with pytest.raises(error, match=rf"^\[{name}\] expected {complaint}"):
        getattr(plait, name)(*arguments)


def test_a_mask_must_fit():
    with pytest.raises(IndexError, match=r"expected a mask of shape \(3,\), got \(2,\)"):
        plait.tensor(X)[:, [True, False]]
