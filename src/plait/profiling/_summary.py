"""From a trace's events to the rows that a person reads."""

from collections import Counter, defaultdict
from typing import NamedTuple

# With fewer lone calls than this in a graph, batching them would save nothing to speak of.
_FEW_CALLS = 4


class Event(NamedTuple):
    phase: str
    label: tuple[str, str]  # The primitive, and its weights' shape. One object a batch class.
    nodes: int
    flops: int
    thread: int
    start: int  # In nanoseconds.
    duration: int

    @property
    def name(self) -> str:
        return f"{self.label[0]} {self.phase}".strip()


class Row(NamedTuple):
    """One operation, with the shape of its weights if it has any, or another use of time."""

    name: str
    shapes: str
    seconds: float
    calls: int
    nodes: int
    largest_batch: int = 0
    gflops: float | None = None


class Unbatched(NamedTuple):
    """An operation most of whose nodes ran alone."""

    name: str
    lone_nodes: int
    nodes: int
    cause: str


def kernel_rows(events: list[Event]) -> list[Row]:
    groups: dict[tuple[str, str], list[Event]] = defaultdict(list)
    for event in events:
        groups[event.name, event.label[1]].append(event)
    rows = []
    for (name, shapes), group in groups.items():
        nanoseconds = sum(event.duration for event in group)
        nodes, largest = sum(e.nodes for e in group), max(e.nodes for e in group)
        flops = sum(event.flops for event in group)
        rate = flops / nanoseconds if flops and nanoseconds else None
        rows.append(Row(name, shapes, nanoseconds / 1e9, len(group), nodes, largest, rate))
    return rows


def unbatched(events: list[Event]) -> list[Unbatched]:
    evaluations: Counter[int] = Counter()
    calls: dict[str, list[tuple[tuple[int, int], Event]]] = defaultdict(list)
    for event in events:
        if event.phase == "scheduling":
            evaluations[event.thread] += 1
        elif event.phase == "forward":
            calls[event.label[0]].append(((event.thread, evaluations[event.thread]), event))
    found = []
    for name, group in calls.items():
        lone = [(evaluation, event) for evaluation, event in group if event.nodes == 1]
        nodes = sum(event.nodes for _, event in group)
        if 2 * len(lone) > nodes and (cause := _cause(lone)):
            found.append(Unbatched(name, len(lone), nodes, cause))
    return sorted(found, key=lambda entry: -entry.lone_nodes)


def _cause(lone: list[tuple[tuple[int, int], Event]]) -> str | None:
    """What kept the most calls apart. Each count splits the one before it further."""
    evaluations = len({evaluation for evaluation, _ in lone})
    classes = len({(evaluation, id(event.label)) for evaluation, event in lone})
    has_weights = any(event.label[1] for _, event in lone)
    factors = {
        f"their {'parameters' if has_weights else 'shapes or settings'} differ": classes
        / evaluations,
        "each waits for the one before; put more examples in a graph": len(lone) / classes,
        "values are read in between; try plait.map": (
            classes / len({id(event.label) for _, event in lone})
        ),
    }
    cause = max(factors, key=factors.__getitem__)
    return cause if factors[cause] >= _FEW_CALLS else None
