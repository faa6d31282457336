import contextlib
import warnings
from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np

from plait import _core
from plait._base import (
    CPU,
    NARROW_FORMATS,
    SCALES,
    Array,
    RuinedError,
    announced,
    as_array,
    commit,
    describe,
    device_number,
    encoded_storage,
    from_stored,
    from_version_1,
    narrow_arrays,
    pickle_hook,
)
from plait.engine._isolation import current_example, set_requires_grad
from plait.engine._tensor import Tensor, TensorLike

WEIGHT_FORMATS = ("float32", *NARROW_FORMATS)
# In a narrower matrix, the scales and the padding would take most of what the codes save.
LEAST_NARROW_LENGTH = 8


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

        Change weights only with `assign`. A write through this array, which `torch.from_numpy`
        allows, also changes what open graphs see.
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
        return type(self), (self.numpy(),), self._pickled_state()

    def _pickled_state(self) -> dict[str, Any]:
        state = vars(self) | {"requires_grad": self.requires_grad}
        return state if self._device == CPU else state | {"device": self.device}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.requires_grad = bool(vars(self).pop("requires_grad", True))
        try:
            if "device" in state:
                self.to(vars(self).pop("device"))
        except RuntimeError as error:
            warnings.warn(f"{error}; the unpickled weights stay on the CPU", stacklevel=2)


class NarrowParameter(Parameter):
    """Frozen weights in a narrow format. Reading them gives the floats that they stand for."""

    # Whether new values are to be encoded as a table's: for lookups, and for `table @ vector`.
    is_table = False

    def __new__(cls, storage: _core.Handle) -> Self:
        return announced(_core.narrow_parameter(cls, storage))

    @property
    def format(self) -> str:
        return _core.weight_format(self)

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if value:
            raise ValueError(
                f"[requires_grad] expected float32 weights, got {self.format} ones, which cannot "
                "be trained; train the model that they were made from, and quantize it again"
            )

    def assign(self, data: TensorLike) -> None:
        """Replace the weights with the nearest that the format can hold."""
        matrix = as_array("assign", data, np.float32)
        if matrix.shape != self.shape:
            raise ValueError(f"[assign] expected shape {self.shape}, got {matrix.shape}")
        commit([(_core.adopt, [self], [self.encoded("assign", "the new weights", matrix)])])

    def encoded(self, owner: str, name: str, matrix: Array) -> _core.Handle:
        """The storage that holds `matrix` in this parameter's format."""
        return encoded_storage(owner, name, matrix, self.format, self.is_table)

    def stored(self) -> dict[str, Array]:
        """The arrays that hold the weights, by the suffixes of their names."""
        return narrow_arrays(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_stored, (self.shape, self.stored()), self._pickled_state()


@pickle_hook
def _from_stored(shape: tuple[int, ...], arrays: Mapping[str, Array]) -> NarrowParameter:
    return NarrowParameter(from_stored("the pickled weights", shape, arrays))


def Int8Parameter(codes: Array, row_scales: Array, column_scales: Array) -> NarrowParameter:
    """Pickles with version 1 of the narrow formats call this."""
    arrays = {"": codes, SCALES[0]: row_scales, SCALES[1]: column_scales}
    return _from_stored(codes.shape, from_version_1(arrays))


def encoded_parameter(
    matrix: Array, weights: str, name: str, is_table: bool = False, owner: str = "load"
) -> Parameter:
    """A frozen parameter in the format `weights`, or an ordinary one if that would not suit it."""
    if weights != "float32" and matrix.ndim == 2 and min(matrix.shape) >= LEAST_NARROW_LENGTH:
        with contextlib.suppress(RuinedError):
            parameter = NarrowParameter(encoded_storage(owner, name, matrix, weights, is_table))
            parameter.is_table = is_table
            return parameter
    return Parameter(matrix)


def read_weights(parameters: Collection[Parameter]) -> list[Array]:
    """Their weights at one moment, which later steps leave alone. Call this between commits."""
    arrays = _core.read_together(list(parameters))
    return [a.copy() if p._hogwild else a for p, a in zip(parameters, arrays, strict=True)]
