"""Runs each page's Python blocks as one script.

Only a block under the line `<!-- not run: needs a GPU -->` is left out.
A model's name is also a relative path. So a script finds a tiny model there, and downloads nothing.
"""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from shared_folder import ROOT
from tiny_decoders import write_llama
from tiny_encoders import write_bert

import plait

BLOCK = re.compile(
    r"^(?P<skip><!-- not run: needs a GPU -->\n+)?```python\n(?P<code>(?s:.*?))^```", re.M
)


def script_of(page):
    """Each line keeps its number, so that a traceback points into the page."""
    script = ""
    for block in BLOCK.finditer(page):
        if not block["skip"]:
            script += "\n" * (page.count("\n", 0, block.start("code")) - script.count("\n"))
            script += block["code"]
    return script


def write_encoder(folder, **head):
    write_bert(folder, positions=128)
    if head:
        plait.pretrained.save(plait.pretrained.load(folder, **head), folder)


MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": lambda at: write_llama(at, max_position_embeddings=512),
    "sentence-transformers/all-MiniLM-L6-v2": write_encoder,
    "cross-encoder/ms-marco-MiniLM-L6-v2": lambda at: write_encoder(at, labels=["relevance"]),
    "dslim/bert-base-NER": lambda at: write_encoder(at, head="tokens", labels=["O", "B-PER"]),
}


def run_program(source, name, folder):
    if "import torch" in source:
        pytest.importorskip("torch")
    for model, write in MODELS.items():
        if model in source:
            pytest.importorskip("tokenizers")
            write(folder / model)
    shutil.copy(ROOT / "tests/released/2c0cf9d/stored/tiny.tagger", folder / "my.tagger")
    (folder / name).write_text(source, encoding="utf-8")
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    # pytest imports the script, which runs it, and then runs the tests that it shows.
    runner = ["-m", "pytest"] if "\ndef test_" in source else []
    result = subprocess.run(
        [sys.executable, *runner, name], cwd=folder, env=offline, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


PAGES = {
    page: page.read_text(encoding="utf-8")
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
SCRIPTS = {page.stem: script_of(text) for page, text in PAGES.items()}


@pytest.mark.parametrize("page", [page for page, script in SCRIPTS.items() if script])
def test_the_code_runs(page, tmp_path):
    run_program(SCRIPTS[page], f"{page}_page.py", tmp_path)


def test_only_marked_blocks_are_left_out():
    page = "```python\na\n```\n<!-- not run: needs a GPU -->\n```python\nb\n```\n```python\nc\n```"
    assert script_of(page) == "\na\n" + "\n" * 6 + "c\n"


def anchors_of(text):
    headings = re.findall(r"(?m)^#+ (.*)", text)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page, text in PAGES.items():
        prose = re.sub(r"(?s)```.*?```|`.*?`", "", text)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(PAGES[target])):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_changelog_starts_with_this_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    latest = re.search(r"(?m)^## (.*)", PAGES[ROOT / "CHANGELOG.md"])[1]
    assert latest == project["version"] == plait.__version__
