"""These tests need a GPU or its stand-in, so only the Makefile's GPU targets collect them."""

import contextlib
import ctypes
import os

import pytest

KIND = os.environ.get("PLAIT_TEST_GPU")
collect_ignore_glob = {"stand-in": [], "card": ["test_stand_in.py"]}.get(KIND, ["*"])


@pytest.fixture
def counts():
    """Gives the launches, waits or uploads that the stand-in has seen, or on a card nothing.

    `with counts("launches") as made` fills the dictionary `made` when the block ends.
    """

    @contextlib.contextmanager
    def counting(*names):
        made = {}
        if KIND != "stand-in":
            yield made
            return
        counter = ctypes.CDLL("libcuda.so.1").stand_in_count
        counter.restype = ctypes.c_long
        before = {name: counter(name.encode()) for name in names}
        yield made
        made |= {name: counter(name.encode()) - before[name] for name in names}

    return counting
