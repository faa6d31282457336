"""Products, contractions, and functions of square matrices."""

import contextlib

import numpy as np

from plait._base import Array
from plait.dynet._expressions.arguments import check_list, dim_of
from plait.dynet._expressions.composed import composed
from plait.dynet._expressions.expression import Expression, operation
from plait.dynet._expressions.layout import alike, expect_axes, with_rank
from plait.dynet._expressions.native import numpy_operation, shape_of, view
from plait.dynet._operations.reductions import esum, sum_elems
from plait.engine.internal import shortcut

_affine = operation("column_affine", name="affine_transform", numbers=False)
_multiply = operation("multiply", batch_first=True, name="dot_product", numbers=False)
_sum_rows = operation("sum", axis=-1, keep_axis=True)


@shortcut(_affine, list, picks=(1, 2, 0))
def affine_transform(exprs: list[Expression]) -> Expression:
    """`b + W1 * x1 + W2 * x2 + ...`, from `[b, W1, x1, W2, x2, ...]`."""
    check_list("affine_transform", exprs)
    if len(exprs) % 2 == 0:
        raise ValueError(f"[affine_transform] expected an odd number of terms, got {len(exprs)}")
    total = exprs[0]
    shape_of("affine_transform", total)
    for at in range(1, len(exprs), 2):
        try:
            total = _affine(exprs[at], exprs[at + 1], total)
        except ValueError:
            product = _affine(exprs[at], exprs[at + 1])
            if product._size != product._shape[0] * total._shape[-1]:
                raise
            total = total + product  # The product is one column, which is added to each of these.
    return total


@composed
def colwise_add(x: Expression, y: Expression) -> Expression:
    """The vector `y` added to each column of the matrix `x`."""
    matrix, vector = shape_of("colwise_add", x), shape_of("colwise_add", y)
    if len(matrix) != 3 or vector[1:] not in (matrix[2:], (1, matrix[2])):
        raise ValueError(
            f"[colwise_add] expected a matrix and a vector of its height, "
            f"got {dim_of(matrix)} and {dim_of(vector)}"
        )
    return x + y


@composed
def dot_product(x: Expression, y: Expression) -> Expression:
    products = _multiply(x, y)
    left, right = x._shape, y._shape
    if left != right and left[1:] != right[1:]:
        raise ValueError(
            f"[dot_product] expected one shape, got {dim_of(left)} and {dim_of(right)}"
        )
    return _sum_rows(products) if len(left) == 2 else sum_elems(products)


@composed
def trace_of_product(x: Expression, y: Expression) -> Expression:
    """The trace of `x * transpose(y)`."""
    return dot_product(*alike("trace_of_product", [x, y]))


@composed
def contract3d_1d(x: Expression, y: Expression) -> Expression:
    """The matrix whose element (i, j) is the sum over k of x[i, j, k] * y[k]."""
    if len(shape := shape_of("contract3d_1d", x)) != 4:
        raise ValueError(f"[contract3d_1d] expected three axes, got {dim_of(shape)}")
    product = view(x, *shape[:2], -1) * expect_axes("contract3d_1d", y, 1)
    return view(product, -1, *shape[2:])


@composed
def contract3d_1d_bias(x: Expression, y: Expression, b: Expression) -> Expression:
    return esum([contract3d_1d(x, y), b])


@composed
def contract3d_1d_1d(x: Expression, y: Expression, z: Expression) -> Expression:
    return contract3d_1d(x, y) * expect_axes("contract3d_1d_1d", z, 1)


@composed
def contract3d_1d_1d_bias(x: Expression, y: Expression, z: Expression, b: Expression) -> Expression:
    return esum([contract3d_1d_1d(x, y, z), b])


def _invert(x: Array) -> Array:
    """A singular matrix gives NaN, and does not spoil the others."""
    with contextlib.suppress(np.linalg.LinAlgError):
        return np.linalg.inv(x)
    singular = (np.linalg.slogdet(x).sign == 0)[..., None, None]
    return np.where(singular, np.nan, np.linalg.inv(np.where(singular, np.eye(x.shape[-1]), x)))


def _log_determinant(x: Array) -> Array:
    sign, size = np.linalg.slogdet(x)
    return np.where(sign < 0, np.nan, size)[..., None]


_inverse = numpy_operation("inverse", _invert, lambda gradient, y, x: -y.mT @ gradient @ y.mT)
_logdet = numpy_operation(
    "logdet",
    _log_determinant,
    lambda gradient, output, x: gradient[..., None] * _invert(x).mT,
    lambda shape: (shape[0], 1),
)


def _square_matrix(owner: str, x: Expression) -> Expression:
    matrix = expect_axes(owner, x, 2)
    if matrix._shape[1] != matrix._shape[2]:
        raise ValueError(f"[{owner}] expected a square matrix, got {x.dim()}")
    return matrix


@composed
def inverse(x: Expression) -> Expression:
    return with_rank(_inverse(_square_matrix("inverse", x)), min(len(x._shape), 3))


@composed
def logdet(x: Expression) -> Expression:
    return _logdet(_square_matrix("logdet", x))
