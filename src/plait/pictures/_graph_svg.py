"""Draws a graph as SVG: a row for each batch, or a table of operations if it is large."""

import itertools
import math
from collections import Counter

from plait import _core
from plait.engine.internal import Model
from plait.pictures._outline import Leaf, Outline, Step, colour, outline, parameter_names, printable
from plait.pictures._svg import box, document, text

_MOST_NODES, _MOST_BATCHES, _MOST_COLUMNS, _MOST_OPERATIONS = 500, 80, 100, 25
_MARGIN, _TOP, _ROW, _COLUMN_WIDTH, _RADIUS = 20, 46, 36, 12, 8
_LETTER_WIDTH = 7.2  # An overestimate, since the viewer chooses the font.
_STRIPE, _GREY = "#f3f5f8", "#5f6b7c"
_FAINT, _RIGHT = f'fill="{_GREY}"', 'text-anchor="end"'


def draw(graph: _core.Graph, model: Model | None) -> str:
    names, tally = parameter_names("to_svg", model), graph._tally()
    nodes, batches = sum(n for n, _ in tally.values()), sum(b for _, b in tally.values())
    title = f"{nodes:,} node{'s' * (nodes != 1)} in {batches:,} batch{'es' * (batches != 1)}"
    if (calls := graph._counts()[1]) > batches:
        title += f", but reads in between made it {calls:,} kernel calls"
    if nodes <= _MOST_NODES and batches <= _MOST_BATCHES:
        whole = outline(graph, names)
        columns = _columns(whole)
        if max(columns.values(), default=0) < _MOST_COLUMNS:
            return _drawing(title, whole, columns)
    return _table(title, tally)


def _columns(whole: Outline) -> dict[int, int]:
    """Each node's column, which is as near as possible to the mean column of its inputs.

    A node keeps its column down to the row above its last reader, so no line runs through a node.
    """
    reads = [_computed_inputs(step, whole.leaves) for step in whole.steps]
    last_read = {i: row for row, step in enumerate(reads) for read in step.values() for i in read}
    # The order of recording keeps each example's nodes together.
    first_nodes = sorted(node for step in reads for node, inputs in step.items() if not inputs)
    readers = Counter(i for step in reads for read in step.values() for i in read)
    columns: dict[int, int] = {}

    def preferred_column(node: int, inputs: list[int]) -> float:
        if not inputs:
            return 2 * first_nodes.index(node)
        # A widely shared input counts for less, or it would pull all the examples together.
        weights = {i: readers[i] ** -2 for i in inputs}
        return math.fsum(columns[i] * weights[i] for i in inputs) / math.fsum(weights.values())

    for row, step in enumerate(reads):
        taken = {column for node, column in columns.items() if last_read.get(node, 0) > row}
        wishes = {node: preferred_column(node, inputs) for node, inputs in step.items()}
        for node in sorted(wishes, key=wishes.__getitem__):
            column = columns[node] = _nearest_free(wishes[node], taken)
            taken |= {column - 1, column, column + 1}
    leftmost = min(columns.values(), default=0)
    return {node: column - leftmost for node, column in columns.items()}


def _computed_inputs(step: Step, leaves: dict[int, Leaf]) -> dict[int, list[int]]:
    return {node: [i for i in inputs if i not in leaves] for node, inputs in step.inputs.items()}


def _nearest_free(preferred_column: float, taken: set[int]) -> int:
    around = (
        round(preferred_column) + side * distance
        for distance in itertools.count()
        for side in (1, -1)
    )
    return next(column for column in around if column not in taken)


def _drawing(title: str, whole: Outline, columns: dict[int, int]) -> str:
    captions = [(step.label, _leaves_read(step, whole.leaves)) for step in whole.steps]
    longest = max((len(line) for caption in captions for line in caption), default=0)
    left = _MARGIN + 26 + _LETTER_WIDTH * longest + _MARGIN
    width = (
        max(left + _COLUMN_WIDTH * max(columns.values(), default=0), _title_width(title))
        + 2 * _MARGIN
    )
    places: dict[int, tuple[float, float]] = {}
    rows, lines, dots = [], [], []
    for row, (step, (label, leaves)) in enumerate(zip(whole.steps, captions, strict=True)):
        y = _TOP + _ROW * (row + 0.5)
        rows += [
            box(0, y - _ROW / 2, width, _ROW, "white" if row % 2 else _STRIPE),
            text(_MARGIN + 14, y + 4, str(row + 1), f"{_FAINT} {_RIGHT}"),
            text(_MARGIN + 26, y + (-2 if leaves else 4), label),
            text(_MARGIN + 26, y + 12, leaves, f'{_FAINT} font-size="11"'),
        ]
        for node, inputs in _computed_inputs(step, whole.leaves).items():
            x, _ = places[node] = left + _COLUMN_WIDTH * columns[node], y
            lines += [_line(*places[source], x, y) for source in inputs]
            dots.append(f'<circle cx="{x:.0f}" cy="{y:.0f}" r="{_RADIUS}" fill="{step.colour}"/>')
    parts = [_title(title), *rows, f'<g fill="none" stroke="{_GREY}">', *lines, *dots, "</g>"]
    return document(width, _TOP + _ROW * len(whole.steps) + _MARGIN / 2, parts)


def _leaves_read(step: Step, leaves: dict[int, Leaf]) -> str:
    read = (leaves[i].label for inputs in step.inputs.values() for i in inputs if i in leaves)
    return printable(", ".join(dict.fromkeys(read)), longest=60)


def _line(from_x: float, from_y: float, x: float, y: float) -> str:
    """Straight down, and across only between the last two rows."""
    above, middle, end = y - _ROW + _RADIUS, y - _ROW / 2, y - _RADIUS
    return (
        f'<path d="M{from_x:.0f},{from_y:.0f} V{above:.0f} '
        f'C{from_x:.0f},{middle + 4:.0f} {x:.0f},{middle - 4:.0f} {x:.0f},{end:.0f}"/>'
    )


def _table(title: str, tally: dict[str, tuple[int, int]]) -> str:
    ranked = sorted(tally.items(), key=lambda entry: (-entry[1][1], -entry[1][0]))
    rows = [(printable(name), *counts) for name, counts in ranked[:_MOST_OPERATIONS]]
    if rest := [counts for _, counts in ranked[_MOST_OPERATIONS:]]:
        rows.append((f"{len(rest)} others", sum(n for n, _ in rest), sum(b for _, b in rest)))
    left, top, step, bar = _MARGIN + _LETTER_WIDTH * max(len(row[0]) for row in rows), 84, 22, 200

    def cells(y: float, words: list[str], style: str = "") -> list[str]:
        return [
            text(left + 90 * n, y, word, f"{_RIGHT} {style}") for n, word in enumerate(words, 1)
        ]

    parts = [
        _title(title),
        text(_MARGIN, 50, "Too large to draw. Record fewer examples to see each node.", _FAINT),
        *cells(top, ["nodes", "mean batch", "batches"], 'font-weight="bold"'),
    ]
    most = max(batches for *_, batches in rows)
    for row, (name, nodes, batches) in enumerate(rows):
        y = top + step * (row + 1)
        parts += [
            text(_MARGIN, y, name),
            *cells(y, [f"{nodes:,}", f"{nodes / batches:,.1f}", f"{batches:,}"]),
            box(left + 280, y - 11, max(bar * batches / most, 1), 14, colour(0)),
        ]
    width = max(left + 280 + bar, _title_width(title)) + _MARGIN
    return document(width, top + step * (len(rows) + 1), parts)


def _title(words: str) -> str:
    return text(_MARGIN, 30, words, 'font-size="15"')


def _title_width(words: str) -> float:
    return _MARGIN + _LETTER_WIDTH * 15 / 12 * len(words)
