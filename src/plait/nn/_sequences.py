"""A sequence may be given as a list of vectors, or as the rows of a matrix."""

import contextlib
from collections.abc import Iterable
from typing import TypeGuard

from plait import ops
from plait._base import describe
from plait.engine import Tensor
from plait.engine.internal import TensorLike, as_tensor


def as_vectors(owner: str, sequence: Iterable[TensorLike], width: int) -> list[Tensor]:
    """Checks a list of vectors, or splits a matrix into its rows."""
    shape = getattr(sequence, "shape", None)
    if not isinstance(sequence, Iterable):
        raise TypeError(f"[{owner}] expected a sequence of vectors, got {describe(sequence)}")
    if shape is not None and len(shape) != 2:
        raise ValueError(
            f"[{owner}] expected one example, as a list of vectors or a matrix of shape "
            f"(length, {width}), got shape {shape}"
        )
    vectors = [x if type(x) is Tensor else as_tensor(owner, x) for x in sequence]
    for position, x in enumerate(vectors):
        if x._shape != (width,):
            raise ValueError(
                f"[{owner}] expected vectors of shape {(width,)}, "
                f"got {x.shape} at position {position}"
            )
    return vectors


def as_matrix(owner: str, sequence: Iterable[TensorLike], width: int) -> Tensor:
    """Checks a matrix, or stacks a list of vectors as its rows."""
    if type(sequence) is Tensor and sequence._shape[1:] == (width,):
        return sequence
    vectors = as_vectors(owner, sequence, width)
    return ops.stack(vectors) if vectors else ops.zeros((0, width))


def is_traced_matrix(sequence: object) -> TypeGuard[Tensor]:
    """A layer can leave the checks of such a matrix to its operations.

    A trace that reads no length serves all lengths. If it fails, the layer runs as plain Python.
    """
    if type(sequence) is not Tensor or sequence.ndim != 2:
        return False
    return sequence._graph is not None and sequence._graph._is_trace


def graph_of(tensors: Iterable[Tensor]) -> contextlib.AbstractContextManager[object]:
    """A context in which the tensors' graph is current.

    Outside it, an operation on weights alone would run at once, and get no gradient.
    """
    return next(filter(None, (x._graph for x in tensors)), contextlib.nullcontext())
