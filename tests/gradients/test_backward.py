"""Gradients of any outputs, at any tensors, and what a backward pass leaves alone."""

import signal

import numpy as np
import pytest
from closeness import assert_close

import plait

A, B = np.array([0.5, -1, 2], np.float32), np.array([3, 1, -2], np.float32)


def test_wrt_gives_tensors_gradients_beside_the_parameters():
    weight, constant = plait.Parameter(A), plait.tensor(B)
    with plait.Graph():
        hidden, unused = plait.tanh(weight * constant), weight * 2
        scaled = constant * 2
        gradients = plait.grad((hidden * hidden * scaled).sum(), [hidden, constant, scaled, unused])
    h = np.tanh(A * B)
    at_product = 4 * h * B * (1 - h * h)
    assert_close(gradients[hidden], 4 * h * B)
    assert_close(gradients[scaled], h * h)
    assert_close(gradients[constant], at_product * A + 2 * h * h)
    assert_close(gradients[weight], at_product * B)
    assert gradients[unused].tolist() == [0, 0, 0]
    assert list(gradients) == [weight] and hidden in gradients
    assert_close((gradients * 2 + gradients)[hidden], 12 * h * B)
    with pytest.raises(TypeError, match="use wrt="):
        gradients[plait.tensor(B)]


def test_vjp_weights_each_output_by_its_cotangent():
    weight = plait.Parameter(A)
    with plait.Graph():
        square = weight * weight
        outputs = [square, square[1:], plait.exp(square).sum()]
        together = plait.vjp(outputs, [B, plait.tensor([1.0, 2.0]), 3.0], wrt=[square])
        assert_close(plait.vjp(square, B)[weight], 2 * A * B)
    at_square = B + np.array([0, 1, 2]) + 3 * np.exp(A * A)
    assert_close(together[square], at_square)
    assert_close(together[weight], 2 * A * at_square)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda y: plait.vjp(y, [1.0, 2.0]), r"cotangent of its shape, got .* \(3,\) and \(2,\)"),
        (lambda y: plait.vjp([y, y], [A]), "a list of 2 cotangents"),
        (lambda y: plait.vjp([], []), "at least one output"),
        (lambda y: plait.grad(y.sum(), wrt=y), "a list of tensors"),
        (lambda y: plait.grad(y.sum(), wrt=[y.argmax()]), "float32 tensors in wrt"),
    ],
)
def test_bad_requests_are_named(call, message):
    with plait.Graph(), pytest.raises((TypeError, ValueError), match=message):
        call(plait.Parameter(A) * 2)


def test_a_backward_pass_schedules_only_what_its_loss_depends_on():
    weight = plait.Parameter(np.eye(3))
    with plait.Graph():
        losses = [plait.tanh(weight @ (A * n)).sum() for n in range(50)]
        plait.grad(losses[0])
        with plait.profile() as report:
            gradient = plait.grad(losses[1])[weight]
    assert_close(gradient, np.outer(1 - np.tanh(A) ** 2, A))
    assert {row.nodes for row in report.rows() if row.name.endswith("backward")} == {1}


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_signal_stops_a_long_computation_which_can_then_go_on(phase):
    """The timer counts this process's own time, so a loaded machine cannot change the outcome."""
    weight, x = plait.Parameter(np.eye(256)), plait.ones((256, 256))
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with plait.Graph() as graph:
            for _ in range(600):
                x = x @ weight
            loss = x.mean()
            if phase == "backward":
                loss.item()
            with plait.profile() as report, pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
                plait.grad(loss)
            done = {row.name: row.nodes for row in report.rows()}
            assert 0 < done[f"matmul {phase}"] < 600
            assert_close(plait.grad(loss)[weight], np.full((256, 256), 600 / 256), 1e-4)
            assert graph.stats().nodes == 602
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def test_backward_gives_back_the_memory_of_its_gradients():
    table, pool = plait.nn.Embedding(4000, 512), plait.memory.Pool()
    with plait.Graph(pool=pool):
        loss = table(np.arange(4000)).sum()
        loss.item()
        before = pool.stats().used
        plait.grad(loss)
        assert pool.stats().used == before
