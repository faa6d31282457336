import os
from pathlib import Path

import pytest
from namespace_hosts import Lab, what_is_missing

from plait.cluster._hosts.setup.wheels import Wheels


@pytest.fixture(scope="session")
def needs():
    """`needs("sshfs")` skips unless test hosts can be made and have it."""

    def needs(*programs):
        if reason := what_is_missing(*programs):
            pytest.skip(reason)

    return needs


@pytest.fixture
def lab(needs):
    """Three hosts that trust each other and share a folder."""
    needs()
    with Lab() as lab:
        yield lab


@pytest.fixture
def strangers(needs):
    """Three hosts with no trust and no shared folder, and a `desk` that can log in to each."""
    needs("sudo")
    with Lab(("h1", "h2", "h3", "desk"), trusted=False) as lab:
        lab.trust([lab.desk], lab.hosts[:3])
        yield lab


@pytest.fixture(scope="session")
def wheel(needs, tmp_path_factory):
    """The one that PLAIT_WHEEL names, beside all that it needs: test hosts reach no index."""
    needs()
    if "PLAIT_WHEEL" not in os.environ:
        pytest.skip("needs PLAIT_WHEEL, the path of a wheel from `pip wheel --no-deps .`")
    wheels = Wheels(Path(os.environ["PLAIT_WHEEL"]), True, tmp_path_factory.mktemp("wheels"))
    wheels.gather()
    return next(path for path in wheels.files() if path.name.startswith("plait-"))
