"""How a matrix of floats becomes int8 codes and scales."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from plait._base._arrays import Array

_LARGEST_CODE = 127
# The kernels are fastest if no sum of eight codes exceeds 258: see core/backend/int8_matrix.h.
# Rounding can add a half to each.
_GROUP_ROWS, _LARGEST_SUM = 16, 258 - 4
_FEW = 4  # Fewer weights than this may be tiny by chance.


class RuinedError(ValueError):
    """A matrix would lose its ordinary weights beside a few huge ones."""


class Int8Matrix(NamedTuple):
    """Element (i, j) stands for `codes[i, j] * row_scales[i] * column_scales[j]`."""

    codes: Array
    row_scales: Array
    column_scales: Array

    @classmethod
    def encode(cls, owner: str, name: str, matrix: Array, is_table: bool) -> Self:
        """A table is scaled row by row. Any other matrix is scaled to suit products."""
        largest = np.maximum(matrix.max(1), -matrix.min(1))
        if not np.isfinite(largest).all():
            raise ValueError(
                f"[{owner}] expected finite weights for int8, got NaN or infinity in {name}; "
                "`plait.quantize(model, skip=[name])` leaves a matrix in float32"
            )
        if is_table:
            row_scales = largest / np.float32(_LARGEST_CODE)
            column_scales = np.ones(matrix.shape[1], np.float32)
            scaled = matrix / _nonzero(row_scales)[:, None]
        else:
            row_scales = _typical_sizes(matrix)
            scaled = matrix / _nonzero(row_scales)[:, None]
            column_scales = _column_steps(scaled)
            scaled /= _nonzero(column_scales)
        codes = np.rint(scaled, out=scaled).astype(np.int8)
        encoded = cls(codes, row_scales, column_scales)
        if _is_ruined(matrix, encoded):
            raise RuinedError(
                f"[{owner}] expected weights that int8 can hold, got some in {name} that are lost "
                f"beside its largest; plait.quantize(model, skip=[{name!r}]) leaves it in float32"
            )
        return encoded

    def decode(self) -> Array:
        matrix: Array = self.codes * self.row_scales[:, None]
        matrix *= self.column_scales
        return matrix


def _is_ruined(matrix: Array, encoded: Int8Matrix) -> bool:
    """Whether many weights round to zero, or huge ones spoil a row or a column of the rest."""
    # In pretrained encoders, up to 6% of a matrix rounds to zero.
    present = np.count_nonzero(matrix)
    if present - np.count_nonzero(encoded.codes) > _FEW + present / 8:
        return True
    pieces = np.array_split(matrix.ravel("K"), 1 + matrix.size // 2**16)
    counts = np.sum([np.bincount(_sizes(piece), minlength=1024) for piece in pieces], 0)
    return any(
        _are_lost(matrix, encoded, (_sizes(matrix) <= size) & (matrix != 0))
        for size in _sizes_below_masks(counts)
    )


def _sizes_below_masks(counts: Array) -> Iterator[int]:
    """From how many weights have each size. Ordinary ones thin out, and masks lie beyond a gap."""
    used, total = 1 + np.flatnonzero(counts[1:]), counts[1:].sum()
    for at, (size, next_size) in enumerate(itertools.pairwise(used)):
        gap, above = next_size - size, counts[next_size:].sum()
        # Training leaves the odd outlier in a large matrix, up to three octaves beyond the rest.
        if gap <= (6 if above * 50_000 > total else 16):
            continue
        # The smallest weights may lie apart by chance. Those above are then many, of many sizes.
        if above <= total * 7 / 8 or len(used) - at <= 8:
            yield size


def _are_lost(matrix: Array, encoded: Int8Matrix, chosen: Array) -> bool:
    """Whether those of some row or column are off by 5% of the chosen weights' mean size."""
    errors = np.abs(encoded.decode() - matrix) * chosen
    worst = max((errors.sum(axis) / np.maximum(chosen.sum(axis), 1)).max() for axis in (0, 1))
    return bool(worst > np.abs(matrix[chosen]).mean() / 20)


def _sizes(weights: Array) -> Array:
    """In quarters of an octave, from the exponent and the next two bits. That of zero is 0."""
    sizes: Array = (weights.view(np.uint32) >> 21).astype(np.uint16) & 1023
    return sizes


def _nonzero(scales: Array) -> Array:
    """To divide by. Where a scale is zero or subnormal, the weights then round to zero."""
    return np.where(scales >= np.finfo(np.float32).tiny, scales, np.float32(np.inf))


def _typical_sizes(matrix: Array) -> Array:
    """Of each row, relative to the largest, after evening out the columns."""
    sizes = np.abs(matrix)
    sizes /= _nonzero(sizes.max())
    rows = sizes.mean(1)
    for _ in range(3):
        columns = np.einsum("i,ij->j", 1 / _nonzero(rows), sizes) / len(rows)
        rows = np.einsum("ij,j->i", sizes, 1 / _nonzero(columns)) / len(columns)
    relative: Array = rows / _nonzero(rows.max())
    return relative


def _column_steps(matrix: Array) -> Array:
    """The smallest step for each column that keeps its codes, and their sums, within bounds."""
    padded = np.pad(matrix, [(0, -len(matrix) % _GROUP_ROWS), (0, 0)])
    # The axes are the group, the word, the half of the word, the byte in that, and the column.
    groups = padded.reshape(-1, _GROUP_ROWS // 4, 2, 2, matrix.shape[1])
    net = np.abs(groups.sum((1, 3)))
    sizes = np.abs(groups, out=groups)
    of_one_sign = (sizes.sum((1, 3)) + net) / 2
    steps: Array = np.maximum(
        sizes.max((0, 1, 2, 3)) / _LARGEST_CODE, of_one_sign.max((0, 1)) / _LARGEST_SUM
    )
    return steps
