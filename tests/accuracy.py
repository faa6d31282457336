"""Checks that values and gradients are as close to float64 as PyTorch's float32 ones are."""

import numpy as np
import pytest

import plait

torch = pytest.importorskip("torch")
torch.set_num_threads(1)  # On more, some of its sums differ from run to run.

# Two sound float32 methods round differently, so an error may be this many times PyTorch's...
MARGIN = 2
# ...plus this much of the largest element, which is a few units in the last place...
ROUNDING = 4 * float(np.finfo(np.float32).eps)
# ...plus this, because the kernels flush denormal numbers to zero.
FLUSHED = 4 * float(np.finfo(np.float32).tiny)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def positive(*shape, seed=0):
    """From 0.1 to 1.1. The rounding errors of a sum of these add up rather than cancel."""
    return np.random.default_rng([seed, *shape]).random(shape, np.float32) + np.float32(0.1)


def cotangent(shape):
    """The weights of the sum whose gradients are checked."""
    return positive(*shape, seed=99)


def bands(low, high, signs=(1, -1)):
    """Rows of nearby numbers, which between them cover the sizes from `low` to `high`."""
    rows = np.geomspace(low, high / 1.05, 300)[:, None] * np.linspace(1, 1.05, 19)
    return np.float32(np.concatenate([sign * rows for sign in signs]))


def run_plait(function, inputs):
    """The value, and each input's gradient of a weighted sum of it."""
    parameters = [plait.Parameter(x) for x in inputs]
    with plait.Graph():
        y = function(*parameters)
        gradients = plait.grad((y * cotangent(y.shape)).sum())
        return [y.numpy(), *(gradients[p].numpy() for p in parameters)]


def run_torch(function, inputs, dtype):
    leaves = [torch.tensor(np.float32(x), dtype=dtype, requires_grad=True) for x in inputs]
    y = function(*leaves)
    y.backward(torch.tensor(cotangent(y.shape), dtype=dtype))
    return [y.detach().numpy(), *(leaf.grad.numpy() for leaf in leaves)]


def row_errors(got, exact):
    """The largest error along the last axis. Where the truth is NaN, anything is right."""
    with np.errstate(all="ignore"):
        right = (got == exact.astype(np.float32)) | np.isnan(exact)
        errors = np.where(right, 0, np.abs(got - exact))
    return np.where(np.isnan(errors), np.inf, errors).max(-1, initial=0)


def assert_accurate(ours, theirs, inputs, exact=None, by_row=False, run=run_plait):
    """Compares a function of plait's with its like in PyTorch.

    `exact` is a PyTorch function to take as the truth, where `theirs` is poor in float64 too.
    With `by_row`, each row of a matrix is judged against its own size, and not the matrix's.
    """
    names = ["value", *(f"gradient {number}" for number in range(len(inputs)))]
    results = zip(
        names,
        run(ours, inputs),
        run_torch(theirs, inputs, torch.float32),
        run_torch(exact or theirs, inputs, torch.float64),
        strict=True,
    )
    faults = []
    for name, *arrays in results:
        assert arrays[0].shape == arrays[2].shape, name
        if arrays[0].size == 0:
            continue
        got, peer, truth = (a if by_row else a.reshape(1, -1) for a in arrays)
        largest = np.abs(np.where(np.isfinite(truth), truth, 0)).max(-1)
        allowed = MARGIN * row_errors(peer, truth) + ROUNDING * largest + FLUSHED
        if len(rows := np.flatnonzero(row_errors(got, truth) > allowed)):
            row = rows[len(rows) // 2]
            at = row, row_errors(got[row, :, None], truth[row, :, None]).argmax()
            where = f" at {inputs[0][at]:.9g}" if by_row else ""
            faults.append(
                f"{name}{where}: got {got[at]:.9g}, PyTorch {peer[at]:.9g}, exactly {truth[at]:.9g}"
            )
    assert not faults, "; ".join(faults)
