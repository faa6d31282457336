"""Reshaping, transposing and joining."""

import math
from collections.abc import Sequence

from plait.dynet._expressions.arguments import MOST_AXES, Dim, as_shape, as_whole, check_list
from plait.dynet._expressions.expression import Expression
from plait.dynet._expressions.layout import aligned, permute, strided, with_rank
from plait.dynet._expressions.native import dim_of, operation, shape_of
from plait.engine.internal import list_shortcut

_concat = operation("concat", name="concatenate", numbers=False).apply
_stack = operation("stack", name="concatenate_cols", numbers=False).apply
_reshape = operation("reshape").apply
_as_row = operation("reshape", shape=[1, -1, 1])

_SWAP = [1, 0]


def reshape(x: Expression, d: Dim, batch_size: int = 1) -> Expression:
    """In column-major order. If `d` is as large as one member of the batch, the batch is kept."""
    old, new = shape_of("reshape", x), as_shape("reshape", d, batch_size)
    size = math.prod(new)
    if size == x._size:
        return _reshape((x,), *new)
    if batch_size == 1 and size * old[0] == x._size:
        return _reshape((x,), old[0], *new[1:])
    raise ValueError(f"[reshape] expected as many elements as {dim_of(old)}, got {dim_of(new)}")


def transpose(x: Expression, dims: Sequence[int] = _SWAP) -> Expression:
    """Axis i of the result is axis `dims[i]` of `x`."""
    shape = x._shape if type(x) is Expression else shape_of("transpose", x)
    if dims is _SWAP and len(shape) == 2:
        return _as_row(x) if shape[0] == 1 else _reshape((x,), *shape, 1)
    if dims is _SWAP and len(shape) == 3:
        batch, columns, rows = shape
        return strided(x, 0, (batch, rows, columns), (rows * columns, 1, rows))
    count = len(dims)
    if sorted(dims) != list(range(count)) or not count or math.prod(shape[1:-count]) != 1:
        raise ValueError(f"[transpose] expected each axis of {dim_of(shape)} once, got {dims}")
    return permute(with_rank(x, count + 1), [0, *[count - d for d in reversed(dims)]])


@list_shortcut(operation("concat", axis=-1, numbers=False))
def concatenate(xs: list[Expression], d: int = 0) -> Expression:
    if type(xs) is list and not d:
        try:
            return _concat(xs, axis=-1)
        except ValueError:
            pass  # The slower path below broadcasts batches and adds axes.
    if not 0 <= as_whole("concatenate", "an axis", d) < MOST_AXES:
        raise ValueError(f"[concatenate] expected an axis from 0 to {MOST_AXES - 1}, got {d}")
    return concatenate_cols(xs) if d == 1 else _join("concatenate", xs, d)


def concatenate_cols(xs: list[Expression]) -> Expression:
    check_list("concatenate_cols", xs)
    are_vectors = len(shape_of("concatenate_cols", xs[0])) == 2
    try:
        return _stack(xs, axis=1) if are_vectors else _concat(xs, axis=-2)
    except ValueError:
        pass
    return _join("concatenate_cols", xs, 1)


def _join(owner: str, xs: list[Expression], d: int) -> Expression:
    joined = _concat(aligned(owner, xs, d + 2, free=d), axis=-1 - d)
    return with_rank(joined, max(len(xs[0]._shape), d + 2))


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
