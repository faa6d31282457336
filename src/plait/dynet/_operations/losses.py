"""Losses and distances. Each member of a batch has its own."""

import math
from collections.abc import Sequence

import numpy as np

from plait._base import Array
from plait.dynet._expressions.arguments import as_index, as_indices, as_number, as_whole, core_axis
from plait.dynet._expressions.expression import Expression
from plait.dynet._expressions.layout import alike, common_batch, expect_axes, move_axis, with_batch
from plait.dynet._expressions.native import (
    from_core,
    numpy_operation,
    operation,
    shape_of,
    view,
)
from plait.dynet._operations import elementwise as each
from plait.dynet._operations.reductions import squared_norm, sum_elems
from plait.engine.internal import shortcut

_cross_entropy = operation("cross_entropy", keep_axis=True, name="pickneglogsoftmax_batch")
_one_cross_entropy = operation(
    "cross_entropy", keep_axis=True, one_row=True, name="pickneglogsoftmax"
)
_take, _sum = operation("take", axis=0), operation("sum", axis=-1)
_log1p, _less = operation("log1p"), operation("less", batch_first=True)
_where = operation("where", batch_first=True)
_at_most, _at_least = operation("minimum", batch_first=True), operation("maximum", batch_first=True)

_SMALLEST = float(np.finfo(np.float32).tiny)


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
    indices = as_indices(owner, vs, classes)
    if len(indices) != batch:
        raise ValueError(
            f"[{owner}] expected a label for each of the batch's {batch} members, "
            f"got {len(indices)}"
        )
    return _cross_entropy(scores, from_core(indices))


def _hinge(owner: str, scores: Expression, labels: Array, margin: float) -> Expression:
    """`scores` is (batch, problems, classes), and `labels` broadcasts to (batch, problems)."""
    batch = common_batch(owner, scores._shape[0], len(labels))
    scores = with_batch(scores, batch)
    _, problems, classes = scores._shape
    starts = classes * np.arange(batch * problems).reshape(batch, problems, 1)
    right = _take(view(scores, -1), from_core(starts + labels[..., None]))
    excess = each.rectify(scores - right + as_number(owner, "a margin", margin))
    return _sum(_where(from_core(labels[..., None] != np.arange(classes)), excess, 0.0))


def hinge(x: Expression, v: int, m: float = 1.0) -> Expression:
    """The sum of how far each other score comes within the margin `m` of score `v`."""
    return hinge_batch(x, [v], m)


def hinge_batch(x: Expression, vs: Sequence[int], m: float = 1.0) -> Expression:
    scores = expect_axes("hinge", expect_axes("hinge", x, 1), 2)
    return _hinge("hinge", scores, as_indices("hinge", vs, scores._shape[2])[:, None], m)


def hinge_dim(x: Expression, v: Sequence[int], d: int = 0, m: float = 1.0) -> Expression:
    """A hinge loss for each column of a matrix, or with `d=1` for each row."""
    matrix = expect_axes("hinge_dim", x, 2)
    scores = move_axis(matrix, core_axis("hinge_dim", d, matrix._shape), -1)
    labels = as_indices("hinge_dim", v, scores._shape[2])
    if len(labels) != scores._shape[1]:
        raise ValueError(f"[hinge_dim] expected {scores._shape[1]} labels, got {len(labels)}")
    return _hinge("hinge_dim", scores, labels[None], m)


def _difference(owner: str, x: Expression, y: Expression) -> Expression:
    x, y = alike(owner, [x, y])
    return x - y


def squared_distance(x: Expression, y: Expression) -> Expression:
    return squared_norm(_difference("squared_distance", x, y))


def l1_distance(x: Expression, y: Expression) -> Expression:
    return sum_elems(each.abs(_difference("l1_distance", x, y)))


def huber_distance(x: Expression, y: Expression, c: float = 1.345) -> Expression:
    distance = each.abs(_difference("huber_distance", x, y))
    near = _at_most(distance, as_number("huber_distance", "a cutoff", c))
    return sum_elems(each.cmult(near, distance - near * 0.5))


def pairwise_rank_loss(x: Expression, y: Expression, m: float = 1.0) -> Expression:
    margin = as_number("pairwise_rank_loss", "a margin", m)
    return each.rectify(margin - _difference("pairwise_rank_loss", x, y))


def binary_log_loss(x: Expression, y: Expression) -> Expression:
    """`x` holds probabilities, and `y` targets. Probabilities of 0 and 1 give finite losses."""
    x, y = alike("binary_log_loss", [x, y])
    log_yes = each.log(_at_least(x, _SMALLEST))
    log_no = _where(_less(x, 1.0), _log1p(-x), math.log(_SMALLEST))
    return -sum_elems(each.cmult(y, log_yes) + each.cmult(1.0 - y, log_no))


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


def poisson_loss(log_lambda: Expression, x: int) -> Expression:
    """The negative log probability of the count `x`."""
    if math.prod(shape_of("poisson_loss", log_lambda)[1:]) != 1:
        raise ValueError(f"[poisson_loss] expected one number, got {log_lambda.dim()}")
    return _poisson(log_lambda, count=as_whole("poisson_loss", "a count", x, 0))
