import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from plait import _core
from plait._base import Array, as_array
from plait.engine import Parameter, Tensor
from plait.engine.internal import (
    TensorLike,
    as_indices,
    operation,
    shortcut,
    weight_generator,
)
from plait.nn import _initial
from plait.nn._module import Module
from plait.saving.internal import MAY_BE_UNLISTED

_lookup = operation("take", axis=0, name="Embedding")


class Embedding(Module):
    """A table of `count` vectors. Only the rows that a graph uses get gradients and updates."""

    def __init__(self, count: int, width: int) -> None:
        count, width = _initial.sizes(self, count=count, width=width)
        self.weight = _initial.uniform((count, width), math.sqrt(3 / width))

    @classmethod
    def from_vectors(
        cls, vectors: TensorLike | Sequence[ArrayLike | None], *, freeze: bool = False
    ) -> Self:
        """A table that starts as a copy of pretrained vectors.

        Args:
            vectors: A matrix, or a list of rows. A row that is `None` starts at random, with the
                scale of the others.
            freeze: Whether it starts frozen, until `unfreeze()`.
        """
        if isinstance(vectors, Mapping):
            raise TypeError(
                "[Embedding] expected a list such as [vectors.get(word) for word in words], "
                "got a dict"
            )
        matrix = _filled(vectors) if isinstance(vectors, list | tuple) else _matrix(vectors)
        if not (finite := np.isfinite(matrix).all(1)).all():
            raise ValueError(
                f"[Embedding] expected finite vectors, got NaN or infinity in row {finite.argmin()}"
            )
        layer = cls.__new__(cls)
        layer.weight = _frozen_table(matrix) if freeze else Parameter(matrix)
        return layer

    @shortcut(_lookup, 2, picks=("weight", 1))
    def __call__(self, index: TensorLike) -> Tensor:
        """The vector of an integer, or the vectors of a list or a tensor of them."""
        return _lookup(self.weight, index if type(index) is int else as_indices("Embedding", index))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # The first two releases froze a table by making it a constant.
        if type(weight := state.get("weight")) is Tensor and not _core.tied_view(weight):
            self.weight = _frozen_table(weight)


def _frozen_table(vectors: TensorLike) -> Parameter:
    table = Parameter(vectors)
    table.requires_grad = False
    # It was no parameter in the first two releases, so their optimizers' states do not list it.
    vars(table)[MAY_BE_UNLISTED] = True
    return table


def _matrix(vectors: object) -> Array:
    matrix = as_array("Embedding", vectors, np.float32)
    if matrix.ndim != 2 or not matrix.size:
        raise ValueError(
            f"[Embedding] expected vectors of shape (count, width), got shape {matrix.shape}"
        )
    return matrix


def _filled(rows: Sequence[object]) -> Array:
    known = [index for index, row in enumerate(rows) if row is not None]
    if not known:
        raise ValueError(f"[Embedding] expected at least one vector, got none in {len(rows)} rows")
    given = _matrix([rows[index] for index in known])
    matrix = weight_generator().standard_normal((len(rows), given.shape[1]), np.float32)
    matrix *= np.sqrt(np.square(given).mean(where=np.isfinite(given)))
    matrix[known] = given
    return matrix
