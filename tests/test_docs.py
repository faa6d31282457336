"""Runs each page's Python blocks as one script, but for those under a line `<!-- not run -->`."""

import re
import subprocess
import sys

import pytest
from shared_folder import ROOT

BLOCK = re.compile(r"^(?P<skip><!-- not run.*-->\n+)?```python\n(?P<code>(?s:.*?))^```", re.M)


def script_of(page):
    """Each line keeps its number, so that a traceback points into the page."""
    script = ""
    for block in BLOCK.finditer(page):
        if not block["skip"]:
            script += "\n" * (page.count("\n", 0, block.start("code")) - script.count("\n"))
            script += block["code"]
    return script


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS = {page.stem: script_of(page.read_text(encoding="utf-8")) for page in PAGES}


@pytest.mark.parametrize("page", [page for page, script in SCRIPTS.items() if script])
def test_the_code_runs(page, tmp_path):
    script = tmp_path / f"{page}_page.py"
    script.write_text(SCRIPTS[page], encoding="utf-8")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_only_marked_blocks_are_left_out():
    page = (
        "```python\na\n```\n<!-- not run: needs a cluster -->\n```python\nb\n```\n```python\nc\n```"
    )
    assert script_of(page) == "\na\n" + "\n" * 6 + "c\n"
