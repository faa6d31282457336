"""The oracle's rules for the nodes that the passes make, built from the rules of their parts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from plait._base import Array
from plait.engine.internal import RecordedNodes
from plait.testing._array_rules import RULES, Rule


def rule_for(nodes: RecordedNodes) -> Rule:
    if nodes.custom_rule:
        return Rule(nodes.custom_rule.forward, nodes.custom_rule.backward)
    if nodes.primitive.startswith("fused "):
        return _fused(*nodes.attributes)
    products = "matmul", "matmul_transposed", "affine", "thin_affine", "column_affine"
    if nodes.primitive in products and nodes.parts > 1:
        return _merged(RULES[nodes.primitive](0), nodes.parts, shared_slot=nodes.attributes[-1])
    return RULES[nodes.primitive](*nodes.attributes)


def _fused(batch_first: int, calls: list[tuple[str, list[int]]]) -> Rule:
    """A call's arguments are positions among the inputs and the results of the calls before it."""
    steps = [(RULES[name](batch_first), arguments) for name, arguments in calls]

    def all_values(*inputs: Array) -> list[Array]:
        values = list(inputs)
        for rule, arguments in steps:
            values.append(np.asarray(rule.forward(*[values[at] for at in arguments])))
        return values

    def backward(gradient: Array, output: Array, *inputs: Array) -> list[Array | None]:
        values = all_values(*inputs)
        flows: list[Any] = [None] * (len(values) - 1) + [gradient]
        for result, (rule, arguments) in reversed(list(enumerate(steps, len(inputs)))):
            if flows[result] is not None and values[result].dtype.kind == "f":
                given = rule.backward(
                    flows[result], values[result], *[values[k] for k in arguments]
                )
                for at, flow in zip(arguments, given, strict=True):
                    flows[at] = flow  # Each value has one use.
        return flows[: len(inputs)]

    return Rule(lambda *inputs: all_values(*inputs)[-1], backward)


def _merged(rule: Rule, parts: int, shared_slot: int) -> Rule:
    def slots_by_part(inputs: Sequence[Array]) -> list[list[int]]:
        others = [slot for slot in range(len(inputs)) if slot != shared_slot]
        groups = np.reshape(others, (parts, -1)).tolist()
        return [[*own[:shared_slot], shared_slot, *own[shared_slot:]] for own in groups]

    def forward(*inputs: Array) -> Array:
        results = [rule.forward(*[inputs[k] for k in slots]) for slots in slots_by_part(inputs)]
        return np.stack(results, 1)

    def backward(gradient: Array, output: Array, *inputs: Array) -> list[Array | None]:
        flows: list[Any] = [0] * len(inputs)
        for part, slots in enumerate(slots_by_part(inputs)):
            given = rule.backward(gradient[:, part], output[:, part], *[inputs[k] for k in slots])
            for slot, flow in zip(slots, given, strict=True):
                flows[slot] = flows[slot] + flow
        return flows

    return Rule(forward, backward)
