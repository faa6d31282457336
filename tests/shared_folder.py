"""Where the tests find the clone, and the public data that is not part of it."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
DATA = Path(os.environ.get("PLAIT_DATA") or ROOT.parent / "shared/data").resolve()


def public_data(relative):
    """The path, or else a skip of the calling test. CONTRIBUTING.md lists the data."""
    path = DATA / relative
    if not path.exists():
        pytest.skip(f"needs public data: {relative}, in the folder that PLAIT_DATA names")
    return path
