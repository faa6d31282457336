"""The hooks in conftest.py, which make CI fail on a skip that it did not expect."""

import os
import shutil
import subprocess
import sys

import pytest
from shared_folder import ROOT

SKIPS = """
import pytest

@pytest.mark.skipif(True, reason="needs a mark")
def test_marked(): ...

def test_called(): pytest.skip("needs a call")

@pytest.mark.xfail
def test_known_fault(): assert False
"""


@pytest.mark.parametrize(
    ("expected", "summary"),
    [
        (None, "3 skipped, 1 xfailed"),
        ("a mark|a call|absent", "3 skipped, 1 xfailed"),
        ("a mark", "1 failed, 1 skipped, 1 xfailed, 1 error"),
        ("", "1 failed, 1 xfailed, 2 errors"),
    ],
)
def test_only_expected_skips_pass(tmp_path, expected, summary):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_some.py").write_text(SKIPS)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('absent')")
    variables = {name: v for name, v in os.environ.items() if name != "PLAIT_EXPECTED_SKIPS"}
    variables |= {} if expected is None else {"PLAIT_EXPECTED_SKIPS": expected}
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1].startswith(summary), done.stdout
