from typing import Any, Self

import numpy as np

from plait import _core
from plait._base import Array, as_array
from plait.engine._tensor import Tensor, TensorLike


class Parameter(Tensor):
    """Trainable float32 weights, copied from `data`. They belong to no graph and no thread."""

    __module__ = "plait"

    def __new__(cls, data: TensorLike) -> Self:
        return _core.parameter(cls, as_array("Parameter", data, np.float32))

    def assign(self, data: TensorLike) -> None:
        """Replace the weights. A graph that has begun to use any weights keeps the old ones."""
        _core.assign([self], [as_array("assign", data, np.float32)])

    def numpy(self) -> Array:
        """The current weights, read-only and not copied. Later steps leave this array as it is."""
        return self._read()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.numpy(),), vars(self) or None
