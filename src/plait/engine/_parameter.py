import warnings
from collections.abc import Collection
from typing import Any, Self

import numpy as np

from plait import _core
from plait._base import CPU, Array, Int8Matrix, announced, as_array, commit, describe, device_number
from plait.engine._isolation import current_example, set_requires_grad
from plait.engine._tensor import Tensor, TensorLike


class Parameter(Tensor):
    """Trainable float32 weights, copied from `data`. They belong to no graph and no thread."""

    # Its dotted name in the module that last listed it. An optimizer copies this when it is made.
    _name_in_module: str | None = None
    _has_module = False  # Whether some module has ever held it.
    # True once a hogwild optimizer or PyTorch has it. Their steps overwrite weights being read.
    _hogwild = False

    def __new__(cls, data: TensorLike) -> Self:
        return announced(_core.parameter(cls, as_array("Parameter", data, np.float32)))

    @property
    def requires_grad(self) -> bool:
        """`False` freezes the weights: they get no gradient, and no optimizer moves them.

        Each use of the parameter follows the value that this had when the use was recorded.
        """
        return _core.requires_grad(self)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if not isinstance(value, int | np.bool_):
            raise TypeError(f"[requires_grad] expected True or False, got {describe(value)}")
        set_requires_grad(self, bool(value))

    def assign(self, data: TensorLike) -> None:
        """Replace the weights. A graph that has begun to use any weights keeps the old ones."""
        commit([(_core.assign, [self], [as_array("assign", data, np.float32)])])

    def to(self, device: str) -> Self:
        """Move the weights themselves to a device, and return the parameter."""
        commit([(_core.move_parameters, [self], device_number("to", device))])
        return self

    def numpy(self) -> Array:
        """The current weights, read-only, and copied only from a GPU. Steps leave it alone.

        Inside `plait.map` or a `Batcher`, they are the version that the example sees.
        """
        return self._read()

    def _read(self) -> Array:
        example = current_example()
        graph = example and example.graph_to_follow()
        if not graph:
            return super()._read()
        # They are read first, so that no step can come between the check and the read.
        steps, newest = graph._hold_weights(), super()._read()
        if steps is None or not _core.changed_after(self, steps):
            return newest
        with graph:
            seen = self.reshape(self._shape)._read()
        seen.flags.writeable = False
        return seen

    def _item(self) -> Any:
        return self._read().item() if self._size == 1 else super()._item()

    def __reduce__(self) -> tuple[Any, ...]:
        state = vars(self) | {"requires_grad": self.requires_grad}
        if self._device != CPU:
            state["device"] = self.device
        return type(self), (self.numpy(),), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.requires_grad = bool(vars(self).pop("requires_grad", True))
        try:
            if "device" in state:
                self.to(vars(self).pop("device"))
        except RuntimeError as error:
            warnings.warn(f"{error}; the unpickled weights stay on the CPU", stacklevel=2)


class Int8Parameter(Parameter):
    """Frozen weights that are stored as int8. Reading them gives the floats that they stand for."""

    # Whether new values are to be encoded as a table's.
    is_table = False

    def __new__(cls, codes: Array, row_scales: Array, column_scales: Array) -> Self:
        return announced(_core.from_int8(cls, codes, row_scales, column_scales, True))

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if value:
            raise ValueError(
                "[requires_grad] expected float32 weights, got int8 ones, which cannot be trained; "
                "train the model that they were made from, and quantize it again"
            )

    def assign(self, data: TensorLike) -> None:
        """Replace the weights with the nearest that int8 can hold."""
        matrix = as_array("assign", data, np.float32)
        if matrix.shape != self.shape:
            raise ValueError(f"[assign] expected shape {self.shape}, got {matrix.shape}")
        encoded = Int8Matrix.encode("assign", "the new weights", matrix, self.is_table)
        commit([(_core.adopt, [self], [int8_storage(encoded)])])

    def stored(self) -> Int8Matrix:
        rows, columns = self.shape
        scales = np.empty(rows, np.float32), np.empty(columns, np.float32)
        matrix = Int8Matrix(np.empty(self.shape, np.int8), *scales)
        _core.read_int8(self, *matrix)
        for array in matrix:
            array.flags.writeable = False
        return matrix

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self.stored()), vars(self) | {"requires_grad": False}


def int8_storage(matrix: Int8Matrix) -> Tensor:
    """What `_core.adopt` takes as the new value of an `Int8Parameter`. It has no other use."""
    return _core.from_int8(Tensor, *matrix, False)


def read_weights(parameters: Collection[Parameter]) -> list[Array]:
    """Their weights at one moment, which later steps leave alone. Call this between commits."""
    arrays = _core.read_together(list(parameters))
    return [a.copy() if p._hogwild else a for p, a in zip(parameters, arrays, strict=True)]
