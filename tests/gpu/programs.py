"""What the GPU tests share."""

import os
import subprocess
import sys
import textwrap

import numpy as np
from closeness import assert_close

import plait

GPU = "cuda:0"


def noise(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def run_on(device, function, arrays, **options):
    """The results of `function`, and then its gradients, on parameters made from the arrays."""
    parameters = [plait.Parameter(array).to(device) for array in arrays]
    with plait.Graph(device=device, seed=1, **options):
        results = function(*parameters)
        results = results if isinstance(results, list | tuple) else [results]
        floats = [x for x in results if x.dtype == np.float32]
        weighted = [(x * noise(*x.shape, seed=n)).sum() for n, x in enumerate(floats)]
        gradients = plait.grad(plait.add_n(weighted)) if floats else plait.Gradients()
    assert {x.device for x in results} == {device}
    return [x.numpy() for x in [*results, *(gradients[p] for p in parameters)]]


def assert_as_on_cpu(function, *arrays, tolerance=2e-5, **options):
    found = run_on(GPU, function, arrays, **options)
    for number, expected in enumerate(run_on("cpu", function, arrays, **options)):
        if expected.dtype == np.float32:
            assert_close(found[number], expected, tolerance, f"array {number}")
        else:
            np.testing.assert_array_equal(found[number], expected)
    return found


def run_program(source, *arguments, **variables):
    """Runs it in a new process, with more environment variables."""
    command = [sys.executable, "-c", "import plait\n" + textwrap.dedent(source), *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def output_of(source, *arguments, **variables):
    done = run_program(source, *arguments, **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
