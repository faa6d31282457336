"""The rule of every elementwise function, from the derivative that the core has for it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from plait import _core
from plait._base import BOOL
from plait.engine._gradients.step import Step, shaped, summed_to, where
from plait.engine._tensor import Tensor, operation

native = functools.cache(operation)
_derivative = functools.cache(_core.derivative)
_chain_rule, _sigmoid, _exp = native("chain_rule"), native("sigmoid"), native("exp")
_LARGEST = float(np.finfo(np.float32).max)


def _gelu_slope(x: Tensor) -> Tensor:
    below = 0.5 + 0.5 * native("erf")(x * math.sqrt(0.5))
    return below + x * _exp(x * x * -0.5) / math.sqrt(math.tau)


def _share(a: Tensor, b: Tensor) -> Tensor:
    """`exp(a) / (exp(a) + exp(b))`. Equal infinities are no distance apart."""
    return _sigmoid(where((a == b) & (abs(a) > _LARGEST), 0.0, a - b))


# The instructions of a derivative that are not just the primitive of their name.
_INSTRUCTIONS: dict[str, Callable[..., Any]] = {
    "where": lambda test, a, b: where(test if test._dtype == BOOL else test != 0, a, b),
    "tanh_gradient": lambda y, dy: (1.0 - y * y) * dy,
    "sigmoid_gradient": lambda y, dy: y * (1.0 - y) * dy,
    "gelu_gradient": lambda x, dy: _gelu_slope(x) * dy,
}
# The core's forms of these have the right values, but a branch or an overflow would spoil their
# own derivatives at some points. Each takes the result's gradient, and then the operands.
_SMOOTH_FORMS: dict[tuple[str, int], Callable[..., Tensor]] = {
    ("chain_rule", 1): lambda dy, first, slope: _chain_rule(first, dy),
    ("dropout", 0): lambda dy, x, rate, key: native("dropout")(dy, rate, key),
    ("elu", 0): lambda dy, x, alpha: where(x > 0, dy, alpha * _exp(where(x > 0, 0.0, x)) * dy),
    ("logaddexp", 0): lambda dy, a, b: _share(a, b) * dy,
    ("logaddexp", 1): lambda dy, a, b: _share(b, a) * dy,
    ("sinh", 0): lambda dy, x: native("cosh")(x) * dy,
}


def is_elementwise(primitive: str) -> bool:
    return _derivative(primitive) is not None


def elementwise_rule(step: Step, slot: int, dy: Tensor) -> Tensor | None:
    tree, operands = _derivative(step.primitive)[slot], step.operands
    if tree is None:
        return None
    if step.attributes[0]:  # DyNet's operands keep their first axis, the batch, as they broadcast.
        operands = [
            shaped(x, x.shape[:1] + (1,) * (dy.ndim - x.ndim) + x.shape[1:]) for x in operands
        ]
    inputs = [*operands, step.results[0]]
    if smooth := _SMOOTH_FORMS.get((step.primitive, slot)):
        flow = smooth(dy, *operands)
    elif _is_guarded(tree, len(inputs)):
        flow = _chain_rule(dy, _evaluate(tree[2], [*inputs, 1.0], {}))
    else:
        flow = _evaluate(tree, [*inputs, dy], {})
    return summed_to(flow, operands[slot]._shape)


def _is_guarded(tree: Any, dy: int) -> bool:
    """Whether it is `where(dy, ..., dy)`, whose derivative by `dy` is wrong where that is zero."""
    return type(tree) is tuple and tree[0] == "where" and type(tree[1]) is int and tree[1] == dy


def _evaluate(tree: Any, inputs: list[Any], known: dict[int, Any]) -> Any:
    if type(tree) is not tuple:
        return inputs[tree] if type(tree) is int else tree
    if id(tree) not in known:
        function = _INSTRUCTIONS.get(tree[0]) or native(tree[0])
        known[id(tree)] = function(*[_evaluate(operand, inputs, known) for operand in tree[1:]])
    return known[id(tree)]
