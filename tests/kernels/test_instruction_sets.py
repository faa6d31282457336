"""The kernels' tests again, on the instruction sets that this process is not using."""

import os
import subprocess
import sys

import pytest
from shared_folder import ROOT

import plait
from plait import _core

KERNEL_TESTS = [
    "tests/kernels/test_products.py",
    "tests/engine/test_random_graphs.py",
    "tests/kernels/test_extremes.py",
    "tests/kernels/test_lines.py",
    "tests/optim/test_rules.py",
    "tests/optim/test_large_matrices.py::test_a_step_gives_the_same_bits_whether_or_not_it_was_read",
    "tests/ops/test_operations.py::test_value",
]


def python(instruction_set, *arguments):
    return subprocess.run(
        [sys.executable, *arguments],
        env={**os.environ, "PLAIT_ISA": instruction_set, "OPENBLAS_NUM_THREADS": "1"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("name", sorted(set(_core.instruction_sets()) - {plait.instruction_set()}))
def test_kernels(name):
    script = (
        f"import plait, pytest, sys; assert plait.instruction_set() == {name!r}; "
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    result = python(name, "-c", script, "-qx", "-p", "no:cacheprovider", *KERNEL_TESTS)
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_unknown_name_is_refused():
    result = python("avx3", "-c", "import plait")
    assert "[PLAIT_ISA] expected avx512, avx2 or baseline, got 'avx3'" in result.stderr
