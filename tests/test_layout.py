"""tools/check_layout.py finds each kind of fault, in small trees that the tests write."""

import runpy

import pytest
from shared_folder import ROOT

TOOL = runpy.run_path(str(ROOT / "tools/check_layout.py"))
CLEAN = {
    "src/plait/engine/__init__.py": "__all__ = ['Graph']",
    "src/plait/engine/internal.py": "__all__ = ['operation']",
    "src/plait/nn/_good.py": "from plait.engine.internal import operation\nimport plait.engine",
    "src/plait/cli/_good.py": "import plait\nfrom plait.engine import Graph",
    "core/memory/pool.h": '#include "base/error.h"',
    **{f"core/base/m{n}.{suffix}": "" for n in range(16) for suffix in ("h", "cpp")},
}


def faults(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return TOOL["faults"](folder)


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("core/base/one_more.h", "", "got 17"),
        ("core/base/m0.h", '#include "memory/pool.h"', "got memory/pool.h"),
        ("core/base/m0.h", '#include "../memory/pool.h"', "path from core/"),
        ("core/unlisted/a.h", "", "CORE_LAYERS"),
        ("src/plait/nn/_bad.py", "from plait.engine._graph import Graph", "engine._graph.Graph"),
        ("src/plait/nn/_bad.py", "def f():\n  from plait.engine import _graph", "engine._graph"),
        ("src/plait/nn/_bad.py", "from plait import engine\nengine._graph", "engine._graph"),
        ("src/plait/nn/_bad.py", "from plait.engine.internal import other", "internal.other"),
        ("src/plait/nn/_bad.py", "from plait import distribute", "got plait.distribute"),
    ],
)
def test_a_fault_is_reported(tmp_path, name, text, complaint):
    assert faults(tmp_path, CLEAN) == []
    (fault,) = faults(tmp_path, {name: text})
    assert complaint in fault
