"""These tests need a GPU or its stand-in, so only the Makefile's GPU targets collect them."""

import ctypes
import os

import pytest

KIND = os.environ.get("PLAIT_TEST_GPU")
collect_ignore_glob = {"stand-in": [], "card": ["test_stand_in.py"]}.get(KIND, ["*"])


@pytest.fixture
def count():
    """Gives how many launches, waits or uploads the stand-in has seen."""
    if KIND != "stand-in":
        pytest.skip("only the stand-in counts calls")
    counter = ctypes.CDLL("libcuda.so.1").stand_in_count
    counter.restype = ctypes.c_long
    return lambda what: counter(what.encode())
