"""A graph's nodes and batches, with the labels and colours that both kinds of drawing use."""

import colorsys
import itertools
from typing import NamedTuple

from plait import _core
from plait._base import describe
from plait.engine.internal import Model, RecordedNodes

_LONGEST_NAME = 40
_GOLDEN_ANGLE = 0.381966  # As a share of the colour wheel. It keeps nearby hues distinct.


class Leaf(NamedTuple):
    label: str
    is_parameter: bool


class Step(NamedTuple):
    """One batch."""

    label: str
    colour: str
    inputs: dict[int, list[int]]  # For each of its nodes, the nodes and leaves that it reads.


class Outline(NamedTuple):
    leaves: dict[int, Leaf]  # Plain numbers are left out: they would double a drawing's size.
    steps: list[Step]


def outline(graph: _core.Graph, names: dict[int, str]) -> Outline:
    sources, batches = graph._outline()
    leaves = {}
    for node, (shape, parameter) in sources.items():
        unnamed = f"{'constant' if parameter is None else 'parameter'} {shape}"
        leaves[node] = Leaf(names.get(id(parameter), unnamed), parameter is not None)
    known, steps = set(leaves), []
    for number, groups in itertools.groupby(map(RecordedNodes._make, batches), lambda g: g.batch):
        inputs, shapes = {}, set()
        for group in groups:
            shapes.add(group.result_type[0])
            for member, node in enumerate(group.nodes):
                operands = dict.fromkeys(slot[member][0] for slot in group.operands)
                inputs[node] = [operand for operand in operands if operand in known]
        known.update(inputs)
        shape = shapes.pop() if len(shapes) == 1 else ()
        label = f"{printable(group.primitive)} {shape or ''}".rstrip()
        steps.append(Step(label, colour(number), inputs))
    return Outline(leaves, steps)


def parameter_names(owner: str, model: Model | None) -> dict[int, str]:
    """The name of each of the model's parameters, keyed by its `id`."""
    if model is None:
        return {}
    if not hasattr(model, "named_parameters"):
        raise TypeError(f"[{owner}] expected a module, got {describe(model)}")
    return {id(parameter): printable(name) for name, parameter in model.named_parameters()}


def printable(name: str, longest: int = _LONGEST_NAME) -> str:
    """A user's name for something, shortened, and without characters that XML or DOT forbid."""
    short = name if len(name) <= longest else name[: longest - 1] + "…"
    return "".join(letter if letter.isprintable() else "?" for letter in short)


def colour(number: int) -> str:
    channels = colorsys.hls_to_rgb((0.58 + number * _GOLDEN_ANGLE) % 1, 0.7, 0.7)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)
