import json
import re
import shutil
import subprocess
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest

import plait
from plait import nn

AWKWARD = 'a"];\\N <b>&amp;\0\ud800é'
SHOWN = 'a"];\\N <b>&amp;??é'


def trees():
    """Five leaves; a level of two joins, and a level of one; and a sum."""
    model = nn.Module()
    model.embed, model.join = nn.Embedding(9, 4), nn.Linear(8, 4)

    def encode(tree):
        if isinstance(tree, int):
            return model.embed(tree)
        return model.join(plait.concat(list(map(encode, tree))))

    with plait.Graph() as graph:
        total = plait.add_n([encode((1, (2, 3))), encode((4, 5))])
    return model, graph, total


def elements(svg, tag):
    return list(ElementTree.fromstring(svg).iterfind(f".//{{*}}{tag}"))


def words(svg):
    return [element.text for element in elements(svg, "text")]


def centres(svg):
    return [(int(dot.get("cx")), int(dot.get("cy"))) for dot in elements(svg, "circle")]


def test_a_row_and_a_colour_are_a_batch():
    model, graph, total = trees()
    svg = graph.to_svg(model)
    assert graph.stats() == (0, 0)
    rows = Counter((dot.get("cy"), dot.get("fill")) for dot in elements(svg, "circle"))
    assert list(rows.values()) == [5, 2, 2, 1, 1, 1] and len({fill for _, fill in rows}) == 6
    assert len(elements(svg, "path")) == 11
    assert {"12 nodes in 6 batches", "affine (4,)", "join.weight, join.bias"} <= set(words(svg))
    total.numpy()
    assert graph.stats() == (12, 6)


def test_no_line_runs_through_a_node():
    layer = nn.GRU(2, 2, bidirectional=True)
    with plait.Graph() as graph:
        plait.add_n([x for length in (4, 2, 3) for x in layer(np.ones((length, 2)))[0]])
    svg = graph.to_svg()
    dots = centres(svg)
    assert len({(x // 20, y) for x, y in dots}) == len(dots) > 50
    for path in elements(svg, "path"):
        x, top, bottom = map(int, re.findall(r"\d+", path.get("d"))[:3])
        assert not any(abs(x - dot_x) < 10 and top < dot_y <= bottom for dot_x, dot_y in dots)


def test_drawing_works_after_a_step_and_until_the_graph_is_closed():
    model, graph, total = trees()
    before = graph.to_svg(), graph.to_dot()
    plait.optim.SGD(model.parameters()).step(plait.grad(total[0]))
    assert (graph._repr_svg_(), graph.to_dot()) == before
    graph.close()
    assert graph._repr_svg_() is None
    with pytest.raises(RuntimeError, match="closed"):
        graph.to_dot()


def test_the_title_tells_of_reads_that_split_batches():
    with plait.Graph(grad=False) as graph:
        assert words(graph.to_svg()) == ["0 nodes in 0 batches"]
        for x in np.ones((3, 2)):
            plait.tanh(x).numpy()
    assert "3 nodes in 1 batch, but reads in between made it 3 kernel calls" in words(
        graph.to_svg()
    )


@pytest.mark.parametrize(("count", "depth"), [(60, 1), (1, 90), (1000, 101)])
def test_a_large_graph_is_summarised(count, depth):
    with plait.Graph() as graph:
        xs = [plait.ones(2)] * count
        for _ in range(depth):
            xs = list(map(plait.tanh, xs))
    svg = graph.to_svg()
    assert words(svg)[-4:] == ["tanh", f"{count * depth:,}", f"{count:,.1f}", str(depth)]
    assert len(svg) < 2000
    if count * depth > 100_000:
        with pytest.raises(ValueError, match="at most 100,000 nodes, got 101,000"):
            graph.to_dot()


def awkwardly_named():
    model = nn.Module()
    setattr(model, AWKWARD, plait.Parameter([1.0]))
    with plait.Graph() as graph:
        plait.custom_op(np.negative, np.negative, name="<op>\n&")(model.parameters()[0])
    return model, graph


def test_names_stay_text_in_the_picture():
    model, graph = awkwardly_named()
    assert {SHOWN, "<op>?& (1,)"} <= set(words(graph.to_svg(model)))


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_reads_the_nodes_the_edges_and_the_names():
    def render(model, graph, form):
        source = graph.to_dot(model).encode()
        return subprocess.run(["dot", f"-T{form}"], input=source, capture_output=True).stdout

    drawn = json.loads(render(*trees()[:2], "json"))
    fills = Counter(node.get("fillcolor") for node in drawn["objects"])
    assert fills.pop(None) == 3 and sorted(fills.values()) == [1, 1, 1, 2, 2, 5]
    assert len(drawn["edges"]) == 11 + 5 + 2 * 3
    assert words(render(*awkwardly_named(), "svg")) == [SHOWN, "<op>?& (1,)", "batch 1"]


def test_dot_lists_each_node_with_its_batch():
    with plait.Graph() as graph:
        plait.exp(plait.Parameter([1, 2]) * 3)
    dot = graph.to_dot()
    labels = dict(re.findall(r'(n\d+) \[label="(.*?)"', dot))
    assert [(labels[a], labels[b]) for a, b in re.findall(r"(n\d+) -> (n\d+)", dot)] == [
        ("parameter (2,)", r"multiply (2,)\nbatch 1"),
        (r"multiply (2,)\nbatch 1", r"exp (2,)\nbatch 2"),
    ]
    with pytest.raises(TypeError, match=r"\[to_dot\] expected a module"):
        graph.to_dot("graph.dot")
