"""What `Expression.tensor_value` gives: a value that has left its graph."""

import numpy as np

from plait._base import Array
from plait.dynet._expressions.arguments import as_whole
from plait.dynet._expressions.graph import current_graph
from plait.engine.internal import draw_key


class Tensor:
    def __init__(self, values: Array) -> None:
        self._values = values

    def __str__(self) -> str:
        return f"<Dynet Tensor:{'int' if self._values.dtype.kind == 'i' else 'float'}>"

    def as_numpy(self) -> Array:
        return self._values.copy()

    def topk(self, dim: int = 0, num: int = 1) -> "tuple[Tensor, Tensor]":
        """The `num` largest values along an axis, largest first, and their positions."""
        dim, num = as_whole("topk", "an axis", dim), as_whole("topk", "a count", num)
        order = np.argsort(-self._values, dim, kind="stable")
        if not 1 <= num <= order.shape[dim]:
            raise ValueError(f"[topk] expected a count from 1 to {order.shape[dim]}, got {num}")
        positions = order.take(range(num), dim)
        return Tensor(np.take_along_axis(self._values, positions, dim)), Tensor(positions)

    def argmax(self, dim: int = 0, num: int = 1) -> "Tensor":
        if num == 1:
            return Tensor(self._values.argmax(as_whole("argmax", "an axis", dim), keepdims=True))
        return self.topk(dim, num)[1]

    def categorical_sample_log_prob(self, dim: int = 0, num: int = 1) -> "Tensor":
        """Positions along an axis, drawn without replacement from log probabilities."""
        noise = np.random.default_rng(draw_key(current_graph())).gumbel(size=self._values.shape)
        return Tensor(self._values + noise).argmax(dim, num)
