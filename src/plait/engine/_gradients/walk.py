"""A backward pass that records its work on the tape, so that it has gradients of its own."""

import heapq
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from plait import _core
from plait.engine._gradients.composites import DECOMPOSITIONS, is_merged, unmerged
from plait.engine._gradients.elementwise import elementwise_rule, is_elementwise
from plait.engine._gradients.lstm import flow_into_cell, through_steps
from plait.engine._gradients.rules import RULES, split
from plait.engine._gradients.step import Flow, Step, add_n, concat, filled, shaped, total_of
from plait.engine._tensor import Tensor


class _Term(NamedTuple):
    """What flows into some of a node's elements, through one use of them."""

    used: Tensor
    offset: int
    flow: Flow


class Walk:
    """Goes from the latest node to the earliest. The graph must be the current one.

    The operations that a composite stands for are recorded as the walk comes to it. They are then
    the latest nodes, so the walk goes through them next.
    """

    def __init__(self, name: str, reader: "_core.TapeReader[Tensor]") -> None:
        self._name, self._reader = name, reader
        self._waiting: dict[int, list[_Term]] = {}
        self._queue: list[int] = []
        self._targets = reader.targets()
        self._into_targets: dict[int, list[_Term]] = {_node(x): [] for x in self._targets}
        self._into_parameters: dict[Any, list[_Term]] = {}

    def run(self, seeds: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Each seed is an output and its cotangent."""
        for output, cotangent in seeds:
            if self._reader.leads_on(output):
                self._add(output, cotangent)
        while self._queue:
            node = -heapq.heappop(self._queue)
            found, terms = self._reader.node(node), self._waiting.pop(node)
            if type(found) is tuple:
                step = Step(*found)
                for each in unmerged(step) if is_merged(step) else [step]:
                    self._go_through(each, terms)
            elif found is not None:
                self._into_parameters.setdefault(found, []).extend(terms)

    def of_targets(self) -> list[Tensor]:
        gradients = []
        for target in self._targets:
            terms = self._into_targets[_node(target)]
            own = [term for term in terms if self._reader.is_made_from(term.used, target)]
            gradient = _gradient(own, _offset(target), target.shape)
            gradients.append(filled(target.shape, 0.0) if gradient is None else gradient)
        return gradients

    def of_parameters(self) -> dict[Any, Tensor]:
        found = {p: _gradient(terms, 0, p._shape) for p, terms in self._into_parameters.items()}
        return {p: gradient for p, gradient in found.items() if gradient is not None}

    def _add(self, used: Tensor, flow: Flow) -> None:
        node, offset = used._place  # type: ignore[misc]
        term = _Term(used, offset, flow)
        if node in self._into_targets:
            self._into_targets[node].append(term)
        if node not in self._waiting:
            self._waiting[node] = []
            heapq.heappush(self._queue, -node)
        self._waiting[node].append(term)

    def _complete(self, step: Step, between: list[Tensor | None]) -> None:
        """A target's gradient includes what flows into it from its own node's other results."""
        for result, flow in zip(step.results, between, strict=True):
            if flow is not None and _node(result) in self._into_targets:
                self._into_targets[_node(result)].append(_Term(result, _offset(result), flow))

    def _go_through(self, step: Step, terms: list[_Term]) -> None:
        name = "" if step.custom_rule else step.primitive  # A custom operation may have any name.
        is_target = _node(step.results[0]) in self._into_targets
        if not any(step.wanted) and not (is_target and name.startswith("lstm_")):
            return
        gradients = [_gradient(terms, _offset(result), result._shape) for result in step.results]
        if all(gradient is None for gradient in gradients):
            return
        if is_target and name == "lstm_cell" and gradients[0] is not None:
            self._complete(step, [None, flow_into_cell(step, gradients[0])])
        decompose = DECOMPOSITIONS.get(name.partition(" ")[0])
        if decompose:
            for result, gradient in zip(decompose(step), gradients, strict=True):
                if gradient is not None:
                    self._add(result, gradient)
            return
        flows: Sequence[Flow | None]
        if name == "lstm_steps":
            flows, between = through_steps(step, gradients)
            self._complete(step, between)
        else:
            flows = self._flows(step, *gradients)  # type: ignore[arg-type]
        for operand, is_wanted, flow in zip(step.operands, step.wanted, flows, strict=True):
            if is_wanted and flow is not None:
                self._add(operand, flow)

    def _flows(self, step: Step, g: Tensor) -> Sequence[Flow | None]:
        if step.custom_rule:
            return step.custom_rule.vjp(g, *step.results, *step.operands)  # type: ignore[no-any-return]
        if step.primitive in ("concat", "stack"):
            return split(step, g)
        rule = elementwise_rule if is_elementwise(step.primitive) else RULES.get(step.primitive)
        if rule is None:
            raise _core.GraphError(
                f"[{self._name}] expected operations that create_graph=True can go through, got "
                f"{step.primitive}; pass its result through plait.stop_gradient"
            )
        return [rule(step, slot, g) if wanted else None for slot, wanted in enumerate(step.wanted)]


def _node(x: Tensor) -> int:
    return x._place[0]  # type: ignore[index]


def _offset(x: Tensor) -> int:
    return x._place[1]  # type: ignore[index]


def _gradient(terms: list[_Term], start: int, shape: tuple[int, ...]) -> Tensor | None:
    """That of the node's elements from `start` on, or None if nothing has flowed into them."""
    size = math.prod(shape)
    by_span: dict[tuple[int, int], list[Flow]] = {}
    for used, offset, flow in terms:
        first, end = offset - start, offset - start + used._size
        if (first < size and end > 0) or first == end == size == 0:
            by_span.setdefault((first, end), []).append(flow)
    if len(by_span) == 1 and (0, size) in by_span:
        return total_of(by_span[0, size], shape)
    # Slices that do not overlap are joined, so that the rows of a matrix cost one copy in all.
    layers: list[list[Tensor]] = []
    ends: list[tuple[int, int]] = []  # A heap of where each layer ends, with its number.
    for (first, end), flows in sorted(by_span.items(), key=lambda item: item[0]):
        part = total_of(flows, (end - first,))
        if first < 0 or end > size:
            part = part[max(-first, 0) : size - first]
        first = max(first, 0)
        reached, layer = heapq.heappop(ends) if ends and ends[0][0] <= first else (0, len(layers))
        if layer == len(layers):
            layers.append([])
        layers[layer] += [*_zeros(first - reached), part]
        heapq.heappush(ends, (first + part.size, layer))
    joined = [concat(layers[layer] + _zeros(size - end)) for end, layer in ends]
    return shaped(add_n(joined), shape) if joined else None


def _zeros(count: int) -> list[Tensor]:
    return [filled((count,), 0.0)] if count else []
