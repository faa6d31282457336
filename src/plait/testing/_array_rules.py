"""Each primitive again, in NumPy. Every array has the batch of nodes as its first axis.

`RULES[name](*attributes)` is a rule: forward(*inputs), and backward(gradient, output, *inputs),
which gives an array or None for each input. A custom operation has the same form.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait._base import DTYPES, FLOAT32, Array

Function = Callable[..., Any]


def _no_gradient(gradient: Array, output: Array, *inputs: Array) -> list[None]:
    return [None] * len(inputs)


class Rule(NamedTuple):
    forward: Function
    backward: Callable[..., Sequence[Array | None]] = _no_gradient


def _past_batch(axis: int) -> int:
    return axis + 1 if axis >= 0 else axis


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _unary(value: Function, slope: Function) -> Callable[[], Rule]:
    return lambda: Rule(value, lambda g, y, x: [np.where(g == 0, 0, g * slope(x, y))])


def _padded(x: Array, rank: int, kept: int = 0) -> Array:
    front = min(1 + kept, x.ndim)
    return x.reshape(x.shape[:front] + (1,) * (rank - x.ndim) + x.shape[front:])


def _unbroadcast(gradient: Array, padded: Array, original: Array) -> Array:
    stretched = tuple(axis for axis, length in enumerate(padded.shape) if length == 1)
    return np.reshape(gradient.sum(stretched, keepdims=True), original.shape)


def _elementwise(value: Function, slopes: Function | None = None) -> Callable[[int], Rule]:
    def rule(kept: int) -> Rule:
        def aligned(inputs: Sequence[Array]) -> list[Array]:
            return [_padded(x, max(other.ndim for other in inputs), kept) for x in inputs]

        def backward(g: Array, y: Array, *inputs: Array) -> list[Array | None]:
            padded = aligned(inputs)
            each = slopes(*padded) if slopes else [None] * len(inputs)
            return [
                None if slope is None else _unbroadcast(np.where(g == 0, 0, g * slope), full, x)
                for slope, full, x in zip(each, padded, inputs, strict=True)
            ]

        return Rule(lambda *inputs: value(*aligned(inputs)), backward)

    return rule


def _gathering(positions: Function) -> Rule:
    """The rule of a gather. `positions(x, *others)` gives each result element's index in `x`."""

    def places(x: Array, *others: Array) -> Array:
        at = positions(x, *others)
        return np.asarray(at + _padded(np.arange(len(x)) * x[0].size, at.ndim))

    def backward(g: Array, y: Array, x: Array, *others: Array) -> list[Array | None]:
        flow = np.zeros(x.size, g.dtype)
        np.add.at(flow, places(x, *others).ravel(), g.ravel())
        return [flow.reshape(x.shape), *[None] * len(others)]

    return Rule(lambda x, *others: x.ravel()[places(x, *others)], backward)


def _strided(offset: int, *layout: int) -> Rule:
    shape, strides = layout[: len(layout) // 2], layout[len(layout) // 2 :]
    at = offset + np.tensordot(np.array(strides, int), np.indices(shape), 1)
    return _gathering(lambda x: at[None])


def _take(axis: int, negative_allowed: int) -> Rule:
    def positions(x: Array, indices: Array) -> Array:
        every = np.arange(x[0].size).reshape(x.shape[1:])
        return np.stack([every.take(member, axis) for member in indices])

    return _gathering(positions)


def _concat(axis: int) -> Rule:
    axis = _past_batch(axis)
    return Rule(
        lambda *inputs: np.concatenate(inputs, axis),
        lambda g, y, *inputs: np.split(g, np.cumsum([x.shape[axis] for x in inputs])[:-1], axis),
    )


def _stack(axis: int) -> Rule:
    axis = _past_batch(axis)
    return Rule(lambda *inputs: np.stack(inputs, axis), lambda g, *_: list(np.moveaxis(g, axis, 0)))


def _reduction(value: Function, weights: Function | None = None) -> Callable[[int, int], Rule]:
    def rule(axis: int, keep: int) -> Rule:
        axis = _past_batch(axis)

        def backward(g: Array, y: Array, x: Array) -> list[Array | None]:
            return [weights and (g if keep else np.expand_dims(g, axis)) * weights(x, axis)]

        return Rule(lambda x: value(x, axis, keepdims=bool(keep)), backward)

    return rule


def _one_hot(choose: Function) -> Function:
    return lambda x, axis: np.indices(x.shape)[axis] == choose(x, axis, keepdims=True)


def _logsumexp(x: Array, axis: int = -1, keepdims: bool = True) -> Any:
    total = np.logaddexp.reduce(x, axis)
    return np.expand_dims(total, axis) if keepdims else total


def _softmax(x: Array, axis: int = -1) -> Any:
    return np.exp(x - _logsumexp(x, axis))


def _cross_entropy(keep: int) -> Rule:
    def chosen(x: Array, labels: Array) -> Any:
        return np.arange(x.shape[-1]) == _padded(labels, x.ndim - 1)[..., None]

    return Rule(
        lambda x, labels: _logsumexp(x)[..., 0] - np.where(chosen(x, labels), x, 0).sum(-1),
        lambda g, y, x, labels: [
            g.reshape(*x.shape[:-1], 1) * (_softmax(x) - chosen(x, labels)),
            None,
        ],
    )


def _product(as_matrices: Function) -> Callable[[], Rule]:
    """The rule of a product. `as_matrices` reshapes the inputs for `first @ second + third`."""

    def forward(*inputs: Array) -> Any:
        a, b, *addend = as_matrices(*inputs)
        return sum(addend, a @ b)

    def backward(g: Array, y: Array, *inputs: Array) -> list[Array]:
        a, b, *_ = matrices = as_matrices(*inputs)
        g = g.reshape(forward(*inputs).shape)
        flows = [g @ b.swapaxes(-1, -2), a.swapaxes(-1, -2) @ g, g]
        return [_unbroadcast(*three) for three in zip(flows, matrices, inputs, strict=False)]

    return lambda: Rule(forward, backward)


def _numpy_matrices(a: Array, b: Array, *addend: Array) -> list[Array]:
    a, b = (a[:, None] if a.ndim == 2 else a), (b[..., None] if b.ndim == 2 else b)
    return [_padded(x, max(a.ndim, b.ndim)) for x in (a, b, *addend)]


def _column_affine() -> Rule:
    """In row-major terms the operands change places."""
    rule = _product(lambda *inputs: [_padded(x, 4, kept=1) for x in inputs])()

    def swapped(items: Sequence[Any]) -> list[Any]:
        return [items[1], items[0], *items[2:]]

    return Rule(
        lambda *inputs: rule.forward(*swapped(inputs)),
        lambda g, y, *inputs: swapped(rule.backward(g, y, *swapped(inputs))),
    )


def _lstm_cell(forget_bias: float) -> Rule:
    def step(gates: Array, cell: Array | int = 0) -> tuple[Array, ...]:
        i, f, o, u = np.split(gates, 4, -1)
        i, f, o, u = _sigmoid(i), _sigmoid(f + forget_bias), _sigmoid(o), np.tanh(u)
        return i, f, o, u, f * cell + i * u

    def forward(*inputs: Array) -> Array:
        _, _, o, _, new_cell = step(*inputs)
        return np.stack([o * np.tanh(new_cell), new_cell], 1)

    def backward(g: Array, y: Array, gates: Array, *cell: Array) -> list[Array]:
        i, f, o, u, new_cell = step(gates, *cell)
        dh, squashed = g[:, 0], np.tanh(new_cell)
        dc = g[:, 1] + dh * o * (1 - squashed**2)
        di, df = dc * u * i * (1 - i), dc * sum(cell) * f * (1 - f)
        do, du = dh * squashed * o * (1 - o), dc * i * (1 - u**2)
        return [np.concatenate([di, df, do, du], -1), dc * f][: 1 + len(cell)]

    return Rule(forward, backward)


def _tree_cell() -> Rule:
    def step(gates: Array, *children: Array) -> tuple[Any, ...]:
        i, o, u = np.split(gates, 3, -1)
        forgets, cells = children[: len(children) // 2], children[len(children) // 2 :]
        return (
            _sigmoid(i),
            _sigmoid(o),
            np.tanh(u),
            list(zip(map(_sigmoid, forgets), cells, strict=True)),
        )

    def forward(*inputs: Array) -> Array:
        i, o, u, children = step(*inputs)
        new_cell = i * u + sum(f * cell for f, cell in children)
        return np.stack([o * np.tanh(new_cell), new_cell], 1)

    def backward(g: Array, y: Array, *inputs: Array) -> list[Array]:
        i, o, u, children = step(*inputs)
        dh, squashed = g[:, 0], np.tanh(y[:, 1])
        dc = g[:, 1] + dh * o * (1 - squashed**2)
        di, do, du = dc * u * i * (1 - i), dh * squashed * o * (1 - o), dc * i * (1 - u**2)
        d_forgets = [dc * cell * f * (1 - f) for f, cell in children]
        return [np.concatenate([di, do, du], -1), *d_forgets, *[dc * f for f, _ in children]]

    return Rule(forward, backward)


def _gru_cell() -> Rule:
    def step(from_input: Array, from_state: Array) -> tuple[Array, ...]:
        (xr, xz, xn), (hr, hz, hn) = np.split(from_input, 3, -1), np.split(from_state, 3, -1)
        r = _sigmoid(xr + hr)
        return r, _sigmoid(xz + hz), np.tanh(xn + r * hn), hn

    def forward(from_input: Array, from_state: Array, state: Array) -> Any:
        _, z, n, _ = step(from_input, from_state)
        return (1 - z) * n + z * state

    def backward(g: Array, y: Array, from_input: Array, from_state: Array, h: Array) -> list[Array]:
        r, z, n, hn = step(from_input, from_state)
        dn = g * (1 - z) * (1 - n**2)
        dr, dz = dn * hn * r * (1 - r), g * (h - n) * z * (1 - z)
        return [np.concatenate([dr, dz, dn], -1), np.concatenate([dr, dz, dn * r], -1), g * z]

    return Rule(forward, backward)


def _draw(keys: Array, shape: tuple[int, ...]) -> Array:
    def scramble(x: Array) -> Any:
        x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
        x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
        return x ^ (x >> 16)

    keys = keys.reshape(-1, 1)
    positions = np.arange(math.prod(shape), dtype=np.uint32) + keys.astype(np.uint32)
    bits = scramble(scramble(positions) ^ (keys >> 32).astype(np.uint32))
    return np.reshape((bits >> 8) / 2**24, (len(keys), *shape))


def _dropout(rate: float) -> Rule:
    def masked(x: Array, keys: Array) -> Array:
        return np.where(_draw(keys, x.shape[1:]) >= rate, x / x.dtype.type(1 - rate), 0)

    return Rule(masked, lambda g, y, x, keys: [masked(g, keys), None])


def _cast(dtype: int) -> Rule:
    return Rule(lambda x: x if dtype == FLOAT32 else x.astype(DTYPES[dtype]), lambda g, y, x: [g])


RULES: dict[str, Callable[..., Rule]] = {
    "negative": _unary(np.negative, lambda x, y: -1),
    "abs": _unary(np.abs, lambda x, y: np.sign(x)),
    "square": _unary(np.square, lambda x, y: 2 * x),
    "sqrt": _unary(np.sqrt, lambda x, y: 0.5 / y),
    "exp": _unary(np.exp, lambda x, y: y),
    "log": _unary(np.log, lambda x, y: 1 / x),
    "tanh": _unary(np.tanh, lambda x, y: 1 - y**2),
    "sigmoid": _unary(_sigmoid, lambda x, y: y * (1 - y)),
    "relu": _unary(lambda x: np.maximum(x, 0), lambda x, y: x > 0),
    "softplus": _unary(lambda x: np.logaddexp(x, 0), lambda x, y: _sigmoid(x)),
    "erf": _unary(
        np.vectorize(math.erf, [float]), lambda x, y: 2 / math.sqrt(math.pi) * np.exp(-(x**2))
    ),
    "sin": _unary(np.sin, lambda x, y: np.cos(x)),
    "cos": _unary(np.cos, lambda x, y: -np.sin(x)),
    "floor": lambda: Rule(np.floor),
    "add": _elementwise(np.add, lambda a, b: (1, 1)),
    "subtract": _elementwise(np.subtract, lambda a, b: (1, -1)),
    "multiply": _elementwise(np.multiply, lambda a, b: (b, a)),
    "divide": _elementwise(np.divide, lambda a, b: (1 / b, -a / b**2)),
    "power": _elementwise(
        np.power,
        lambda a, b: (np.where(b == 0, 0, b * a ** (b - 1)), np.where(a == 0, 0, a**b * np.log(a))),
    ),
    "maximum": _elementwise(np.maximum, lambda a, b: (a >= b, a < b)),
    "minimum": _elementwise(np.minimum, lambda a, b: (a <= b, a > b)),
    "where": _elementwise(np.where, lambda condition, a, b: (None, condition, ~condition)),
    **{
        name: _elementwise(getattr(np, name))
        for name in ("less", "less_equal", "equal", "not_equal", "logical_and", "logical_or")
    },
    "floor_divide": _elementwise(np.floor_divide),
    "cast": _cast,
    "stop_gradient": lambda: Rule(lambda x: x),
    "strided": _strided,
    "take": _take,
    "column_lookup": _take,
    "column_pick": _take,
    "concat": _concat,
    "stack": _stack,
    "add_n": lambda: Rule(lambda *inputs: sum(inputs), lambda g, y, *inputs: [g] * len(inputs)),
    "sum": _reduction(np.sum, lambda x, axis: np.ones_like(x)),
    "max": _reduction(np.max, _one_hot(np.argmax)),
    "min": _reduction(np.min, _one_hot(np.argmin)),
    "argmax": _reduction(np.argmax),
    "argmin": _reduction(np.argmin),
    "logsumexp": lambda keep: _reduction(_logsumexp, _softmax)(-1, keep),
    "softmax": lambda: Rule(_softmax, lambda g, y, x: [y * (g - (g * y).sum(-1, keepdims=True))]),
    "log_softmax": lambda: Rule(
        lambda x: x - _logsumexp(x), lambda g, y, x: [g - np.exp(y) * g.sum(-1, keepdims=True)]
    ),
    "cross_entropy": _cross_entropy,
    "matmul": _product(_numpy_matrices),
    "affine": _product(_numpy_matrices),
    "column_affine": _column_affine,
    "lstm_cell": _lstm_cell,
    "tree_cell": _tree_cell,
    "gru_cell": _gru_cell,
    "uniform": lambda *shape: Rule(lambda keys: _draw(keys, shape)),
    "dropout": _dropout,
}
