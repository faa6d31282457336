"""Moving elements about, in the core's order of axes. The public operations are made of these."""

import math
from collections.abc import Sequence

from plait.dynet._expressions.arguments import Shape, as_strides, check_list, dim_of
from plait.dynet._expressions.expression import Expression, operation
from plait.dynet._expressions.native import shape_of, view
from plait.engine.internal import strides_of

_strided = operation("strided")


def strided(x: Expression, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Expression:
    return _strided.apply((x,), offset, *shape, *strides)


def permute(x: Expression, order: Sequence[int]) -> Expression:
    shape = x._shape
    strides = strides_of(shape)
    return strided(x, 0, [shape[axis] for axis in order], [strides[axis] for axis in order])


def move_axis(x: Expression, source: int, target: int) -> Expression:
    order = list(range(len(x._shape)))
    if order[source] == order[target]:
        return x
    order.insert(order[target], order.pop(source))
    return permute(x, order)


def with_rank(x: Expression, rank: int) -> Expression:
    """Add or drop axes of length 1, on the right as DyNet sees it."""
    shape = x._shape
    if len(shape) == rank:
        return x
    return view(x, shape[0], *((1,) * rank + shape[1:])[1 - rank :])


def with_batch(x: Expression, batch: int) -> Expression:
    shape = x._shape
    if shape[0] == batch:
        return x
    return strided(x, 0, (batch, *shape[1:]), (0, *strides_of(shape[1:])))


def flat(owner: str, x: Expression) -> Expression:
    """Each member of the batch as a vector."""
    shape = shape_of(owner, x)
    return x if len(shape) == 2 else view(x, shape[0], math.prod(shape[1:]))


def expect_axes(owner: str, x: Expression, most: int) -> Expression:
    """`x` with exactly that many axes, if only axes of length 1 need come or go."""
    shape = shape_of(owner, x)
    if len(shape) == most + 1:
        return x
    if math.prod(shape[1:-most]) != 1:
        wanted = {1: "a vector", 2: "a matrix"}.get(most, f"at most {most} axes")
        raise ValueError(f"[{owner}] expected {wanted}, got {dim_of(shape)}")
    return with_rank(x, most + 1)


def common_batch(owner: str, *sizes: int) -> int:
    if len(unequal := set(sizes) - {1}) > 1:
        raise ValueError(f"[{owner}] expected batches of one size, or of 1, got {sorted(unequal)}")
    return max(sizes)


def aligned(
    owner: str, xs: list[Expression], rank: int = 2, free: int | None = None
) -> list[Expression]:
    """`xs` with one batch size and one rank. Only DyNet's axis `free` may differ in length."""
    check_list(owner, xs)
    shapes = [shape_of(owner, x) for x in xs]
    rank = max(rank, *map(len, shapes))
    batch = common_batch(owner, *[shape[0] for shape in shapes])

    def fixed_lengths(shape: Shape) -> list[int]:
        dim = dim_of(shape)[0] + (1,) * (rank - len(shape))
        return [length for d, length in enumerate(dim) if d != free]

    for shape in dict.fromkeys(shapes):
        if fixed_lengths(shape) != fixed_lengths(shapes[0]):
            rule = "one shape" if free is None else f"shapes that differ only on axis {free}"
            raise ValueError(
                f"[{owner}] expected {rule}, got {dim_of(shapes[0])} and {dim_of(shape)}"
            )
    return [with_batch(with_rank(x, rank), batch) for x in xs]


def alike(owner: str, xs: list[Expression]) -> list[Expression]:
    """`xs`, each with the first one's axes and the largest batch."""
    return [with_rank(x, len(xs[0]._shape)) for x in aligned(owner, xs)]


def sliced(owner: str, x: Expression, slices: Sequence[slice]) -> Expression:
    return _strided.apply((x,), *as_strides(owner, shape_of(owner, x), slices))
