"""The narrow formats of weights, and the arrays that hold a matrix in one of them."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from plait._base._arrays import Array

Shape = tuple[int, ...]

_VERSION = 2
# The suffixes of the arrays that follow the codes. The vectors are by axis.
ENCODING = ".encoding"
SCALES = ".row_scales", ".column_scales"
_VECTORS = (SCALES[0], ".row_offsets"), (SCALES[1], ".column_offsets")


class WeightFormat(NamedTuple):
    """What Python knows of a format. Its layout is in core/backend/narrow_matrix.h."""

    name: str
    bits: int
    dtype: type[np.integer[Any]]  # Of the stored codes.
    group: tuple[int, int]  # Down a column, this many weights take this many codes.
    tolerance: float  # A matrix is ruined if masks put its other weights off by this much.

    @property
    def is_integer(self) -> bool:
        return self.bits <= 8

    def codes_for(self, length: int) -> int:
        return -(-length // self.group[0]) * self.group[1]


NARROW_FORMATS = {
    one.name: one
    for one in [
        WeightFormat("bfloat16", 16, np.uint16, (1, 1), 0.05),
        WeightFormat("int8", 8, np.int8, (1, 1), 0.05),
        WeightFormat("int4", 4, np.uint8, (64, 36), 0.25),
    ]
}


class Encoding(NamedTuple):
    """How to read a matrix's arrays.

    Attributes:
        axis: That along which codes are grouped and rotated: 1 for a table, and otherwise 0.
    """

    format: WeightFormat
    axis: int
    rotated: bool

    def to_array(self) -> Array:
        return np.array([_VERSION, self.format.bits, self.axis, self.rotated], np.int64)

    @classmethod
    def from_array(cls, array: Array, name: str) -> Self:
        options = itertools.product(NARROW_FORMATS.values(), (0, 1), (False, True))
        for encoding in itertools.starmap(cls, options):
            if np.array_equal(array, encoding.to_array()):
                return encoding
        raise ValueError(
            f"[load] expected {name}{ENCODING} to name a format of weights, got "
            f"{array.ravel()[:5].tolist()}; it is damaged, or a newer plait wrote it"
        )

    def shapes(self, shape: Shape) -> dict[str, Shape]:
        """By suffix, those of the arrays that hold a matrix of this shape."""
        codes = list(shape)
        codes[self.axis] = self.format.codes_for(shape[self.axis])
        shapes: dict[str, Shape] = {"": tuple(codes), ENCODING: (4,)}
        for suffixes, length in zip(_VECTORS, shape, strict=True):
            shapes |= dict.fromkeys(suffixes if self.format.is_integer else (), (length,))
        return shapes

    def zero_words(self, shape: Shape) -> Array:
        """Room for the codes as the core takes them: a row of words for each line along `axis`."""
        size = self.format.codes_for(shape[self.axis]) * np.dtype(self.format.dtype).itemsize
        return np.zeros((shape[1 - self.axis], -(-size // 4)), np.uint32)

    def codes_in(self, words: Array, shape: Shape) -> Array:
        """A view of such words."""
        codes = words.view(self.format.dtype)[:, : self.format.codes_for(shape[self.axis])]
        return codes if self.axis else codes.T

    def vector_suffixes(self) -> tuple[str, ...]:
        """In the order that the core takes."""
        return _VECTORS[self.axis] + _VECTORS[1 - self.axis] if self.format.is_integer else ()

    def flip_signs(self, words: Array) -> None:
        """The core holds an int8 code plus 128. This converts either way, in place."""
        if self.format.dtype is np.int8:
            words ^= np.uint32(0x80808080)


def from_version_1(arrays: Mapping[str, Array], is_table: bool = False) -> dict[str, Array]:
    """Completes the codes and scales of int8 weights that had no rotation and no offsets."""
    zeros = {offsets: np.zeros_like(arrays[scales]) for scales, offsets in _VECTORS}
    encoding = Encoding(NARROW_FORMATS["int8"], int(is_table), rotated=False)
    return {**arrays, **zeros, ENCODING: encoding.to_array()}
