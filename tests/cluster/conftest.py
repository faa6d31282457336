import os

import pytest
from namespace_hosts import Lab, what_is_missing


@pytest.fixture(scope="session")
def needs():
    """`needs("sshfs")` skips unless test hosts can be made and have it. In CI it fails instead."""

    def needs(*programs):
        if reason := what_is_missing(*programs):
            (pytest.fail if os.environ.get("PLAIT_NO_SKIPS") == "1" else pytest.skip)(reason)

    return needs


@pytest.fixture
def lab(needs):
    """Three hosts that trust each other and share a folder."""
    needs()
    with Lab() as lab:
        yield lab
