from plait.dynet._expression import BATCH_FIRST, Expression, operation

_tanh = operation("tanh", numbers=False)
_logistic = operation("sigmoid", name="logistic", numbers=False)
_cmult = operation("multiply", BATCH_FIRST, name="cmult", numbers=False)
_esum = operation("add_n", name="esum", numbers=False)
_concatenate = operation("concat", name="concatenate", numbers=False)
_affine = operation("column_affine", name="affine_transform", numbers=False)
_softmax = operation("softmax", numbers=False)
_pick_loss = operation("cross_entropy", True, name="pickneglogsoftmax")
_sum, _reshape = operation("sum", 1, True, name="sum_elems"), operation("reshape")


def tanh(x: Expression) -> Expression:
    return _tanh(x)


def logistic(x: Expression) -> Expression:
    return _logistic(x)


def cmult(x: Expression, y: Expression) -> Expression:
    return _cmult(x, y)


def esum(xs: list[Expression]) -> Expression:
    return _esum.apply(xs)


def sum_elems(x: Expression) -> Expression:
    return _sum(_reshape.apply((x,), x.dim()[1], -1))


def concatenate(xs: list[Expression], d: int = 0) -> Expression:
    return _concatenate.apply(xs, -1 - d)


def affine_transform(exprs: list[Expression]) -> Expression:
    """`b + W1 * x1 + W2 * x2 + ...`, from `[b, W1, x1, W2, x2, ...]`."""
    if len(exprs) == 3:
        return _affine(exprs[1], exprs[2], exprs[0])
    if len(exprs) % 2 == 0:
        raise ValueError(f"[affine_transform] expected an odd number of terms, got {len(exprs)}")
    total = exprs[0]
    for at in range(1, len(exprs), 2):
        total = _affine(exprs[at], exprs[at + 1], total)
    return total


def softmax(x: Expression) -> Expression:
    return _softmax(x)


def pickneglogsoftmax(x: Expression, v: int) -> Expression:
    return _pick_loss(x, v)
