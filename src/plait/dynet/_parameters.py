import math
from typing import Any, Self

import numpy as np

from plait import _core
from plait.dynet._expression import Expression, operation
from plait.engine import Gradients
from plait.engine._arrays import Array, as_array
from plait.engine._layout import as_shape
from plait.engine._locks import Lock
from plait.engine._random import weight_generator


class Pending:
    """The gradients that `backward` has added and `update` has not yet taken."""

    def __init__(self) -> None:
        self._lock, self._gradients = Lock(), Gradients()

    def add(self, gradients: Gradients) -> None:
        with self._lock:
            self._gradients = self._gradients + gradients if self._gradients else gradients

    def take(self) -> Gradients:
        with self._lock:
            taken, self._gradients = self._gradients, Gradients()
        return taken


class _Stored(Expression):
    _pending: Pending

    @classmethod
    def _create(cls, row_major: Array, pending: Pending) -> Self:
        created = _core.parameter(cls, as_array("add_parameters", row_major[None], np.float32))
        created._pending = pending
        return created

    def _assign(self, owner: str, row_major: Array) -> None:
        _core.assign([self], [as_array(owner, row_major[None], np.float32)])


class Parameters(_Stored):
    def shape(self) -> tuple[int, ...]:
        return self.dim()[0]

    def as_array(self) -> Array:
        return self.npvalue()

    def set_value(self, arr: Any) -> None:
        self._assign("set_value", np.asarray(arr).T)


class LookupParameters(_Stored):
    __getitem__ = operation("column_lookup", 1, False, name="lookup")

    def shape(self) -> tuple[int, ...]:
        return self._shape[1:2] + self._shape[:1:-1]

    def init_from_array(self, arr: Any) -> None:
        self._assign("init_from_array", np.moveaxis(np.asarray(arr).T, -1, 0))


class ParameterCollection:
    def __init__(self) -> None:
        self._pending = Pending()
        self._parameters: list[Parameters] = []
        self._tables: list[LookupParameters] = []

    def add_parameters(self, dim: int | tuple[int, ...], init: Any = None) -> Parameters:
        values = _initial(as_shape("add_parameters", dim, least=1), init).T
        self._parameters.append(Parameters._create(values, self._pending))
        return self._parameters[-1]

    def add_lookup_parameters(self, dim: tuple[int, ...], init: Any = None) -> LookupParameters:
        values = _initial(as_shape("add_lookup_parameters", dim, least=1), init)
        self._tables.append(LookupParameters._create(np.moveaxis(values.T, -1, 0), self._pending))
        return self._tables[-1]

    def parameters_list(self) -> list[Parameters]:
        return list(self._parameters)

    def lookup_parameters_list(self) -> list[LookupParameters]:
        return list(self._tables)


def _initial(shape: tuple[int, ...], init: Any) -> Array:
    if init is None:
        bound = math.sqrt(3 * len(shape) / sum(shape))
        return (weight_generator().random(shape, np.float32) - 0.5) * np.float32(2 * bound)
    return init if isinstance(init, np.ndarray) else np.full(shape, init, np.float32)
