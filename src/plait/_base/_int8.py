"""How a matrix of floats becomes int8 codes and scales."""

import warnings
from typing import NamedTuple, Self

import numpy as np

from plait._base._arrays import Array

_LARGEST_CODE = 127
# The kernels are fastest if no sum of eight codes exceeds 258: see core/backend/int8_matrix.h.
# Rounding can add a half to each.
_GROUP_ROWS, _LARGEST_SUM = 16, 258 - 4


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
        if np.count_nonzero(codes) < np.count_nonzero(matrix) / 2:
            warnings.warn(
                f"[{owner}] most of {name} rounds to zero beside its largest weights; "
                f"plait.quantize(model, skip=[{name!r}]) leaves it in float32",
                stacklevel=4,
            )
        return cls(codes, row_scales, column_scales)

    def decode(self) -> Array:
        matrix: Array = self.codes * self.row_scales[:, None]
        matrix *= self.column_scales
        return matrix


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
