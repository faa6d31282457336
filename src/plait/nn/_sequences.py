"""Sequences as lists of vectors, whose nodes have the same shapes in examples of any length."""

import contextlib
from collections.abc import Iterable

from plait._base import describe
from plait.engine import Tensor
from plait.engine.internal import TensorLike, as_tensor


def as_vectors(owner: str, sequence: Iterable[TensorLike], width: int) -> list[Tensor]:
    """From a list of vectors, or from the rows of a matrix."""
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
    """Makes their graph current. Or work on weights alone would run at once, with no gradient."""
    return next(filter(None, (x._graph for x in tensors)), contextlib.nullcontext())
