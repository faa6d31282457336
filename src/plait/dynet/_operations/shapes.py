"""Reshaping, transposing and joining."""

import math
from collections.abc import Sequence

from plait.dynet._expressions.arguments import (
    MOST_AXES,
    Dim,
    as_shape,
    as_whole,
    check_list,
    dim_of,
)
from plait.dynet._expressions.composed import composed
from plait.dynet._expressions.expression import Expression, operation
from plait.dynet._expressions.layout import aligned, permute, with_rank
from plait.dynet._expressions.native import shape_of
from plait.engine.internal import shortcut

_concat = operation("concat", name="concatenate", numbers=False).apply
_join_rows = operation("concat", axis=-1, numbers=False)
_reshape = operation("reshape").apply

_SWAP = [1, 0]


@composed
def reshape(x: Expression, d: Dim, batch_size: int = 1) -> Expression:
    """In column-major order. If `d` is as large as one member of the batch, the batch is kept."""
    old, new = shape_of("reshape", x), as_shape("reshape", d, batch_size)
    size = math.prod(new)
    if size == x._size:
        return _reshape((x,), *new)
    if new[0] == 1 and size * old[0] == x._size:
        return _reshape((x,), old[0], *new[1:])
    raise ValueError(f"[reshape] expected as many elements as {dim_of(old)}, got {dim_of(new)}")


@composed
def transpose(x: Expression, dims: Sequence[int] = _SWAP) -> Expression:
    """Axis i of the result is axis `dims[i]` of `x`."""
    shape = shape_of("transpose", x)
    dims = [as_whole("transpose", "an axis", d) for d in dims]
    count = len(dims)
    if sorted(dims) != list(range(count)) or not count or math.prod(shape[1:-count]) != 1:
        raise ValueError(f"[transpose] expected each axis of {dim_of(shape)} once, got {dims}")
    return permute(with_rank(x, count + 1), [0, *[count - d for d in reversed(dims)]])


@shortcut(_join_rows, list, one_batch=True)
def concatenate(xs: list[Expression], d: int = 0) -> Expression:
    if type(d) is not int or not 0 <= d < MOST_AXES:
        d = as_whole("concatenate", "an axis", d)
        if not 0 <= d < MOST_AXES:
            raise ValueError(f"[concatenate] expected an axis from 0 to {MOST_AXES - 1}, got {d}")
    if d == 1:
        return concatenate_cols(xs)
    return _join("concatenate", xs, d) if d else _rows_of(xs)


def concatenate_cols(xs: list[Expression]) -> Expression:
    if type(xs) is not list or not xs:
        check_list("concatenate_cols", xs)
    are_vectors = len(shape_of("concatenate_cols", xs[0])) == 2
    return _vectors_as_columns(xs) if are_vectors else _columns_of(xs)


# Each of these is one native call if the operands agree. If not, `_join` broadcasts or explains.
@shortcut(_join_rows, list, one_batch=True)
def _rows_of(xs: list[Expression]) -> Expression:
    return _join("concatenate", xs, 0)


@shortcut(operation("stack", axis=1, numbers=False), list, one_batch=True)
def _vectors_as_columns(xs: list[Expression]) -> Expression:
    return _join("concatenate_cols", xs, 1)


@shortcut(operation("concat", axis=-2, numbers=False), list, one_batch=True)
def _columns_of(xs: list[Expression]) -> Expression:
    return _join("concatenate_cols", xs, 1)


@composed
def _join(owner: str, xs: list[Expression], d: int) -> Expression:
    joined = _concat(aligned(owner, xs, d + 2, free=d), axis=-1 - d)
    return with_rank(joined, max(len(xs[0]._shape), d + 2))


@shortcut(operation("concat", axis=0, numbers=False), list)
def concatenate_to_batch(xs: list[Expression]) -> Expression:
    check_list("concatenate_to_batch", xs)
    shapes = [shape_of("concatenate_to_batch", x) for x in xs]
    for shape in shapes:
        if shape[1:] != shapes[0][1:]:
            raise ValueError(
                f"[concatenate_to_batch] expected one shape, "
                f"got {dim_of(shapes[0])} and {dim_of(shape)}"
            )
    return _concat(xs, axis=0)
