import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from closeness import assert_close

import plait
from plait.engine.internal import numpy_equivalents

START = np.array([[0.5, 1.5], [2.0, 1.0]], np.float32)
CALLS = {
    np.concatenate: [
        lambda x: np.concatenate([x, START], axis=1),
        lambda x: np.concatenate((x, x), None),
    ],
    np.stack: [lambda x: np.stack([x, START], axis=-1)],
    np.dot: [lambda x: np.dot(START, x), lambda x: np.dot(x[0], x[1]), lambda x: np.dot(x, 2.0)],
    np.where: [lambda x: np.where(START > 1, x, 0.0)],
    np.clip: [lambda x: np.clip(x, 0.7, None)],
    np.linalg.norm: [np.linalg.norm, lambda x: np.linalg.norm(x, axis=1, keepdims=True)],
    np.outer: [lambda x: np.outer(x, x[0])],
    np.reshape: [lambda x: np.reshape(x, (4, 1))],
    np.expand_dims: [lambda x: np.expand_dims(x, 1)],
    np.broadcast_to: [lambda x: np.broadcast_to(x, (3, 2, 2))],
    np.std: [np.std, lambda x: np.std(x, 0, ddof=1)],
    np.einsum: [lambda x: np.einsum("ij,jk->ki", x, x)],
}


def calls_of(function):
    if getattr(function, "nin", 1) == 2:
        return [lambda x: function(x, START.T), lambda x: function(START.T, x)]
    return CALLS.get(function, [function])


@pytest.mark.parametrize("function", numpy_equivalents, ids=lambda function: function.__name__)
def test_what_plait_has_too_passes_the_gradient_on(function):
    w = plait.Parameter(START + 0.1)
    for call in calls_of(function):
        with plait.Graph():
            result = call(w * 1)
            assert_close(result.numpy(), call(w.numpy()))
            gradient = plait.grad((result * np.float32(1)).sum())[w].numpy()
        moved = w.numpy() + np.diag([1e-6, 0])
        slope = (np.sum(call(moved)) - np.sum(call(w.numpy().astype(float)))) / 1e-6
        assert_close(gradient[0, 0], slope, 1e-3)


@pytest.mark.parametrize(
    "term",
    [
        lambda x: np.arctan(x).sum(),
        lambda x: np.median(x),
        lambda x: np.sum(x, dtype=np.float64),
        lambda x: np.full_like(x, x[0, 0]).sum(),
        lambda x: copy.deepcopy([x])[0].sum(),
        lambda x: pickle.loads(pickle.dumps(x)).sum(),
        lambda x: np.mean([x.sum(), x.sum()]),
        lambda x: np.mean([x.sum(), 0.0]),
        lambda x: np.array([x, x]).sum(),
        lambda x: np.asarray(x).sum(),
        lambda x: np.from_dlpack(x).sum(),
        lambda x: np.add.outer(x[0], x[0]).sum(),
        lambda x: np.add.reduce(x[0]),
        lambda x: np.exp(x, out=np.empty((2, 2), np.float32)).sum(),
        lambda x: np.linalg.norm(x, "nuc"),
        lambda x: plait.tensor([x.sum(), x.sum()]).sum(),
    ],
)
@pytest.mark.parametrize("train", [True, False])
def test_any_other_read_makes_grad_raise_with_its_line(term, train):
    w = plait.Parameter(START)
    with plait.Graph(train=train):
        before = (w * START).sum()
        loss = before + term(w * 3)
        line = rf"test_numpy_calls.py:{term.__code__.co_firstlineno}\b.*x\.numpy\(\)"
        with pytest.raises(RuntimeError, match=line):
            plait.grad(loss)
        assert_close(plait.grad(before / 2)[w], START / 2)


def test_storing_a_tensor_in_an_array_is_a_read_and_converting_it_is_not():
    w, array = plait.Parameter(2.0), np.zeros(1)
    with plait.Graph():
        converted = np.float64(w * 1) + np.fromiter([w * 1], float)
        assert plait.grad((w * converted).sum())[w].item() == 4
        array[0] = w * 1
        with pytest.raises(RuntimeError, match=r"array\[0\] = w"):
            plait.grad((w * array).sum())


def test_a_penalty_in_numpy_is_not_lost_after_map():
    w = plait.Parameter(START)
    losses = plait.map(lambda x: (w * x).sum(), [1.0, 2.0], grad=True)
    with pytest.raises(RuntimeError, match="by NumPy"):
        plait.grad(plait.add_n(losses) + np.square(w).sum())
    with pytest.raises(RuntimeError, match="through NumPy"):
        plait.grad(plait.add_n(losses) + np.asarray(w).sum())


@pytest.mark.parametrize(
    "read",
    [
        lambda x: np.arctan(x.numpy()),
        lambda x: np.arctan(plait.stop_gradient(x)),
        lambda x: np.arctan(plait.ones(2) * 2),
        lambda x: plait.tensor(x),
        lambda x: (np.argmax(x), np.isfinite(x), np.allclose(x, 0), np.zeros_like(x), np.shape(x)),
        lambda x: (np.sum(x), np.ones(2) * x),
    ],
)
def test_what_cuts_nothing_raises_nothing(read):
    w = plait.Parameter(START)
    with plait.Graph():
        read(w * 2)
        assert_close(plait.grad((w * START).sum())[w], START)


@pytest.mark.parametrize(
    "function", [np.all, np.any, np.cumsum, np.squeeze, np.std, np.var, np.exp]
)
def test_numpy_gives_its_own_types_where_nothing_is_trained(function):
    for array in np.float32([[1, 2]]), np.float32(2):
        expected = function(np.asarray(array))
        with plait.Graph(train=False):
            results = [function(plait.Parameter(array) * 1)]
        frozen = plait.Parameter(array)
        frozen.requires_grad = False
        for got in [*results, function(plait.tensor(array)), function(frozen)]:
            assert type(got) is type(expected) and np.array_equal(got, expected)


def test_a_read_on_the_way_to_wrt_is_a_cut():
    x, w = plait.tensor([1.0, 2.0]), plait.Parameter([1.0, 1.0])
    for read in lambda: np.tanh(x), lambda: np.tanh(x * 2):
        with plait.Graph():
            loss = (w * read()).sum()
            assert w in plait.grad(loss)
            with pytest.raises(RuntimeError, match="through NumPy"):
                plait.grad(loss, wrt=[x])


@pytest.mark.parametrize("make", [plait.tensor, lambda values: plait.tensor(values) * 1])
def test_a_read_of_a_tensor_that_has_gone_is_no_cut_of_a_later_one(make):
    with plait.Graph():
        for _ in range(100):
            np.asarray(make([1.0, 2.0]))
        # Some of these take the addresses of those that were read.
        xs = [make([3.0, 4.0]) for _ in range(100)]
        gradients = plait.grad((plait.add_n(xs) * np.array([5.0, 6.0])).sum(), wrt=xs)
        assert all(gradients[x].numpy().tolist() == [5, 6] for x in xs)


def test_map_keeps_the_gradient_though_it_has_no_dropout():
    w = plait.Parameter([0.0])
    losses = plait.map(lambda x: np.exp(w * x).sum(), [1, 2], grad=True)
    assert plait.grad(plait.add_n(losses))[w].item() == 3


@pytest.mark.parametrize(
    "term",
    [
        lambda w: np.square(w).sum(),
        lambda w: np.sqrt(2) * np.sqrt(sum(np.linalg.norm(x) ** 2 for x in [w, w])),
        lambda w: np.add.reduce(w[0] * 2),
        lambda w: np.concatenate([np.tanh(w), START]).T[0, 1],
        lambda w: np.exp(w)[0].dot(START[0]),
        lambda w: (plait.ones(2) @ np.linalg.inv(w)).sum() * 2,
        lambda w: np.sum([plait.square(x).sum() for x in [w, w]]) / 2,
        lambda w: np.mean([np.square(x).sum() for x in [w, w]]),
    ],
)
def test_numpys_work_on_weights_before_a_graph_makes_grad_raise(term):
    def check():
        w = plait.Parameter(START)
        penalty = term(w)
        with plait.Graph():
            line = rf"NumPy at .*test_numpy_calls.py:{term.__code__.co_firstlineno}\b"
            with pytest.raises(RuntimeError, match=line):
                plait.grad(w.sum() + penalty)
            for constant in plait.tensor(penalty), plait.stop_gradient(penalty), float(penalty):
                assert_close(plait.grad((w * START).sum() + constant)[w], START)

    with ThreadPoolExecutor(1) as fresh:  # A thread remembers its latest list of tensors.
        fresh.submit(check).result()


def test_numpys_results_from_weights_serve_as_its_own_do():
    w = plait.Parameter(START)
    norm, plain = np.linalg.norm(w), np.linalg.norm(START)
    shown = [(repr(x), f"{x} {x:.2f}", round(x, 1), hash(x), x > 1) for x in (norm, plain)]
    assert shown[0] == shown[1] and repr(np.abs(w)) == repr(START)
    assert type(pickle.loads(pickle.dumps(norm))) is np.float32
    total = norm
    total += 1
    assert norm == plain and type(np.argsort(np.exp(w))) is np.ndarray
    w.assign(np.clip(w, 0, 1))
    old, zeros = np.copy(w), np.zeros_like(np.exp(w))
    with plait.Graph():
        gradients = plait.grad((w * old * np.float32(2) + zeros).sum())
    assert_close(gradients.clip(norm * 100)[w], 2 * START.clip(0, 1))


@pytest.mark.parametrize(
    "method",
    [
        "sum",
        "mean",
        "std",
        "var",
        "max",
        "prod",
        "trace",
        "cumsum",
        "round",
        "copy",
        "ravel",
        "argmax",
        "tolist",
    ],
)
def test_the_methods_of_a_marked_array_give_numpys_values_and_keep_the_mark(method):
    w = plait.Parameter(START)
    got, expected = getattr(np.abs(w), method)(), getattr(START, method)()
    assert repr(got) == repr(expected)
    if method not in ("argmax", "tolist"):
        with plait.Graph(), pytest.raises(RuntimeError, match="by NumPy"):
            plait.grad(sum(np.ravel(got)) * w.sum())
