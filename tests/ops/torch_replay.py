"""Computes a recorded graph again with PyTorch, in float64, so that its autograd can judge."""

import math

import torch
from torch.nn import functional

from plait.engine.internal import RecordedNodes
from plait.testing._array_rules import _draw

ELEMENTWISE = {
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "log_sigmoid": functional.logsigmoid,
    "leaky_relu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "elu": lambda x, alpha: torch.where(x > 0, x, alpha * torch.expm1(x)),
    "huber": lambda x, c: torch.where(abs(x) < c, x * x / 2, c * (abs(x) - c / 2)),
    "binary_log_loss": lambda p, t: -t * torch.log(p) - (1 - t) * torch.log1p(-p),
    "binary_cross_entropy": lambda s, t: functional.softplus(s) - s * t,
    "weighted_surprise": lambda log_p, t: -t * log_p,
    "scale_gradient": lambda x, factor: x.detach() + (x - x.detach()) * factor.detach(),
    "straight_through": lambda steps, x: steps.detach() + x - x.detach(),
    "stop_gradient": torch.Tensor.detach,
    "floor_divide": lambda a, b: (a // b).detach(),
    "equal": torch.eq,
    "chain_rule": torch.mul,
    "dropout": lambda x, rate, key: x * (uniform(x.shape, key) >= rate) / (1 - rate),
}


def uniform(shape, key):
    return torch.tensor(_draw(key.numpy(), tuple(shape))[0])


def strided(attributes, x):
    offset, shape, strides = attributes[0], *torch.tensor(attributes[1:], dtype=int).view(2, -1)
    places = torch.tensor(offset)
    for length, stride in zip(shape, strides, strict=True):
        places = places[..., None] + stride * torch.arange(length)
    return x.flatten()[places]


def reduction(function):
    return lambda a, x: function(x.flatten() if a[2] else x, a[0], bool(a[1]))


def take(attributes, x, ids):
    return x[(slice(None),) * (attributes[0] % x.ndim) + (ids,)]


def hinge(_, x, labels, margin):
    is_label = functional.one_hot(labels, x.shape[-1]).bool()
    excess = torch.relu(x - (x * is_label).sum(-1, True) + margin)
    return (excess * ~is_label).sum(-1)


def lstm_cell(_, gates, bias, cell):
    i, f, o, u = gates.chunk(4, -1)
    cell = torch.sigmoid(f + bias) * cell + torch.sigmoid(i) * torch.tanh(u)
    return torch.stack([torch.sigmoid(o) * torch.tanh(cell), cell])


def lstm_steps(_, matrix, bias, state, cell, *given):
    states = []
    for gates in given:
        state, cell = lstm_cell(None, state @ matrix + gates, bias, cell)
        states.append(state)
    return torch.stack([*states, cell])


def attention(attributes, q, k, v, scale, bias, rate, key, *more):
    causal, window, *rest, heads = attributes
    k, v = torch.cat([k, *more[::2]]), torch.cat([v, *more[1::2]])
    if heads:
        q, k, v = (x.unflatten(1, (heads, -1)) for x in (q, k, v))
        return attention((causal, window, *rest, 0), q, k, v, scale, bias, rate, key).flatten(1)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    behind = torch.arange(-len(q), 0)[:, None] - torch.arange(-len(k), 0)
    is_hidden = (behind < 0) & bool(causal) | (abs(behind) >= window) & bool(window)
    scores = torch.einsum("nhw,mhw->hnm", q, k) * scale + bias
    weights = scores.masked_fill(is_hidden, -math.inf).softmax(-1)
    return torch.einsum("hnm,mhw->nhw", ELEMENTWISE["dropout"](weights, rate, key), v)


def layer_norm(_, x, gain, eps, *bias):
    """PyTorch's own is right only up to the second order."""
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return sum(bias, (x - mean) * torch.rsqrt(variance + eps) * gain)


def column_affine(_, *operands):
    matrix, x, *addend = (one.view(len(one), -1, one.shape[-1]) for one in operands)
    return sum(addend, x @ matrix)


def segment_argmax(attributes, rows, ids):
    inside = (ids == torch.arange(attributes[0])[:, None]).view(
        -1, len(ids), *[1] * (rows.ndim - 1)
    )
    return torch.where(inside.any(1), torch.where(inside, rows, -math.inf).argmax(1), len(ids))


OTHERS = {
    "cast": lambda a, x: x.to([torch.bool, torch.int64, torch.float64][a[0]]),
    "to_device": lambda a, x: x,
    "strided": strided,
    **dict.fromkeys(["take", "column_lookup", "column_pick"], take),
    "take_along_axis": lambda a, x, ids: x.gather(a[0], ids % x.shape[a[0]]),
    "pad": lambda a, x, fill: functional.pad(
        x, [width for at in range(len(a), 0, -2) for width in a[at - 2 : at]], value=fill.item()
    ),
    "concat": lambda a, *parts: torch.cat(parts, a[0]),
    "stack": lambda a, *parts: torch.stack(parts, a[0]),
    "add_n": lambda a, *terms: sum(terms),
    "sum": reduction(torch.sum),
    "max": reduction(lambda *given: torch.max(*given).values),
    "min": reduction(lambda *given: torch.min(*given).values),
    "norm": reduction(lambda x, *given: torch.linalg.vector_norm(x, 2, *given)),
    **dict.fromkeys(["argmax", "categorical", "decode"], reduction(torch.argmax)),
    "argmin": reduction(torch.argmin),
    "argsort": lambda a, x: x.argsort(dim=a[0], descending=bool(a[2]), stable=True).narrow(
        a[0], 0, a[1]
    ),
    "cumsum": lambda a, x: x.cumsum(a[0]),
    "logsumexp": lambda a, x: x.logsumexp(-1),
    "softmax": lambda a, x: x.softmax(-1),
    "log_softmax": lambda a, x: x.log_softmax(-1),
    "cross_entropy": lambda a, x, labels: functional.cross_entropy(
        x.view(-1, x.shape[-1]), labels.expand(x.shape[:-1]).flatten(), reduction="none"
    ),
    "hinge": hinge,
    **dict.fromkeys(
        ["matmul", "affine", "thin_affine"], lambda a, x, w, *addend: sum(addend, x @ w)
    ),
    "matmul_transposed": lambda a, x, w: x @ w.T,
    "column_affine": column_affine,
    "linear_cross_entropy": lambda a, x, labels, w: functional.cross_entropy(
        x @ (w.T if a[0] else w), labels, reduction="none"
    ),
    "attention": attention,
    "lstm_cell": lstm_cell,
    "lstm_steps": lstm_steps,
    "layer_norm": layer_norm,
    "rms_norm": lambda a, x, gain, eps: functional.rms_norm(x, gain.shape, gain, eps.item()),
    "segment_sum": lambda a, x, ids: x.new_zeros(a[0], *x.shape[1:]).index_add(0, ids, x),
    "segment_argmax": segment_argmax,
    "uniform": uniform,
    "slogdet": lambda a, x: torch.stack(torch.linalg.slogdet(x)),
    "cube": lambda a, x: x**3,
}


def compute(name, attributes, inputs):
    if name in OTHERS:
        return OTHERS[name](attributes, *inputs)
    if attributes[0]:
        rank = max(x.ndim for x in inputs)
        inputs = [x.view(x.shape[:1] + (1,) * (rank - x.ndim) + x.shape[1:]) for x in inputs]
    name = name.replace("power", "pow")
    return (ELEMENTWISE.get(name) or getattr(torch, name, None) or getattr(functional, name))(
        *inputs
    )


def replay(graph, result):
    """The result, and a leaf for each parameter. The graph must have no fused nodes."""
    sources, batches = graph._export()
    values, leaves = {}, {}
    for node, (array, parameter) in sources.items():
        value = torch.tensor(array.astype(float) if array.dtype.kind == "f" else array)
        if parameter is not None:
            value = leaves.setdefault(parameter, value.requires_grad_())
        values[node] = value.flatten()

    def part(node, offset, shape):
        return values[node][offset : offset + math.prod(shape)].view(shape)

    for batch in (RecordedNodes(*fields) for fields in batches):
        for node, *places in zip(batch.nodes, *batch.operands, strict=True):
            types = zip(places, batch.operand_types, strict=True)
            inputs = [part(*place, shape) for place, (shape, _) in types]
            values[node] = compute(batch.primitive, batch.attributes, inputs).flatten()
    return part(*result._place, result.shape), leaves
