"""Every test is seeded, and none skips unnoticed.

Where PLAIT_EXPECTED_SKIPS is set, a skip fails unless that pattern is found in its reason. CI sets
it, so that a missing package or program cannot turn tests off.
"""

import compileall
import os
import random
import re

import pytest

import plait


def pytest_sessionstart(session):
    """Tests start hundreds of processes. With PYTHONDONTWRITEBYTECODE, each would compile plait."""
    if not hasattr(session.config, "workerinput"):
        compileall.compile_dir(plait.__path__[0], quiet=2)


@pytest.fixture(autouse=True)
def fixed_seeds():
    """No test passes or fails by the luck of its initial weights, or of the tests before it."""
    plait.seed(0)
    random.seed(0)


def fail_if_unexpected_skip(report):
    expected = os.environ.get("PLAIT_EXPECTED_SKIPS")
    if expected is not None and report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if not (expected and re.search(expected, reason)):
            report.outcome = "failed"
            report.longrepr = f"{reason}\nPLAIT_EXPECTED_SKIPS={expected!r} does not allow this."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_unexpected_skip((yield))
