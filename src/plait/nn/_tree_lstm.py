from collections.abc import Sequence
from typing import Any

from plait import ops
from plait._base import describe
from plait.engine import Tensor
from plait.engine.internal import TensorLike, operation
from plait.nn import _initial
from plait.nn._module import Module

_affine = operation("affine", name="TreeLSTM")


def _tree_cell(gates: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
    admit, emit, candidate = ops.split(gates, 3, -1)
    cell = ops.sigmoid(admit) * ops.tanh(candidate)
    for forget, child in zip(rest[: len(rest) // 2], rest[len(rest) // 2 :], strict=True):
        cell = cell + ops.sigmoid(forget) * child
    return ops.sigmoid(emit) * ops.tanh(cell), cell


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
            return _tree_cell(_affine(x, self.input_weight, self.bias))
        states, cells = self._unzipped(children)
        gates: Tensor = self.bias
        forget: Tensor = self.forget_bias
        if x is not None:
            gates = _affine(x, self.input_weight, gates)
            forget = _affine(x, self.forget_input_weight, forget)
        if self.arity is None:
            joined = ops.add_n(states) if len(states) > 1 else states[0]
            forgets = [_affine(state, self.forget_weights[0], forget) for state in states]
        else:
            joined = ops.concat(states, -1)
            forgets = [_affine(joined, weight, forget) for weight in self.forget_weights]
        gates = _affine(joined, self.child_weight, gates)
        return _tree_cell(gates, *forgets, *cells)

    def _unzipped(self, children: Any) -> tuple[list[Tensor], list[Tensor]]:
        if not isinstance(children, (tuple, list)):
            raise TypeError(f"[TreeLSTM] expected a list of children, got {describe(children)}")
        if not children:
            raise TypeError("[TreeLSTM] expected an input for a node without children, got None")
        if self.arity is not None and len(children) != self.arity:
            raise ValueError(
                f"[TreeLSTM] expected {self.arity} children or none, got {len(children)}"
            )
        states, cells = [], []
        for child in children:
            if not isinstance(child, (tuple, list)) or len(child) != 2:
                raise TypeError(
                    f"[TreeLSTM] expected a child's state (h, c), got {describe(child)}"
                )
            states.append(child[0])
            cells.append(child[1])
        return states, cells
