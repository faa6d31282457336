"""Writes a graph in Graphviz's DOT language."""

from plait import _core
from plait.engine.internal import Model
from plait.pictures._outline import outline, parameter_names

_MOST_NODES = 100_000
# Graphviz reads both backslash escapes and HTML entities in a label.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def write(graph: _core.Graph, model: Model | None) -> str:
    names = parameter_names("to_dot", model)
    if (count := sum(nodes for nodes, _ in graph._tally().values())) > _MOST_NODES:
        raise ValueError(
            f"[to_dot] expected at most {_MOST_NODES:,} nodes, got {count:,}; "
            "record fewer examples, or see the summary from to_svg()"
        )
    leaves, steps = outline(graph, names)
    lines = ['node [shape=box, style="rounded,filled", fontname="sans-serif"];']
    for node, leaf in leaves.items():
        style = "solid" if leaf.is_parameter else "dashed"
        lines.append(f'n{node} [label="{leaf.label.translate(_ESCAPES)}", style={style}];')
    for number, step in enumerate(steps, start=1):
        label = f"{step.label.translate(_ESCAPES)}\\nbatch {number}"
        for node, inputs in step.inputs.items():
            lines.append(f'n{node} [label="{label}", fillcolor="{step.colour}"];')
            lines += [f"n{i} -> n{node}{' [color=gray]' if i in leaves else ''};" for i in inputs]
    return "digraph plait {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"
