"""Each primitive again, in NumPy. Every array has the batch of nodes as its first axis.

`RULES[name](*attributes)` is a rule: forward(*inputs), and backward(gradient, output, *inputs),
which gives an array or None for each input. A custom operation has the same form.
"""

import math
from collections.abc import Callable, Iterator, Sequence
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


def _finite_log(p: Array) -> Any:
    return np.log(np.maximum(p, np.finfo(np.float32).tiny))


def _unary(value: Function, slope: Function) -> Callable[[int], Rule]:
    return lambda batch_first: Rule(value, lambda g, y, x: [np.where(g == 0, 0, g * slope(x, y))])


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


def _taking(take: Function) -> Callable[[int, int], Rule]:
    def rule(axis: int, option: int) -> Rule:
        def positions(x: Array, indices: Array) -> Array:
            every = np.arange(x[0].size).reshape(x.shape[1:])
            return np.stack([take(every, member, axis) for member in indices])

        return _gathering(positions)

    return rule


def _pad(*widths: int) -> Rule:
    margins = [(0, 0), *zip(widths[::2], widths[1::2], strict=True)]

    def forward(x: Array, fill: Array) -> Any:
        is_inside = np.pad(np.ones(x.shape, bool), margins)
        return np.where(is_inside, np.pad(x, margins), _padded(fill.ravel(), x.ndim))

    def backward(g: Array, y: Array, x: Array, fill: Array) -> list[Array | None]:
        return [g[np.pad(np.ones(x.shape, bool), margins)].reshape(x.shape), None]

    return Rule(forward, backward)


def _concat(axis: int) -> Rule:
    axis = _past_batch(axis)
    return Rule(
        lambda *inputs: np.concatenate(inputs, axis),
        lambda g, y, *inputs: np.split(g, np.cumsum([x.shape[axis] for x in inputs])[:-1], axis),
    )


def _stack(axis: int) -> Rule:
    axis = _past_batch(axis)
    return Rule(lambda *inputs: np.stack(inputs, axis), lambda g, *_: list(np.moveaxis(g, axis, 0)))


def _reduction(value: Function, weights: Function | None = None) -> Callable[..., Rule]:
    def rule(axis: int, keep: int, flatten: int = 0) -> Rule:
        axis = _past_batch(axis)

        def seen(x: Array) -> Array:
            return x.reshape(len(x), x[0].size) if flatten else x

        def backward(g: Array, y: Array, x: Array) -> list[Array | None]:
            g = g if keep else np.expand_dims(g, axis)
            return [weights and (g * weights(seen(x), axis)).reshape(x.shape)]

        return Rule(lambda x: value(seen(x), axis, keepdims=bool(keep)), backward)

    return rule


def _choice(x: Array, axis: int, keepdims: bool) -> Any:
    if not np.isfinite(x.max(axis)).all():
        raise ValueError("[ArrayExecutor] expected a finite score to choose, got none")
    return np.argmax(x, axis, keepdims=keepdims)


def _norm(x: Array, axis: int, keepdims: bool = True) -> Any:
    return np.sqrt((x * x).sum(axis, keepdims=keepdims))


def _one_hot(choose: Function) -> Function:
    return lambda x, axis: np.indices(x.shape)[axis] == choose(x, axis, keepdims=True)


def _logsumexp(x: Array, axis: int = -1, keepdims: bool = True) -> Any:
    total = np.logaddexp.reduce(x, axis)
    return np.expand_dims(total, axis) if keepdims else total


def _softmax(x: Array, axis: int = -1) -> Any:
    return np.exp(x - _logsumexp(x, axis))


def _is_label(x: Array, labels: Array) -> Any:
    return np.arange(x.shape[-1]) == _padded(labels, x.ndim - 1)[..., None]


def _cross_entropy(keep_axis: int, one_row: int) -> Rule:
    def backward(g: Array, y: Array, x: Array, labels: Array) -> list[Array | None]:
        return [g.reshape(*x.shape[:-1], 1) * (_softmax(x) - _is_label(x, labels)), None]

    return Rule(
        lambda x, labels: _logsumexp(x)[..., 0] - np.where(_is_label(x, labels), x, 0).sum(-1),
        backward,
    )


def _hinge() -> Rule:
    def excesses(x: Array, labels: Array, margin: Array) -> tuple[Array, Array]:
        chosen = _is_label(x, labels)
        right = np.where(chosen, x, 0).sum(-1, keepdims=True)
        return chosen, np.where(chosen, 0, np.maximum(x - right + margin, 0))

    def backward(g: Array, y: Array, *inputs: Array) -> list[Array | None]:
        chosen, excess = excesses(*inputs)
        return [g * ((excess > 0) - chosen * (excess > 0).sum(-1, keepdims=True)), None, None]

    return Rule(lambda *inputs: excesses(*inputs)[1].sum(-1, keepdims=True), backward)


def _log_gamma(x: Array) -> Array:
    poles = (x <= 0) & (x == np.floor(x))
    return np.where(poles, np.inf, np.vectorize(math.lgamma, [float])(np.where(poles, 1, x)))


def _digamma(x: Array) -> Array:
    """By central differences, which are exact enough in float64."""
    step = 1e-5 * np.where(x > 0, x, np.minimum(abs(x - np.round(x)), 1))
    slope: Array = (_log_gamma(x + step) - _log_gamma(x - step)) / (2 * step)
    return slope


def _product(as_matrices: Function) -> Callable[[int], Rule]:
    """The rule of a product. `as_matrices` reshapes the inputs for `first @ second + third`."""

    def forward(*inputs: Array) -> Any:
        a, b, *addend = as_matrices(*inputs)
        return sum(addend, a @ b)

    def backward(g: Array, y: Array, *inputs: Array) -> list[Array]:
        a, b, *_ = matrices = as_matrices(*inputs)
        g = g.reshape(forward(*inputs).shape)
        flows = [g @ b.swapaxes(-1, -2), a.swapaxes(-1, -2) @ g, g]
        return [_unbroadcast(*three) for three in zip(flows, matrices, inputs, strict=False)]

    return lambda merged: Rule(forward, backward)


def _numpy_matrices(a: Array, b: Array, *addend: Array) -> list[Array]:
    a, b = (a[:, None] if a.ndim == 2 else a), (b[..., None] if b.ndim == 2 else b)
    return [_padded(x, max(a.ndim, b.ndim)) for x in (a, b, *addend)]


def _matmul_transposed(merged: int) -> Rule:
    rule = _product(_numpy_matrices)(merged)

    def backward(g: Array, y: Array, x: Array, matrix: Array) -> list[Any]:
        flows: Any = rule.backward(g, y, x, matrix.swapaxes(-1, -2))
        return [flows[0], flows[1].swapaxes(-1, -2)]

    return Rule(lambda x, matrix: rule.forward(x, matrix.swapaxes(-1, -2)), backward)


def _linear_cross_entropy(transposed: int, saves_slopes: int) -> Rule:
    product = _matmul_transposed(0) if transposed else _product(_numpy_matrices)(0)
    loss = _cross_entropy(0, 0)

    def backward(g: Array, y: Array, x: Array, labels: Array, matrix: Array) -> list[Any]:
        scores = product.forward(x, matrix)
        flows = product.backward(loss.backward(g, y, scores, labels)[0], scores, x, matrix)
        return [flows[0], None, flows[1]]

    return Rule(
        lambda x, labels, matrix: loss.forward(product.forward(x, matrix), labels), backward
    )


def _column_affine(merged: int) -> Rule:
    """In row-major terms the operands change places."""
    rule = _product(lambda *inputs: [_padded(x, 4, kept=1) for x in inputs])(merged)

    def swapped(items: Sequence[Any]) -> list[Any]:
        return [items[1], items[0], *items[2:]]

    return Rule(
        lambda *inputs: rule.forward(*swapped(inputs)),
        lambda g, y, *inputs: swapped(rule.backward(g, y, *swapped(inputs))),
    )


def _lstm_cell() -> Rule:
    def step(gates: Array, forget_bias: Array, cell: Array) -> tuple[Array, ...]:
        i, f, o, u = np.split(gates, 4, -1)
        f, cell = f + _padded(forget_bias.ravel(), f.ndim), _padded(cell, f.ndim)
        i, f, o, u = _sigmoid(i), _sigmoid(f), _sigmoid(o), np.tanh(u)
        return i, f, o, u, cell, f * cell + i * u

    def forward(*inputs: Array) -> Array:
        _, _, o, _, _, new_cell = step(*inputs)
        return np.stack([o * np.tanh(new_cell), new_cell], 1)

    def backward(g: Array, y: Array, *inputs: Array) -> list[Array | None]:
        i, f, o, u, cell, new_cell = step(*inputs)
        dh, squashed = g[:, 0], np.tanh(new_cell)
        dc = g[:, 1] + dh * o * (1 - squashed**2)
        di, df = dc * u * i * (1 - i), dc * cell * f * (1 - f)
        do, du = dh * squashed * o * (1 - o), dc * i * (1 - u**2)
        return [np.concatenate([di, df, do, du], -1), None, _unbroadcast(dc * f, cell, inputs[2])]

    return Rule(forward, backward)


def _lstm_steps() -> Rule:
    step = _lstm_cell()

    def rows(x: Array) -> Array:
        return x.reshape(len(x), -1, x.shape[-1])

    def run(matrix: Array, bias: Array, h: Array, c: Array, *given: Array) -> Iterator[Any]:
        """Each step's old state, the cell's inputs, and its results."""
        for term in given:
            inputs = (rows(h) @ rows(matrix)).reshape(term.shape) + term, bias, c
            yield h, inputs, (y := step.forward(*inputs))
            h, c = y[:, 0], y[:, 1]

    def forward(*inputs: Array) -> Array:
        results = [y for _, _, y in run(*inputs)]
        return np.stack([*(y[:, 0] for y in results), results[-1][:, 1]], 1)

    def backward(g: Array, y: Array, matrix: Array, *others: Array) -> list[Array | None]:
        dh: Any = 0
        dc: Any = g[:, -1]
        d_matrix, d_given = np.zeros_like(rows(matrix)), []
        for at, (h, inputs, results) in reversed(list(enumerate(run(matrix, *others)))):
            found: Any = step.backward(np.stack([g[:, at] + dh, dc], 1), results, *inputs)
            d_gates, _, dc = found
            dh = (rows(d_gates) @ rows(matrix).swapaxes(1, 2)).reshape(h.shape)
            d_matrix = d_matrix + rows(h).swapaxes(1, 2) @ rows(d_gates)
            d_given.append(d_gates)
        return [d_matrix.reshape(matrix.shape), None, dh, dc, *reversed(d_given)]

    return Rule(forward, backward)


def _layer_norm(centres: bool) -> Callable[[], Rule]:
    def centred(x: Array) -> Any:
        return x - x.mean(-1, keepdims=True) if centres else x

    def deviation(x: Array, eps: Array) -> Any:
        return np.sqrt((centred(x) ** 2).mean(-1, keepdims=True) + _padded(eps.ravel(), x.ndim))

    def forward(x: Array, gain: Array, eps: Array, *bias: Array) -> Any:
        scaled = centred(x) / deviation(x, eps) * _padded(gain, x.ndim)
        return scaled + _padded(bias[0], x.ndim) if bias else scaled

    def backward(g: Array, y: Array, x: Array, gain: Array, eps: Array, *bias: Array) -> list[Any]:
        unit, flow = centred(x) / deviation(x, eps), g * _padded(gain, x.ndim)
        flow = centred(flow) - unit * (flow * unit).mean(-1, keepdims=True)
        rows = tuple(range(1, x.ndim - 1))
        return [flow / deviation(x, eps), (g * unit).sum(rows), None, *[g.sum(rows)] * len(bias)]

    return lambda: Rule(forward, backward)


def _segment_sum(count: int) -> Rule:
    def places(ids: Array) -> tuple[Array, Array]:
        return np.arange(len(ids))[:, None], ids

    def forward(rows: Array, ids: Array) -> Array:
        sums = np.zeros((len(rows), count, *rows.shape[2:]), rows.dtype)
        np.add.at(sums, places(ids), rows)
        return sums

    return Rule(forward, lambda g, y, rows, ids: [g[places(ids)], None])


def _segment_argmax(count: int) -> Rule:
    def forward(rows: Array, ids: Array) -> Array:
        winners = np.full((len(rows), count, *rows.shape[2:]), rows.shape[1])
        for member in range(len(rows)):
            for segment in np.unique(ids[member]):
                inside = np.flatnonzero(ids[member] == segment)
                winners[member, segment] = inside[rows[member, inside].argmax(0)]
        return winners

    return Rule(forward)


def _argsort(axis: int, count: int, descending: int) -> Rule:
    axis = _past_batch(axis)

    def forward(x: Array) -> Array:
        ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
        return np.argsort(-ranks if descending else ranks, axis, "stable").take(range(count), axis)

    return Rule(forward)


def _cumsum(axis: int) -> Rule:
    axis = _past_batch(axis)
    return Rule(
        lambda x: x.cumsum(axis), lambda g, y, x: [np.flip(np.flip(g, axis).cumsum(axis), axis)]
    )


def _draw(keys: Array, shape: tuple[int, ...]) -> Array:
    def scramble(x: Array) -> Any:
        x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
        x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
        return x ^ (x >> 16)

    keys = keys.reshape(-1, 1)
    positions = np.arange(math.prod(shape), dtype=np.uint32) + keys.astype(np.uint32)
    bits = scramble(scramble(positions) ^ (keys >> 32).astype(np.uint32))
    return np.reshape((bits >> 8) / 2**24, (len(keys), *shape))


def _dropout(batch_first: int) -> Rule:
    def masked(x: Array, rate: Array, keys: Array) -> Array:
        rate = _padded(rate, x.ndim)
        return np.where(_draw(keys, x.shape[1:]) >= rate, x / (1 - rate), 0)

    return Rule(masked, lambda g, y, x, rate, keys: [masked(g, rate, keys), None, None])


def _attention(causal: int, window: int, biased: int, drops: int, narrow: int, heads: int) -> Rule:
    def by_head(pieces: Sequence[Array], heads: int) -> Array:
        x = np.concatenate(pieces, 1).swapaxes(1, 2)
        return x.repeat(heads // x.shape[1], 1)

    def by_piece(flow: Array, pieces: Sequence[Array]) -> list[Array]:
        grouped = flow.reshape(len(flow), pieces[0].shape[2], -1, *flow.shape[2:]).sum(2)
        return np.split(grouped.swapaxes(1, 2), np.cumsum([x.shape[1] for x in pieces])[:-1], 1)

    def weigh(*inputs: Array) -> tuple[Array, Array, Array, Array, Any]:
        """The scaled queries, the keys, the values, the softmax, and what multiplies that."""
        queries, keys, values, scale, bias, rate, key, *more = inputs
        heads, bias, rate = queries.shape[2], _padded(bias, 4), _padded(rate, 4)
        queries = queries.swapaxes(1, 2) * _padded(scale, 4)
        keys, values = by_head([keys, *more[::2]], heads), by_head([values, *more[1::2]], heads)
        scores = queries @ keys.swapaxes(2, 3) + bias
        behind = np.arange(-queries.shape[2], 0)[:, None] - np.arange(-keys.shape[2], 0)
        near = ((behind >= 0) | (not causal)) & ((abs(behind) < window) | (not window))
        scores = np.where(bias == -np.inf, np.finfo(np.float32).min, scores)
        kept = (bias != -np.inf) & (_draw(key, scores.shape[1:]) >= rate)
        weights = _softmax(np.where(near, scores, -np.inf))
        return queries, keys, values, weights, np.where(kept, 1 / (1 - rate), 0)

    def forward(*inputs: Array) -> Any:
        _, _, values, weights, factor = weigh(*inputs)
        return np.swapaxes((weights * factor) @ values, 1, 2)

    def backward(g: Array, y: Array, *inputs: Array) -> list[Array | None]:
        queries, keys, values, weights, factor = weigh(*inputs)
        g, (_, first_keys, first_values, scale, bias, _, _, *more) = g.swapaxes(1, 2), inputs
        flow = (g @ values.swapaxes(2, 3)) * factor
        flow = weights * (flow - (flow * weights).sum(-1, keepdims=True))
        of_keys = by_piece(flow.swapaxes(2, 3) @ queries, [first_keys, *more[::2]])
        of_values = by_piece((weights * factor).swapaxes(2, 3) @ g, [first_values, *more[1::2]])
        of_pieces = [each for pair in zip(of_keys, of_values, strict=True) for each in pair]
        of_queries = (flow @ keys * _padded(scale, 4)).swapaxes(1, 2)
        of_bias = _unbroadcast(flow, _padded(bias, 4), bias)
        return [of_queries, *of_pieces[:2], None, of_bias, None, None, *of_pieces[2:]]

    return _side_by_side(Rule(forward, backward), heads) if heads else Rule(forward, backward)


def _side_by_side(rule: Rule, heads: int) -> Rule:
    """Attention's rule for one set of queries, keys and values, whose heads share an axis."""

    def apart(arrays: Sequence[Array], count: int) -> list[Array]:
        return [*(x.reshape(*x.shape[:2], heads, -1) for x in arrays[:count]), *arrays[count:]]

    def together(x: Any) -> Any:
        return x.reshape(*x.shape[:2], -1)

    def backward(*arrays: Array) -> list[Array | None]:
        flows = rule.backward(*apart(arrays, 5))
        return [*map(together, flows[:3]), *flows[3:]]

    return Rule(lambda *inputs: together(rule.forward(*apart(inputs, 3))), backward)


def _cached_attention(*attributes: int) -> Rule:
    raise ValueError(
        "[ArrayExecutor] expected keys and values that are tensors of the graph, got a frozen "
        "decoder's cache; unfreeze the decoder, or pass plait.tensor of its scores"
    )


def _normal_distribution(x: Array) -> Any:
    return np.vectorize(math.erfc, [float])(-x / math.sqrt(2)) / 2


def _unless_masked(log_p: Array, target: Array) -> Any:
    return np.where((target == 0) & (log_p == -np.inf), 0, log_p)


def _gelu_gate(x: Array) -> Any:
    return _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def _cast(dtype: int) -> Rule:
    return Rule(lambda x: x if dtype == FLOAT32 else x.astype(DTYPES[dtype]), lambda g, y, x: [g])


RULES: dict[str, Callable[..., Rule]] = {
    "negative": _unary(np.negative, lambda x, y: -1),
    "abs": _unary(np.abs, lambda x, y: np.sign(x)),
    "square": _unary(np.square, lambda x, y: 2 * x),
    "sqrt": _unary(np.sqrt, lambda x, y: 0.5 / y),
    "exp": _unary(np.exp, lambda x, y: y),
    "log": _unary(np.log, lambda x, y: 1 / x),
    "expm1": _unary(np.expm1, lambda x, y: np.exp(x)),
    "log1p": _unary(np.log1p, lambda x, y: 1 / (1 + x)),
    "log_sigmoid": _unary(lambda x: -np.logaddexp(-x, 0), lambda x, y: _sigmoid(-x)),
    "silu": _unary(lambda x: x * _sigmoid(x), lambda x, y: _sigmoid(x) + y * _sigmoid(-x)),
    "gelu": _unary(
        lambda x: x * _normal_distribution(x),
        lambda x, y: _normal_distribution(x) + x * np.exp(-(x**2) / 2) / math.sqrt(math.tau),
    ),
    "gelu_tanh": _unary(
        lambda x: x * _gelu_gate(x),
        lambda x, y: (
            _gelu_gate(x) + y * _gelu_gate(-x) * math.sqrt(8 / math.pi) * (1 + 0.134145 * x**2)
        ),
    ),
    "leaky_relu": _elementwise(
        lambda x, slope: np.where(x > 0, x, x * slope),
        lambda x, slope: (np.where(x > 0, 1, slope), np.minimum(x, 0)),
    ),
    "elu": _elementwise(
        lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
        lambda x, alpha: (np.where(x > 0, 1, alpha * np.exp(x)), np.expm1(np.minimum(x, 0))),
    ),
    "tanh": _unary(np.tanh, lambda x, y: 1 - y**2),
    "sigmoid": _unary(_sigmoid, lambda x, y: y * (1 - y)),
    "relu": _unary(lambda x: np.maximum(x, 0), lambda x, y: x > 0),
    "softplus": _unary(lambda x: np.logaddexp(x, 0), lambda x, y: _sigmoid(x)),
    "erf": _unary(
        np.vectorize(math.erf, [float]), lambda x, y: 2 / math.sqrt(math.pi) * np.exp(-(x**2))
    ),
    "lgamma": _unary(_log_gamma, lambda x, y: _digamma(x)),
    "sin": _unary(np.sin, lambda x, y: np.cos(x)),
    "cos": _unary(np.cos, lambda x, y: -np.sin(x)),
    "tan": _unary(np.tan, lambda x, y: 1 + y**2),
    "asin": _unary(np.arcsin, lambda x, y: (1 - x**2) ** -0.5),
    "acos": _unary(np.arccos, lambda x, y: -((1 - x**2) ** -0.5)),
    "atan": _unary(np.arctan, lambda x, y: 1 / (1 + x**2)),
    "sinh": _unary(np.sinh, lambda x, y: np.cosh(x)),
    "cosh": _unary(np.cosh, lambda x, y: np.sinh(x)),
    "asinh": _unary(np.arcsinh, lambda x, y: (x**2 + 1) ** -0.5),
    "acosh": _unary(np.arccosh, lambda x, y: (x**2 - 1) ** -0.5),
    "atanh": _unary(np.arctanh, lambda x, y: 1 / (1 - x**2)),
    "softsign": _unary(lambda x: x / (1 + abs(x)), lambda x, y: (1 + abs(x)) ** -2),
    "huber": _elementwise(
        lambda x, c: np.where(abs(x) < c, x**2 / 2, c * (abs(x) - c / 2)),
        lambda x, c: (x.clip(-c, c), np.maximum(abs(x) - c, 0)),
    ),
    "binary_log_loss": _elementwise(
        lambda p, t: -t * _finite_log(p) - (1 - t) * _finite_log(1 - p),
        lambda p, t: (
            np.where(p < 1, (1 - t) / (1 - p), 0) - np.where(p > 0, t / p, 0),
            _finite_log(1 - p) - _finite_log(p),
        ),
    ),
    "binary_cross_entropy": _elementwise(
        lambda s, t: np.where(t == (s > 0), 0, ((s > 0) - t) * s) + np.logaddexp(-abs(s), 0),
        lambda s, t: (_sigmoid(s) - t, -s),
    ),
    "weighted_surprise": _elementwise(
        lambda log_p, t: -t * _unless_masked(log_p, t),
        lambda log_p, t: (-t, -_unless_masked(log_p, t)),
    ),
    "scale_gradient": _elementwise(lambda x, factor: x, lambda x, factor: (factor, None)),
    "chain_rule": _elementwise(
        lambda dy, slope: np.where(dy == 0, 0, dy * slope), lambda dy, slope: (slope, dy)
    ),
    "straight_through": _elementwise(lambda steps, x: steps, lambda steps, x: (None, 1)),
    "round": _elementwise(lambda x: np.trunc(x) + np.trunc(2 * (x - np.trunc(x)))),
    "floor": _elementwise(lambda x: np.floor(x) if x.dtype.kind == "f" else x),
    "add": _elementwise(np.add, lambda a, b: (1, 1)),
    "subtract": _elementwise(np.subtract, lambda a, b: (1, -1)),
    "multiply": _elementwise(np.multiply, lambda a, b: (b, a)),
    "divide": _elementwise(np.divide, lambda a, b: (1 / b, -a / b**2)),
    "power": _elementwise(
        np.power,
        lambda a, b: (np.where(b == 0, 0, b * a ** (b - 1)), np.where(a == 0, 0, a**b * np.log(a))),
    ),
    "logaddexp": _elementwise(
        np.logaddexp, lambda a, b: [_sigmoid(np.where(a == b, 0, gap)) for gap in (a - b, b - a)]
    ),
    "maximum": _elementwise(np.maximum, lambda a, b: (a >= b, a < b)),
    "minimum": _elementwise(np.minimum, lambda a, b: (a <= b, a > b)),
    "where": _elementwise(np.where, lambda condition, a, b: (None, condition, ~condition)),
    **{
        name: _elementwise(getattr(np, name))
        for name in ("less", "less_equal", "equal", "not_equal", "logical_and", "logical_or")
    },
    "floor_divide": _elementwise(np.floor_divide),
    "remainder": _elementwise(np.remainder, lambda a, b: (1, -(a // b))),
    "cast": _cast,
    "to_device": _elementwise(lambda x: x, lambda x: (1,)),
    "stop_gradient": _elementwise(lambda x: x),
    "strided": _strided,
    "take": _taking(np.take),
    "column_lookup": _taking(np.take),
    "column_pick": _taking(np.take),
    "take_along_axis": _taking(np.take_along_axis),
    "pad": _pad,
    "concat": _concat,
    "stack": _stack,
    "add_n": lambda: Rule(lambda *inputs: sum(inputs), lambda g, y, *inputs: [g] * len(inputs)),
    "sum": _reduction(np.sum, lambda x, axis: np.ones_like(x)),
    "max": _reduction(np.max, _one_hot(np.argmax)),
    "min": _reduction(np.min, _one_hot(np.argmin)),
    "norm": _reduction(_norm, lambda x, axis: np.where(x == 0, 0, x / _norm(x, axis))),
    "argmax": _reduction(np.argmax),
    "argmin": _reduction(np.argmin),
    "categorical": _reduction(_choice),
    "decode": _reduction(_choice),
    "logsumexp": lambda keep: _reduction(_logsumexp, _softmax)(-1, keep),
    "softmax": lambda: Rule(_softmax, lambda g, y, x: [y * (g - (g * y).sum(-1, keepdims=True))]),
    "log_softmax": lambda: Rule(
        lambda x: x - _logsumexp(x), lambda g, y, x: [g - np.exp(y) * g.sum(-1, keepdims=True)]
    ),
    "cross_entropy": _cross_entropy,
    "hinge": _hinge,
    "matmul": _product(_numpy_matrices),
    "matmul_transposed": _matmul_transposed,
    "affine": _product(_numpy_matrices),
    "thin_affine": _product(_numpy_matrices),
    "column_affine": _column_affine,
    "linear_cross_entropy": _linear_cross_entropy,
    "attention": _attention,
    "cached_attention": _cached_attention,
    "lstm_cell": _lstm_cell,
    "lstm_steps": _lstm_steps,
    "layer_norm": _layer_norm(centres=True),
    "rms_norm": _layer_norm(centres=False),
    "segment_sum": _segment_sum,
    "segment_argmax": _segment_argmax,
    "argsort": _argsort,
    "cumsum": _cumsum,
    "uniform": lambda *shape: Rule(lambda keys: _draw(keys, shape)),
    "dropout": _dropout,
}
