"""Runs a graph's schedule on NumPy, slowly and plainly, to check the core against."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from plait import _core
from plait._base import DTYPES, FLOAT32, Array, describe
from plait.engine.internal import Place, RecordedNodes, Type
from plait.testing._combined_rules import rule_for


class ArrayExecutor:
    """Computes all that `graph` has recorded so far, batch by batch, with NumPy alone.

    Args:
        graph: A graph that can still use its weights.
        dtype: What to compute float32 tensors in.
        weights: Values to use for some parameters, in place of their own.
    """

    def __init__(
        self,
        graph: _core.Graph,
        dtype: type[np.floating[Any]] = np.float32,
        weights: Mapping[Any, Array] | None = None,
    ) -> None:
        self._graph, self._float = graph, np.dtype(dtype)
        leaves, batches = graph._export()
        self._batches = [RecordedNodes(*fields) for fields in batches]
        self._parameters = {node: owner for node, (_, owner) in leaves.items() if owner is not None}
        self._values: dict[int, Array] = {}
        for node, (array, owner) in leaves.items():
            array = (weights or {}).get(owner, array)
            kind = dtype if array.dtype.kind == "f" else array.dtype
            self._values[node] = array.astype(kind).ravel()
        with np.errstate(all="ignore"):
            for batch in self._batches:
                output = rule_for(batch).forward(*self._inputs(batch))
                output = np.asarray(output, self._dtype(batch.result_type))
                rows = output.reshape(len(batch.nodes), -1 if output.size else 0)
                self._values.update(zip(batch.nodes, rows, strict=True))

    def value(self, tensor: _core.Handle) -> Array:
        """The value of a tensor that the graph had recorded."""
        return _part(self._values, self._place(tensor), tensor._shape)

    def grad(self, loss: _core.Handle) -> dict[Any, Array]:
        """The gradient of `loss` for each parameter that the graph uses and that is not frozen."""
        gradients = {node: np.zeros(v.size, self._float) for node, v in self._values.items()}
        _part(gradients, self._place(loss), ())[...] = 1
        with np.errstate(all="ignore"):
            for batch in reversed(self._batches):
                if batch.result_type[1] == FLOAT32:
                    self._backward(batch, gradients)
        found: dict[Any, Array] = {}
        for node, parameter in self._parameters.items():
            found[parameter] = found.get(parameter, 0) + gradients[node].reshape(parameter._shape)
        return {p: gradient for p, gradient in found.items() if _core.requires_grad(p)}

    def _backward(self, batch: RecordedNodes, gradients: dict[int, Array]) -> None:
        shape = ((batch.parts,) if batch.parts > 1 else ()) + batch.result_type[0]
        own = [(node, 0) for node in batch.nodes]
        gradient, output = _stack(gradients, own, shape), _stack(self._values, own, shape)
        flows = rule_for(batch).backward(gradient, output, *self._inputs(batch))
        for flow, places, (shape, _) in zip(
            flows, batch.operands, batch.operand_types, strict=True
        ):
            for member, place in enumerate(places):
                if flow is not None and gradient[member].any():
                    _part(gradients, place, shape)[...] += flow[member]

    def _inputs(self, batch: RecordedNodes) -> list[Array]:
        slots = zip(batch.operands, batch.operand_types, strict=True)
        return [_stack(self._values, places, shape) for places, (shape, _) in slots]

    def _dtype(self, kind: Type) -> np.dtype[Any]:
        return self._float if kind[1] == FLOAT32 else DTYPES[kind[1]]

    def _place(self, tensor: _core.Handle) -> Place:
        place = tensor._place if getattr(tensor, "_graph", None) is self._graph else None
        if place is None or place[0] not in self._values:
            raise ValueError(
                "[ArrayExecutor] expected a tensor that its graph had already recorded, "
                f"got {describe(tensor)}"
            )
        return place


def _part(arrays: dict[int, Array], place: Place, shape: tuple[int, ...]) -> Array:
    node, offset = place
    return arrays[node][offset : offset + math.prod(shape)].reshape(shape)


def _stack(arrays: dict[int, Array], places: list[Place], shape: tuple[int, ...]) -> Array:
    return np.stack([_part(arrays, place, shape) for place in places])
