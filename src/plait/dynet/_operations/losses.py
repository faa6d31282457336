"""Losses and distances. Each member of a batch has its own."""

import math
from collections.abc import Sequence

import numpy as np

from plait._base import Array
from plait.dynet._expressions.arguments import as_index, as_number, as_whole, core_axis
from plait.dynet._expressions.composed import composed
from plait.dynet._expressions.expression import Expression, operation
from plait.dynet._expressions.layout import alike, common_batch, expect_axes, move_axis, with_batch
from plait.dynet._expressions.native import index_constant, numpy_operation, shape_of, view
from plait.dynet._operations import elementwise as each
from plait.dynet._operations.reductions import squared_norm, sum_elems
from plait.engine.internal import shortcut

_cross_entropy = operation("cross_entropy", keep_axis=True, name="pickneglogsoftmax_batch")
_one_cross_entropy = operation(
    "cross_entropy", keep_axis=True, one_row=True, name="pickneglogsoftmax"
)
_hinge = operation("hinge")
_huber = operation("huber", batch_first=True)
_binary_log_loss = operation("binary_log_loss", batch_first=True)


@shortcut(_one_cross_entropy, 2)
def pickneglogsoftmax(x: Expression, v: int) -> Expression:
    scores = expect_axes("pickneglogsoftmax", x, 1)
    if scores._shape[0] != 1:
        raise ValueError(
            f"[pickneglogsoftmax] expected a batch of 1, got {x.dim()}; "
            "pickneglogsoftmax_batch takes a label for each member"
        )
    return _one_cross_entropy(scores, as_index("pickneglogsoftmax", v))


def pickneglogsoftmax_batch(x: Expression, vs: Sequence[int]) -> Expression:
    owner = "pickneglogsoftmax_batch"
    scores = expect_axes(owner, x, 1)
    batch, classes = scores._shape
    labels = index_constant(owner, vs, classes)
    if labels._size != batch:
        raise ValueError(
            f"[{owner}] expected a label for each of the batch's {batch} members, "
            f"got {labels._size}"
        )
    return _cross_entropy(scores, labels)


@composed
def _hinge_of_vectors(x: Expression, labels: Expression, margin: float) -> Expression:
    scores = expect_axes("hinge", x, 1)
    batch = common_batch("hinge", scores._shape[0], labels._size)
    margin = as_number("hinge", "a margin", margin)
    return _hinge(with_batch(scores, batch), with_batch(labels, batch), margin)


@composed
def _hinge_of_matrix(x: Expression, labels: Expression, d: int, margin: float) -> Expression:
    matrix = expect_axes("hinge_dim", x, 2)
    scores = move_axis(matrix, core_axis("hinge_dim", d, matrix._shape), -1)
    batch, problems, _ = scores._shape
    if labels._size != problems:
        raise ValueError(f"[hinge_dim] expected {problems} labels, got {labels._size}")
    margin = as_number("hinge_dim", "a margin", margin)
    losses = _hinge(scores, with_batch(view(labels, 1, problems), batch), margin)
    return view(losses, batch, problems)


def hinge(x: Expression, v: int, m: float = 1.0) -> Expression:
    """The sum of how far each other score comes within the margin `m` of score `v`."""
    is_plain = type(x) is Expression and type(v) is int and type(m) is float
    if is_plain and m >= 0 and len(x._shape) == 2:
        return _hinge(x, v, m)
    return hinge_batch(x, (v,), m)


def hinge_batch(x: Expression, vs: Sequence[int], m: float = 1.0) -> Expression:
    return _hinge_of_vectors(x, index_constant("hinge", vs, shape_of("hinge", x)[-1]), m)


def hinge_dim(x: Expression, v: Sequence[int], d: int = 0, m: float = 1.0) -> Expression:
    """A hinge loss for each column of a matrix, or with `d=1` for each row."""
    shape = shape_of("hinge_dim", x)
    if len(shape) != 3 or type(d) is not int or d not in (0, 1):
        shape = expect_axes("hinge_dim", x, 2)._shape
        d = 2 - core_axis("hinge_dim", d, shape)
    return _hinge_of_matrix(x, index_constant("hinge_dim", v, shape[2 - d]), d, m)


def _difference(owner: str, x: Expression, y: Expression) -> Expression:
    x, y = alike(owner, [x, y])
    return x - y


@composed
def squared_distance(x: Expression, y: Expression) -> Expression:
    return squared_norm(_difference("squared_distance", x, y))


@composed
def l1_distance(x: Expression, y: Expression) -> Expression:
    return sum_elems(each.abs(_difference("l1_distance", x, y)))


@composed
def huber_distance(x: Expression, y: Expression, c: float = 1.345) -> Expression:
    cutoff = as_number("huber_distance", "a cutoff", c)
    return sum_elems(_huber(_difference("huber_distance", x, y), cutoff))


@composed
def pairwise_rank_loss(x: Expression, y: Expression, m: float = 1.0) -> Expression:
    margin = as_number("pairwise_rank_loss", "a margin", m)
    return each.rectify(margin - _difference("pairwise_rank_loss", x, y))


@composed
def binary_log_loss(x: Expression, y: Expression) -> Expression:
    """`x` holds probabilities, and `y` targets. Probabilities of 0 and 1 give finite losses."""
    return sum_elems(_binary_log_loss(*alike("binary_log_loss", [x, y])))


def _poisson_loss(log_rate: Array, count: int) -> Array:
    """In float64, because for a large count the three terms nearly cancel."""
    log_rate = log_rate.astype(np.float64)
    loss: Array = np.exp(log_rate) - log_rate * count + math.lgamma(count + 1)
    return loss


_poisson = numpy_operation(
    "poisson_loss",
    _poisson_loss,
    lambda gradient, y, log_rate, count: gradient * (np.exp(log_rate, dtype=np.float64) - count),
)


@composed
def poisson_loss(log_lambda: Expression, x: int) -> Expression:
    """The negative log probability of the count `x`."""
    if math.prod(shape_of("poisson_loss", log_lambda)[1:]) != 1:
        raise ValueError(f"[poisson_loss] expected one number, got {log_lambda.dim()}")
    return _poisson(log_lambda, count=as_whole("poisson_loss", "a count", x, 0))
