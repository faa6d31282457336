from collections.abc import Sequence
from typing import Any, cast

from plait import ops
from plait._base import describe
from plait.engine import Tensor
from plait.engine.internal import CompiledCell, TensorLike, as_tensor, operation
from plait.nn import _initial
from plait.nn._module import Module

_affine = operation("affine", name="TreeLSTM")

_State = tuple[Tensor, Tensor]


class TreeLSTM(Module):
    """One node of a Tree-LSTM (Tai, Socher and Manning, 2015).

    By default it is the child-sum kind, for any number of unordered children. With `arity`, a
    node has that many children or none, and each position has weights of its own.
    The gates lie in the order input, output, candidate.
    """

    def __init__(self, inputs: int, width: int, arity: int | None = None) -> None:
        inputs, width = _initial.sizes(self, inputs=inputs, width=width)
        (positions,) = _initial.sizes(self, arity=1 if arity is None else arity)
        self.arity = arity
        self.input_weight = _initial.glorot(inputs, width, gates=3)
        self.child_weight = _initial.glorot(positions * width, width, gates=3)
        self.bias = _initial.constant(3 * width)
        self.forget_input_weight = _initial.glorot(inputs, width)
        self.forget_weights = [_initial.glorot(positions * width, width) for _ in range(positions)]
        self.forget_bias = _initial.constant(width, 1)

    def __call__(
        self, x: TensorLike | None, children: Sequence[tuple[Tensor, Tensor]] = ()
    ) -> tuple[Tensor, Tensor]:
        """The node's state, (h, c), from its children's. A node with children may have no `x`."""
        if x is not None and isinstance(children, (tuple, list)) and not children:
            return cast(_State, _leaf(self.input_weight, self.bias, as_tensor("TreeLSTM", x)))
        self._check(children)
        state = _branch(
            self.input_weight,
            self.bias,
            self.forget_input_weight,
            self.forget_bias,
            self.child_weight,
            self.forget_weights,
            self.arity is None,
            None if x is None else as_tensor("TreeLSTM", x),
            children,
        )
        return cast(_State, state)

    def _check(self, children: Any) -> None:
        if not isinstance(children, (tuple, list)):
            raise TypeError(f"[TreeLSTM] expected a list of children, got {describe(children)}")
        if not children:
            raise TypeError("[TreeLSTM] expected an input for a node without children, got None")
        if self.arity is not None and len(children) != self.arity:
            raise ValueError(
                f"[TreeLSTM] expected {self.arity} children or none, got {len(children)}"
            )
        for child in children:
            if not isinstance(child, (tuple, list)) or len(child) != 2:
                raise TypeError(
                    f"[TreeLSTM] expected a child's state (h, c), got {describe(child)}"
                )


@CompiledCell
def _leaf(input_weight: Tensor, bias: Tensor, x: Tensor) -> _State:
    return _cell(_affine(x, input_weight, bias), [], [])


@CompiledCell
def _branch(
    input_weight: Tensor,
    gates: Tensor,
    forget_input_weight: Tensor,
    forget: Tensor,
    child_weight: Tensor,
    forget_weights: list[Tensor],
    sums_children: bool,
    x: Tensor | None,
    children: Sequence[_State],
) -> _State:
    """`gates` and `forget` start as their biases."""
    states, cells = zip(*children, strict=True)
    if x is not None:
        gates = _affine(x, input_weight, gates)
        forget = _affine(x, forget_input_weight, forget)
    if sums_children:
        joined = ops.add_n(states) if len(states) > 1 else states[0]
        forgets = [_affine(state, forget_weights[0], forget) for state in states]
    else:
        joined = ops.concat(states, -1)
        forgets = [_affine(joined, weight, forget) for weight in forget_weights]
    return _cell(_affine(joined, child_weight, gates), forgets, cells)


def _cell(gates: Tensor, forgets: list[Tensor], children: Sequence[TensorLike]) -> _State:
    admit, emit, candidate = ops.split(gates, 3, -1)
    cell = ops.sigmoid(admit) * ops.tanh(candidate)
    for forget, given in zip(forgets, children, strict=True):
        child = as_tensor("TreeLSTM", given)
        if not child.shape == forget.shape == cell.shape:
            raise ValueError(
                f"[TreeLSTM] expected a child's state of shape {cell.shape}, "
                f"got {forget.shape} and {child.shape}"
            )
        cell = cell + ops.sigmoid(forget) * child
    return ops.sigmoid(emit) * ops.tanh(cell), cell
