"""Initial weights. Each initializer gives an array in the core's order of axes."""

import math
import numbers
import os
from pathlib import Path
from typing import Any

import numpy as np

from plait._base import Array, describe
from plait.dynet._expressions.arguments import Shape, as_floats, as_number
from plait.dynet._expressions.errors import ModelError
from plait.dynet._model.hidden_state import HidesState
from plait.engine.internal import weight_generator


class PyInitializer(HidesState):
    def _values(self, dim: Shape, is_table: bool) -> Array:
        """For a table, the last axis of `dim` counts the rows."""
        raise NotImplementedError("[PyInitializer] expected one of its subclasses")


class ConstInitializer(PyInitializer):
    def __init__(self, c: float) -> None:
        self._constant = float(c)

    def _values(self, dim: Shape, is_table: bool) -> Array:
        return np.full(dim[::-1], self._constant, np.float32)


class UniformInitializer(PyInitializer):
    def __init__(self, scale: float) -> None:
        self._scale = as_number("UniformInitializer", "a scale", scale)

    def _values(self, dim: Shape, is_table: bool) -> Array:
        values = weight_generator().random(dim[::-1], np.float32)
        values -= 0.5
        values *= 2 * self._scale
        return values


class NormalInitializer(PyInitializer):
    def __init__(self, mean: float = 0, var: float = 1) -> None:
        self._mean = as_number("NormalInitializer", "a mean", mean)
        self._deviation = math.sqrt(as_number("NormalInitializer", "a variance", var, 0))

    def _values(self, dim: Shape, is_table: bool) -> Array:
        draws = weight_generator().standard_normal(dim[::-1], np.float32)
        return draws * self._deviation + self._mean


class GlorotInitializer(PyInitializer):
    def __init__(self, is_lookup: bool = False, gain: float = 1.0) -> None:
        self._is_lookup, self._gain = is_lookup, as_number("GlorotInitializer", "a gain", gain)

    def _values(self, dim: Shape, is_table: bool) -> Array:
        counted = dim[:-1] if self._is_lookup and len(dim) > 1 else dim
        if len(counted) == 4:
            height, width, inputs, outputs = counted
            bound = math.sqrt(6 / max(1, height * width * (inputs + outputs)))
        else:
            bound = math.sqrt(3 * len(counted) / max(1, sum(counted)))
        return UniformInitializer(self._gain * bound)._values(dim, is_table)


def _side(owner: str, dim: Shape) -> int:
    if len(dim) != 2 or dim[0] != dim[1]:
        raise ModelError(f"[{owner}] expected a square matrix, got shape {dim}")
    return dim[0]


class IdentityInitializer(PyInitializer):
    def _values(self, dim: Shape, is_table: bool) -> Array:
        return np.eye(_side("IdentityInitializer", dim), dtype=np.float32)


class SaxeInitializer(PyInitializer):
    """A random orthonormal matrix, times `scale`."""

    def __init__(self, scale: float = 1.0) -> None:
        self._scale = as_number("SaxeInitializer", "a scale", scale)

    def _values(self, dim: Shape, is_table: bool) -> Array:
        side = _side("SaxeInitializer", dim)
        basis, triangle = np.linalg.qr(weight_generator().standard_normal((side, side)))
        values: Array = basis * np.sign(np.diag(triangle)) * self._scale
        return values


class FromFileInitializer(PyInitializer):
    """From a text file of numbers, in column-major order."""

    def __init__(self, fname: str | bytes | os.PathLike[str]) -> None:
        self._path = Path(os.fsdecode(fname))

    def _values(self, dim: Shape, is_table: bool) -> Array:
        words = self._path.read_text("utf-8-sig").split()
        try:
            return np.array(words, np.float32).reshape(dim[::-1])
        except ValueError as error:
            raise ModelError(
                f"[FromFileInitializer] expected {math.prod(dim)} numbers in {self._path}: {error}"
            ) from None


class NumpyInitializer(PyInitializer):
    def __init__(self, array: Array) -> None:
        self._array = as_floats("NumpyInitializer", array)

    def _values(self, dim: Shape, is_table: bool) -> Array:
        wanted = (dim[-1], *dim[:-1]) if is_table else dim
        if self._array.size != math.prod(dim):
            raise ValueError(f"[NumpyInitializer] expected shape {wanted}, got {self._array.shape}")
        array = self._array.reshape(wanted, order="F")
        return flip_rows(array) if is_table else array.T


def flip_rows(table: Array) -> Array:
    """Between a table as users see it and as the core holds it: each row's axes are reversed."""
    return table.transpose(0, *range(table.ndim - 1, 0, -1))


def initializer_for(
    owner: str, init: Any, shape: Shape, scale: float, mean: float, std: float
) -> PyInitializer:
    """What the argument `init` means. `shape` is as the user gave it."""
    if isinstance(init, PyInitializer):
        return init
    if isinstance(init, np.ndarray):
        return NumpyInitializer(init)
    if isinstance(init, numbers.Real):
        return ConstInitializer(float(init))
    match init:
        case None | "glorot":
            return GlorotInitializer()
        case "uniform":
            return UniformInitializer(scale)
        case "normal":
            return NormalInitializer(mean, std**2)
        case "he":
            return NormalInitializer(0, 1 / max(1, 2 * shape[-1]))
        case "identity":
            return IdentityInitializer()
        case "saxe":
            return SaxeInitializer(scale)
    raise ValueError(
        f"[{owner}] expected a number, an array, an initializer, 'glorot', 'uniform', 'normal', "
        f"'he', 'identity' or 'saxe', got {describe(init)}"
    )
