"""A large matrix that few rows met has its gradient formed late, and nobody can tell."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import plait
import plait.dynet as dy
from plait import optim

# Ragged on both sides, wider than one strip, and large enough to be written past the caches.
SHAPES = [(523, 509), (67, 4101), (130, 8208)]
TRAINERS = [
    dy.SimpleSGDTrainer,
    dy.MomentumSGDTrainer,
    dy.AdagradTrainer,
    dy.RMSPropTrainer,
    dy.AdamTrainer,
    dy.AmsgradTrainer,
    dy.AdadeltaTrainer,
]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def gradients_from(weight, x, dy):
    with plait.Graph():
        return plait.vjp(plait.tensor(x) @ weight, dy)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("rows", [1, 5, 23])
def test_the_gradient_and_its_norm_are_right(shape, rows):
    weight, x, dy = plait.Parameter(normal(*shape)), normal(rows, shape[0]), normal(rows, shape[1])
    gradients, wanted = gradients_from(weight, x, dy), x.T.astype(float) @ dy
    assert gradients.norm() == pytest.approx(np.linalg.norm(wanted), rel=1e-6)
    np.testing.assert_allclose(gradients[weight].numpy(), wanted, atol=2e-5)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("rows", [1, 23])
def test_a_step_gives_the_same_bits_whether_or_not_it_was_read(shape, rows):
    results = []
    for is_read in (False, True):
        weight = plait.Parameter(normal(*shape))
        optimizer = optim.Adam([weight], weight_decay=0.1, clip=5)
        for step in range(2):
            x, dy = normal(rows, shape[0], seed=step), normal(rows, shape[1], seed=step)
            gradients = gradients_from(weight, x, dy)
            if is_read:
                gradients[weight].numpy()
            optimizer.step(gradients)
        results.append([weight.numpy(), gradients[weight].numpy()])
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("kind", TRAINERS)
def test_so_does_each_trainer_whose_graph_keeps_the_old_weights(kind):
    results = []
    for is_read in (False, True):
        model = dy.ParameterCollection()
        weight, trainer = model.add_parameters((8208, 130), init=normal(8208, 130)), kind(model)
        dy.renew_cg()
        loss = dy.sum_elems(dy.tanh(weight * dy.inputTensor(normal(130, 3) / 9)))
        for _ in range(2):
            loss.backward()
            if is_read:
                weight.grad_as_array()
            trainer.update()
        results.append(weight.as_array())
    np.testing.assert_array_equal(*results)
    assert (results[0] != normal(8208, 130)).mean() > 0.5


def test_the_number_of_cores_changes_nothing():
    results, before = [], plait.get_num_threads()
    for cores in (1, before):
        plait.set_num_threads(cores)
        weight = plait.Parameter(normal(130, 8208))
        optim.Adam([weight], clip=1).step(gradients_from(weight, normal(9, 130), normal(9, 8208)))
        results.append(weight.numpy())
    np.testing.assert_array_equal(*results)


def test_they_can_be_added_copied_and_read_by_several_threads():
    weight, x, dy = plait.Parameter(normal(523, 509)), normal(4, 523), normal(4, 509)
    wanted = gradients_from(weight, x, dy)[weight].numpy()
    total = gradients_from(weight, x, dy) + gradients_from(weight, x, dy) * 3
    np.testing.assert_allclose(total[weight].numpy(), 4 * wanted, rtol=1e-6)
    for duplicate in (copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))):
        other, gradients = duplicate((weight, gradients_from(weight, x, dy)))
        np.testing.assert_array_equal(gradients[other].numpy(), wanted)
    shared = gradients_from(weight, x, dy)
    with ThreadPoolExecutor(4) as threads:
        for found in threads.map(lambda _: (shared[weight] * 1).numpy(), range(4)):
            np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("use", ["transposed", "rows", "part", "elements", "again"])
def test_a_matrix_that_is_used_in_another_way_too_gets_both_gradients(use, first):
    weight, x = plait.Parameter(normal(600, 600) / 25), normal(3, 600)
    uses = [
        lambda h: h @ weight,
        {
            "transposed": lambda h: h @ weight.T,
            "rows": lambda h: h * weight[[1, 5, 1]],
            "part": lambda h: h[:, :550] @ weight[:550],
            "elements": lambda h: h * (weight * weight).sum(axis=0),
            "again": lambda h: h @ weight,
        }[use],
    ][:: -1 if first else 1]

    def gradient(**options):
        with plait.Graph(**options):
            hidden = plait.tanh(uses[0](plait.tensor(x)))
            return plait.grad(plait.tanh(uses[1](hidden)).sum())

    # With this check, each node's gradient is computed at once.
    found, wanted = gradient(), gradient(check_finite=True)
    assert found.norm() == pytest.approx(wanted.norm(), rel=1e-5)
    np.testing.assert_allclose(found[weight].numpy(), wanted[weight].numpy(), atol=1e-4)


@pytest.mark.parametrize(("left", "right"), [(1, 1), (1e-25, 1e18), (1e25, 1e-20), (0, 1)])
@pytest.mark.parametrize("cancels", [False, True])
def test_the_norm_is_right_if_terms_cancel_or_factors_are_extreme(left, right, cancels):
    weight, x, dy = plait.Parameter(normal(523, 509)), normal(2, 523), normal(2, 509)
    if cancels:
        x[1], dy[1] = x[0], dy[0] * np.float32(-0.9999)
    gradients = gradients_from(weight, x * np.float32(left), dy * np.float32(right))
    norm = gradients.norm()
    assert norm == pytest.approx(np.linalg.norm(gradients[weight].numpy().astype(float)), 1e-5, 0)


@pytest.mark.parametrize(("left", "right"), [(np.nan, 1), (0, np.inf), (2e19, 2e19), (1e18, 1e21)])
def test_a_gradient_that_is_not_finite_is_refused(left, right):
    weight, x, dy = plait.Parameter(normal(523, 509)), normal(2, 523), normal(2, 509)
    x[1, 522], dy[1, 508] = left, right
    with pytest.raises(FloatingPointError, match=r"of shape \(523, 509\); no weight has changed"):
        optim.SGD([weight], clip=1).step(gradients_from(weight, x, dy))
    np.testing.assert_array_equal(weight.numpy(), normal(523, 509))
