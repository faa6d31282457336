"""`plait.quantize`: what its copies compute, and what they refuse."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest

import plait
from plait import nn, optim


class Holder(nn.Module):
    def __init__(self, **members):
        vars(self).update(members)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


# How far off each format puts normally distributed weights.
ERRORS = {"bfloat16": 0.003, "int8": 0.01, "int4": 0.085}
each_format = pytest.mark.parametrize("weights", ERRORS)


def narrowed(matrix, weights="int8", is_table=False):
    model = (
        nn.Embedding.from_vectors(matrix) if is_table else Holder(weight=plait.Parameter(matrix))
    )
    return plait.quantize(model, weights=weights).weight


def error(got, wanted, axis=None):
    """The relative error, or the worst of those along an axis."""
    difference = np.linalg.norm(np.asarray(got) - wanted, axis=axis)
    return np.max(difference / np.linalg.norm(wanted, axis=axis))


def int8_names(model):
    return [name for name, array in model.state_dict().items() if array.dtype == np.int8]


@pytest.mark.parametrize(
    ("rows", "inner", "columns"),
    [(1, 8, 8), (5, 37, 9), (64, 384, 100), (500, 50, 200), (4, 5000, 20)],
)
@pytest.mark.parametrize("is_table", [False, True])
@each_format
def test_products_are_close_on_either_side(rows, inner, columns, is_table, weights):
    w, x, v = normal(inner, columns), normal(rows, inner), normal(columns)
    weight = narrowed(w, weights, is_table)
    decoded = weight.numpy()
    assert 0 < error(decoded, w) < ERRORS[weights]
    assert error(x @ weight, x @ decoded) < 0.015
    assert error(weight @ v, decoded @ v) < 0.015
    np.testing.assert_array_equal(weight[[inner - 1, 1]], decoded[[-1, 1]])


def test_an_outlier_among_the_inputs_leaves_the_others_their_share():
    w, x = normal(256, 100), normal(8, 256)
    x[:, 7] = 100
    weight = narrowed(w)
    others = (x @ weight).numpy() - 100 * weight.numpy()[7]
    x[:, 7] = 0
    assert error(others, x @ w) < 0.06


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_direction_that_all_of_a_tables_rows_share_takes_no_codes(weights):
    common, spread = 20 * normal(128), normal(500, 128)
    spread -= spread.mean(0)
    table = narrowed(common + spread, weights, is_table=True)
    assert error(table.numpy() - common, spread) < ERRORS[weights]


def test_rows_and_columns_of_very_different_sizes_keep_their_accuracy():
    rows, columns = np.logspace(-3, 3, 64)[:, None], np.logspace(-3, 3, 48)
    w = normal(64, 48)
    decoded = narrowed(w * rows * columns).numpy() / rows / columns
    assert max(error(decoded, w, axis=0), error(decoded, w, axis=1)) < 0.02


@each_format
def test_an_example_gets_the_same_bits_in_any_batch(weights):
    plait.seed(0)
    layer = plait.quantize(nn.Linear(70, 300), weights=weights)
    xs = normal(200, 70) * np.logspace(-20, 20, 200, dtype=np.float32)[:, None]
    alone = [layer(x).numpy() for x in xs]
    np.testing.assert_array_equal(layer(xs).numpy(), alone)
    np.testing.assert_array_equal(plait.map(lambda x: layer(x).numpy(), xs, threads=2), alone)


def test_zeros_stay_zero_and_nan_spoils_only_its_own_row():
    w, x = normal(20, 12), normal(4, 20)
    w[3], w[:, 5], x[0], x[1, 7], x[2, 19] = 0, 0, 0, np.nan, np.inf
    y = (x @ narrowed(w)).numpy()
    assert not y[0].any()
    assert np.isnan(y[1:3]).all()
    assert y[3, 5] == 0
    assert error(y[3], x[3] @ w) < 0.03
    assert not (x[3] @ narrowed(np.zeros((20, 12)))).numpy().any()


@pytest.mark.parametrize("freeze", [False, True])
def test_a_table_is_read_by_rows(freeze):
    vectors = normal(101, 37) * np.logspace(-4, 4, 101)[:, None]
    table = plait.quantize(nn.Embedding.from_vectors(vectors, freeze=freeze))
    decoded = table.weight.numpy()
    assert int8_names(table) == ["weight"]
    assert error(decoded, vectors, axis=1) < 0.012
    with plait.Graph():
        np.testing.assert_array_equal(table([[100, 0], [3, 3]]), decoded[[[100, 0], [3, 3]]])
        np.testing.assert_array_equal([table(7), table.weight[-2]], decoded[[7, -2]])
        with pytest.raises(IndexError, match="from 0 to 100, got 101"):
            table(plait.tensor(100) + 1).numpy()


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w * 2,
        lambda w: w.T,
        lambda w: w[2:5],
        lambda w: w[:, 3],
        lambda w: w.reshape(-1),
        lambda w: w.astype(bool),
        lambda w: w.sum(0),
        lambda w: plait.concat([w, w]),
        lambda w: w @ normal(12, 3),
    ],
)
def test_other_operations_see_the_decoded_floats(use):
    weight = narrowed(normal(10, 12))
    with plait.Graph():
        beside_another_cast = plait.tensor(normal(4)).astype(np.float32)
        np.testing.assert_array_equal(use(weight), use(plait.tensor(weight.numpy())))
        np.testing.assert_array_equal(beside_another_cast, normal(4))


@pytest.mark.parametrize(
    ("make", "run"),
    [
        (lambda: nn.LSTM(16, 24, 2, bidirectional=True), lambda m, xs: plait.stack(m(xs)[0])),
        (lambda: nn.GRU(16, 24), lambda m, xs: plait.stack(m(xs)[0])),
        (lambda: nn.Conv1d(16, 24, 3), lambda m, xs: plait.stack(m(xs))),
        (lambda: nn.MultiHeadAttention(16, 2), lambda m, xs: plait.stack(m(xs))),
        (lambda: nn.TreeLSTM(16, 24, 2), lambda m, xs: m(xs[0], [m(xs[1]), m(xs[2])])[0]),
    ],
)
def test_layers_work_as_before(make, run):
    plait.seed(0)
    model, xs = make(), normal(6, 16)
    with plait.Graph():
        assert 0 < error(run(plait.quantize(model), xs), run(model, xs).numpy()) < 0.05


@pytest.mark.parametrize("options", [{}, {"passes": False}, {"check_finite": True}])
def test_merged_and_compiled_products_read_int8_too(options):
    a, b, x = narrowed(normal(12, 12)), narrowed(normal(12, 12, seed=1)), plait.tensor(normal(12))

    def products(x):
        x = x + 0
        return plait.stack([x @ a, x @ b, a @ x, b @ x, a[3], (b * 2)[1]])

    wanted = products(x).numpy()
    with plait.Graph(**options):
        np.testing.assert_array_equal(products(x), wanted)
        np.testing.assert_array_equal(plait.compile(products)(x), wanted)


@each_format
def test_gradients_pass_through_to_what_comes_before(weights):
    w, x, slope = normal(30, 20), plait.Parameter(normal(5, 30)), normal(5, 20)
    with plait.Graph():
        gradients = plait.grad((x @ narrowed(w, weights) * slope).sum())
    assert list(gradients) == [x]
    assert error(gradients[x], slope @ w.T) < 0.01 + ERRORS[weights]


@each_format
@pytest.mark.parametrize("is_table", [False, True])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_gradient_keeps_the_tail_of_a_softmax(weights, is_table, create_graph):
    w, x = normal(64, 2100), plait.Parameter(normal(3, 64))
    w[:, 1000:] += normal(64, 1)  # As rare words do, these point one way.
    slope = np.zeros((3, 2100), np.float32)
    slope[:, 0], slope[:, 1000:] = -1, 1 / 1100
    matrix = narrowed(w.T if is_table else w, weights, is_table)
    with plait.Graph():
        scores = x @ (matrix.T if is_table else matrix)
        found = plait.grad((scores * slope).sum(), create_graph=create_graph)[x].numpy()
    assert error(found, slope @ (matrix.numpy() if is_table else matrix.numpy().T)) < 0.02


def test_the_copy_keeps_ties_and_is_independent():
    table = nn.Embedding(20, 16)
    model = Holder(table=table, again=[table.weight], head=nn.Linear(16, 3), words=["a"])
    before = {name: array.copy() for name, array in model.state_dict().items()}
    small = plait.quantize(model)
    small.head.bias.assign([1, 2, 3])
    assert small.again[0] is small.table.weight
    assert small.words == ["a"]
    assert int8_names(small) == int8_names(plait.quantize(small)) == ["table.weight"]
    assert not any(parameter.requires_grad for parameter in small.parameters())
    assert all(parameter.requires_grad for parameter in model.parameters())
    np.testing.assert_equal(model.state_dict(), before)


@pytest.mark.parametrize(("weights", "bits"), [("bfloat16", 16), ("int8", 8), ("int4", 4.5)])
def test_a_matrix_is_held_once_however_it_is_used(weights, bits):
    def held():
        gc.collect()
        return plait.memory.default_pool().stats().used

    start = held()
    small = plait.quantize(
        Holder(layer=nn.Linear(1000, 500), table=nn.Embedding(500, 1000)), weights=weights
    )
    for _ in range(5):
        y = small.layer(small.table(list(range(50))))
        (
            y @ small.table.weight
            + small.table.weight @ (small.layer.weight @ y[0]) @ small.table.weight
        ).numpy()
    del y
    assert 1 < (held() - start) * 8 / (2 * 1000 * 500 * bits) < 1.12


def test_skip_takes_parameters_and_modules():
    model = Holder(a=nn.Linear(8, 8), b=[nn.GRUCell(8, 8)], c=nn.GRUCell(8, 8), crf=nn.CRF(9))
    assert int8_names(plait.quantize(model, skip=["b", "c.input_weight"])) == [
        "a.weight",
        "c.state_weight",
    ]
    with pytest.raises(ValueError, match="to skip, got 'd'"):
        plait.quantize(model, skip=["d"])
    with pytest.raises(TypeError, match="expected a list of names"):
        plait.quantize(model, skip="a")


@pytest.mark.parametrize("mask", [-30, -100, -10_000, -1e30])
@pytest.mark.parametrize("share", [0.05, 0.5, 0.9])
def test_a_matrix_with_masks_stays_in_float32(mask, share):
    masked = np.where(np.random.default_rng(0).random((24, 24)) < share, mask, normal(24, 24))
    twice = normal(24, 24)
    twice[[3, 7], [5, 2]] = min(mask, -10_000)
    matrices = {"masked": masked, "twice": twice, "plain": normal(24, 24)}
    model = Holder(**{name: plait.Parameter(matrix) for name, matrix in matrices.items()})
    model.table = nn.Embedding.from_vectors(masked)
    state = plait.quantize(model).state_dict()
    assert [name for name, array in state.items() if array.dtype == np.int8] == ["plain"]
    assert np.array_equal(state["twice"], twice)


@pytest.mark.parametrize("length", [8, 24, 100])
@pytest.mark.parametrize("masks", [[-30], [-60], [-30, -10_000]])
def test_the_weights_among_masks_are_never_lost(length, masks):
    random = np.random.default_rng(0)
    for count in [1, 2, 3, length, length**2 // 2, length**2 - length, length**2 - 1] * 3:
        weights = random.choice(np.float32(masks), (length, length))
        ordinary = random.permutation(length**2)[:count]
        weights.flat[ordinary] = random.normal(size=count)
        model = Holder(matrix=plait.Parameter(weights), plain=nn.Linear(8, 8))
        model.table = nn.Embedding.from_vectors(weights)
        small = plait.quantize(model)
        for found in small.matrix, small.table.weight:
            assert np.abs(found.numpy() - weights).flat[ordinary].max() < 0.2


def test_a_lone_outlier_such_as_training_leaves_is_no_mask():
    weights = np.float32(np.random.default_rng(0).normal(size=(384, 384)))
    weights[3, 5] = 30
    assert plait.quantize(Holder(w=plait.Parameter(weights))).state_dict()["w"].dtype == np.int8


def test_weights_that_int8_cannot_hold_are_named():
    w = normal(20, 20)
    w[np.arange(20), np.arange(20)] = -10_000
    with pytest.raises(ValueError, match=r"\[load\] .* in weight that are lost.*skip="):
        plait.quantize(nn.Linear(20, 20, bias=False)).load_state_dict({"weight": w})
    w[0, 0] = -np.inf
    with pytest.raises(ValueError, match="got NaN or infinity in weight"):
        narrowed(w)
    with pytest.warns(UserWarning, match="all float32"):
        plait.quantize(nn.Linear(100, 2))
    with pytest.raises(TypeError, match=r"expected a plait\.nn\.Module"):
        plait.quantize({"weight": plait.Parameter(w)})


def test_it_cannot_be_trained():
    small = plait.quantize(nn.Linear(8, 8))
    with pytest.raises(ValueError, match="cannot be trained"):
        small.unfreeze()
    with pytest.raises(ValueError, match="cannot be trained"):
        small.weight.requires_grad = True
    before = small.weight.numpy()
    small.bias.requires_grad = True
    optimizer = optim.AdamW(small.parameters(), lr=0.1)
    with plait.Graph():
        optimizer.step(plait.grad(small(normal(8)).sum()))
    assert small.bias.numpy().all()
    np.testing.assert_array_equal(small.weight.numpy(), before)


def test_assign_quantizes_the_new_weights():
    weight, new, v = narrowed(normal(10, 12)), normal(10, 12, seed=1), normal(12)
    weight.assign(new)
    assert error(weight @ v, new @ v) < 0.03
    with pytest.raises(ValueError, match=r"expected shape \(10, 12\)"):
        weight.assign(new.T)


PRODUCTS = """
import sys, numpy as np, plait
plait.seed(0)
layer, x = plait.nn.Linear(300, 70), np.random.default_rng(0).standard_normal((13, 300))
with plait.Graph(precision="bfloat16"):
    layers = [plait.quantize(layer, weights=one) for one in ("int8", "int4", "bfloat16")]
    np.save(sys.argv[1], [one(x).numpy() for one in [*layers, layer]])
print(plait.instruction_set("int8"), plait.instruction_set("bfloat16"))
"""


def test_a_processor_without_the_instructions_gives_the_same_results(tmp_path):
    def run(ceiling):
        path, variables = tmp_path / f"y{ceiling}.npy", os.environ | {"PLAIT_ISA": ceiling}
        names = subprocess.check_output([sys.executable, "-c", PRODUCTS, path], env=variables)
        return names.decode().split(), np.load(path)

    (names, plain), (_, best) = run("baseline"), run("")
    assert names == ["baseline", "baseline"]
    np.testing.assert_array_equal(best[:2], plain[:2])
    np.testing.assert_allclose(best[2:], plain[2:], atol=1e-5)


def test_a_compiled_module_gives_a_compiled_copy():
    layer, x = plait.nn.Linear(16, 16), np.ones(16)
    small = plait.quantize(plait.compile(layer))
    with plait.Graph():
        assert small(x).tolist() == plait.quantize(layer)(x).tolist()
    assert repr(small).startswith("<compiled")


@each_format
def test_a_format_is_named_in_errors(weights):
    small = plait.quantize(nn.Linear(8, 8), weights=weights)
    with pytest.raises(ValueError, match=f"got {weights} ones, which cannot be trained"):
        small.unfreeze()
    with pytest.raises(ValueError, match="one of bfloat16, int8, int4, got 'int2'"):
        plait.quantize(small, weights="int2")


@each_format
def test_weights_near_the_limit_of_float32_stay_as_they_are(weights):
    w = np.sign(normal(64, 16)) * np.finfo(np.float32).max
    model = Holder(huge=plait.Parameter(w), plain=nn.Linear(8, 8))
    np.testing.assert_array_equal(plait.quantize(model, weights=weights).huge.numpy(), w)
