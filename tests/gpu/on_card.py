"""A pytest plugin that runs the CPU's own tests on a GPU: `pytest -p gpu.on_card tests/ops`.

Each new parameter goes to the card, and so does each graph that is given no device and no pool.
"""

import functools

import pytest

import plait

ONLY_ON_THE_HOST = {"test_hogwild_writes_in_place_even_under_a_reader"}  # It needs a NumPy view.


@pytest.fixture(autouse=True)
def on_card(monkeypatch, request):
    if request.path.parent.name == "gpu":  # These choose their own devices.
        return
    if request.node.name in ONLY_ON_THE_HOST:
        return
    make_graph, make_parameter = plait.Graph.__init__, plait.Parameter.__new__

    @functools.wraps(make_graph)
    def graph(self, **options):
        if not (options.get("pool") or options.get("device")):
            options["device"] = "cuda:0"
        make_graph(self, **options)

    monkeypatch.setattr(plait.Graph, "__init__", graph)
    monkeypatch.setattr(
        plait.Parameter, "__new__", lambda cls, data: make_parameter(cls, data).to("cuda:0")
    )
