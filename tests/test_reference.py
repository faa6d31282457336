import runpy

import pytest
from shared_folder import ROOT

from plait import nn


@pytest.fixture(scope="module")
def tool():
    return runpy.run_path(ROOT / "tools/make_reference.py")


def test_the_page_is_up_to_date(tool):
    is_current = tool["PAGE"].read_text(encoding="utf-8") == tool["page"]()
    assert is_current, "run python tools/make_reference.py"


def test_every_public_name_has_a_docstring(tool, monkeypatch):
    monkeypatch.setattr(nn.Linear, "__doc__", None)
    monkeypatch.setattr(nn.CRF.decode, "__doc__", None)
    assert tool["undocumented"]() == ["plait.nn.CRF.decode", "plait.nn.Linear"]


def test_coroutines_are_listed(tool):
    signatures = {entry.name: entry.signature for entry in tool["entries"]()}
    assert signatures["plait.Batcher.aclose"] == "async aclose() -> None"


def test_a_default_is_shown_as_its_value(tool):
    signatures = {entry.name: entry.signature for entry in tool["entries"]()}
    assert "lr: float = 0.001" in signatures["plait.optim.Adam"]
    assert "checkpoint_every: int | None = 1000" in signatures["plait.pserver.start"]
