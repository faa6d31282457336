"""Sequences as lists of vectors. Unlike matrices, these have one shape at any length, and batch."""

import contextlib
from collections.abc import Iterable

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


def graph_of(tensors: Iterable[Tensor]) -> contextlib.AbstractContextManager[object]:
    """A context in which the tensors' graph is current.

    Outside it, an operation on weights alone would run at once, and get no gradient.
    """
    return next(filter(None, (x._graph for x in tensors)), contextlib.nullcontext())
