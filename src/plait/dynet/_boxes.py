"""Mutable wrappers of numbers, such as `FloatValue`, which DyNet's Cython layer exposes."""

from collections.abc import Iterable

import numpy as np

from plait.dynet._expressions.arguments import as_whole


def _unsigned(value: int) -> int:
    if as_whole("UnsignedValue", "a value", value) < 0:
        raise OverflowError(f"[UnsignedValue] expected a value of at least 0, got {value}")
    return int(value)


class FloatValue:
    def __init__(self, val: float = 0) -> None:
        self.set(val)

    def get(self) -> float:
        return self._value

    def set(self, val: float) -> None:
        self._value = float(np.float32(val))


class UnsignedValue:
    def __init__(self, val: int = 0) -> None:
        self.set(val)

    def get(self) -> int:
        return self._value

    def set(self, val: int) -> None:
        self._value = _unsigned(val)


class FloatVectorValue:
    def __init__(self, vals: Iterable[float]) -> None:
        self.set(vals)

    def get(self) -> list[float]:
        return list(self._values)

    def set(self, newval: Iterable[float]) -> None:
        self._values = [float(np.float32(value)) for value in newval]

    def size(self) -> int:
        return len(self._values)


class UnsignedVectorValue:
    def __init__(self, vals: Iterable[int]) -> None:
        self.set(vals)

    def get(self) -> list[int]:
        return list(self._values)

    def set(self, newval: Iterable[int]) -> None:
        self._values = [_unsigned(value) for value in newval]

    def size(self) -> int:
        return len(self._values)
