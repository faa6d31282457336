"""What the sweep times: each operation, layer and optimizer, as source for plait and for PyTorch.

A row's source can name the operands below, and everything in its library's top module.
"""

from typing import NamedTuple

import numpy as np


class Row(NamedTuple):
    ours: str
    theirs: str
    # What is made once beforehand, and is then called `f`.
    our_layer: str = ""
    their_layer: str = ""
    comparable: bool = True  # Whether the two give the same numbers.
    growth: int = 1  # Its work is this power of an example's length.

    @property
    def name(self):
        return f"{self.our_layer}: {self.ours}" if self.our_layer else self.ours


def operand_makers(length, n, random):
    """By name. An example has `length` rows, and the examples of a batch share their width, `n`."""

    def normal(*shape):
        return lambda: random.standard_normal(shape, np.float32)

    def integers(low, high, *shape):
        return lambda: random.integers(low, high, shape)

    side = max(4, n // 16)
    return {
        **dict.fromkeys("ab", normal(length, n)),
        **dict.fromkeys("ij", integers(1, 100, length, n)),
        **dict.fromkeys(["mask", "other_mask"], lambda: random.random((length, n)) > 0.5),
        **dict.fromkeys(["positive", "shares"], lambda: random.random((length, n), "f4") + 0.01),
        **dict.fromkeys(["blocks", "other_blocks"], normal(8 * length, 8, 8)),
        **dict.fromkeys(["queries", "keys", "values"], normal(length, 8, 32)),
        "square_": normal(n, n),
        "row": normal(n),
        "column": normal(length, 1),
        "long": normal(length * n),
        "scores": normal(50 * length),
        "narrow": normal(length * n // 4, 4),
        "cube": normal(length, 16, 16),
        "table": normal(n, 64),
        "edges": normal(8 * length, 64),
        "xs": normal(length, 256),
        "tag_scores": normal(length, 17),
        "image": normal(max(4, length // 16), side, 32),
        "ids": integers(0, n, 8 * length),
        "labels": integers(0, n, length),
        "tags": integers(0, 17, length),
        "positions": lambda: np.arange(length),
        "across": integers(0, n, length, n),
        "down": integers(0, length, length, n),
    }


def same(source, **settings):
    return Row(source, source, **settings)


def layer(ours, theirs, our_call="f(xs)", their_call="f(xs)", **settings):
    return Row(our_call, their_call, f"nn.{ours}", f"nn.{theirs}", False, **settings)


ELEMENTWISE = [
    *(same(f"{name}(a)") for name in ["abs", "cos", "erf", "exp", "expm1", "floor", "isfinite"]),
    *(same(f"{name}(a)") for name in ["isnan", "relu", "sigmoid", "sin", "square", "tanh"]),
    *(same(f"{name}(positive)") for name in ["log", "log1p", "sqrt"]),
    *(Row(f"{f}(a)", f"F.{f}(a)") for f in ["elu", "gelu", "leaky_relu", "silu", "softplus"]),
    *(same(f"{name}(a, b)") for name in ["logaddexp", "maximum", "minimum"]),
    *(same(f"a {sign} b") for sign in ["+", "-", "*", "<", "=="]),
    *(same(f"a {sign} positive") for sign in ["/", "%"]),
    *(same(f"i {sign} j") for sign in ["+", "*", "//", "%", "<"]),
    *map(same, ["-a", "a * 2", "a * row", "a * column", "a ** 2", "a ** 3", "positive ** 0.3"]),
    *map(same, ["positive ** -0.5", "positive ** a", "mask & other_mask", "~mask"]),
    *map(same, ["clip(a, -1, 1)", "where(mask, a, b)"]),
    same("tanh(cube[:, :1] + cube[None, :, 0])", growth=2),
    Row("a // positive", "a.detach() // positive.detach()"),
    Row("log_sigmoid(a)", "F.logsigmoid(a)"),
    Row("gelu(a, approximate='tanh')", "F.gelu(a, approximate='tanh')"),
    Row("add_n([a, b, positive])", "a + b + positive"),
    Row("a * stop_gradient(b)", "a * b.detach()"),
    Row("i.astype(float)", "i.float()"),
    Row("a.astype(int)", "a.long()"),
    Row("f(a)", "f(a)", "custom_op(lambda x: x * x, lambda g, y, x: 2 * x * g)", "Square.apply"),
]

AXES = [("a", 0), ("a", 1), ("narrow", 1), ("cube", 1)]
ALONG_AN_AXIS = {
    "sum": "{x}.sum({axis})",
    "mean": "{x}.mean({axis})",
    "max": "{x}.max({axis}).values",
    "min": "{x}.min({axis}).values",
    "argmax": "{x}.argmax({axis})",
    "argmin": "{x}.argmin({axis})",
    "var": "{x}.var({axis}, correction=0)",
    "std": "{x}.std({axis}, correction=0)",
    "norm": "{x}.norm(dim={axis})",
    "cumsum": "{x}.cumsum({axis})",
    "softmax": "{x}.softmax({axis})",
    "log_softmax": "{x}.log_softmax({axis})",
    "logsumexp": "{x}.logsumexp({axis})",
    "sort": "{x}.sort({axis}).values",
    "argsort": "{x}.argsort({axis})",
}
REDUCTIONS = [
    *(
        Row(f"{name}({x}, axis={axis})", theirs.format(x=x, axis=axis))
        for name, theirs in ALONG_AN_AXIS.items()
        for x, axis in AXES
    ),
    *(same(f"{name}(a)") for name in ["sum", "mean", "max", "argmax", "norm"]),
    *(same(f"mask.{name}({axis})") for name in ["any", "all", "sum"] for axis in (0, 1)),
    Row("norm(a, 3, axis=1)", "a.norm(3, 1)"),
    Row("rms_norm(a, row)", "F.rms_norm(a, [n], row, 1e-6)"),
    Row("sort(long)", "long.sort().values"),
    *(same(f"topk({given})[0]") for given in ["long, 8", "a, 5, 1", "a, 2, 0"]),
    Row("cross_entropy(a, labels)", "F.cross_entropy(a, labels, reduction='none')"),
    Row("cross_entropy(a, shares)", "F.cross_entropy(a, shares, reduction='none')"),
    Row(
        "cross_entropy(a, labels, label_smoothing=0.1)",
        "F.cross_entropy(a, labels, reduction='none', label_smoothing=0.1)",
    ),
    Row(
        "binary_cross_entropy(a, shares)",
        "F.binary_cross_entropy_with_logits(a, shares, reduction='none')",
    ),
]

# With an example of 1,000 rows, `scores` is a vocabulary of 50,000.
DECODING = [
    *map(same, ["argmax(scores)", "softmax(scores, -1)", "topk(scores, 40)[0]"]),
    Row("argsort(scores, descending=True)", "scores.argsort(descending=True, stable=True)"),
    Row("categorical(scores)", "multinomial(scores.softmax(-1), 1)", comparable=False),
]

# PyTorch's views cost nothing until they are used, so these rows use them.
MOVING = [
    *(same(f"{view} * 2") for view in ["a[1:]", "a[:, 1:]", "a[:, ::2]", "reshape(a, (-1,))"]),
    *(same(f"{name}([a, b], {axis})") for name in ["concat", "stack"] for axis in (0, -1)),
    *map(same, ["squeeze(column, 1) * 2", "broadcast_to(row, (length, n)) * 2"]),
    *map(same, ["a[mask]", "a[positions, labels]", "zeros((length, n))", "ones((length, n))"]),
    Row("a[:, ::-1] * 2", "a.flip(1) * 2"),
    Row("transpose(a) * 2", "a.T.contiguous() * 2"),
    Row("transpose(cube, (0, 2, 1)) * 2", "cube.transpose(1, 2).contiguous() * 2"),
    Row("transpose(cube, (1, 0, 2)) * 2", "cube.transpose(0, 1).contiguous() * 2"),
    Row("expand_dims(a, 1) * 2", "a.unsqueeze(1) * 2"),
    Row("add_n(split(xs, 2, 1))", "add(*xs.chunk(2, 1))"),
    Row("pad(a, [(1, 1), (2, 2)])", "F.pad(a, (2, 2, 1, 1))"),
    Row("pad(a, [(0, 0), (2, 2)], 'reflect')", "F.pad(a, (2, 2), 'reflect')"),
    *(Row(f"repeat(a, 2, {axis})", f"a.repeat_interleave(2, {axis})") for axis in (0, 1)),
    Row("table[ids]", "table.index_select(0, ids)"),
    Row("take(a, labels, 1)", "a.index_select(1, labels)", growth=2),
    Row("take_along_axis(a, across, 1)", "a.gather(1, across)"),
    Row("take_along_axis(a, down, 0)", "a.gather(0, down)"),
    Row("one_hot(labels, n)", "F.one_hot(labels, n).float()"),
    Row("scatter_add(table, ids, edges)", "table.index_add(0, ids, edges)"),
    Row("segment_sum(edges, ids, n)", "zeros(n, 64).index_add(0, ids, edges)"),
    Row("segment_mean(edges, ids, n)", "by_segment('mean', edges, ids, n)"),
    Row("segment_max(edges, ids, n)", "by_segment('amax', edges, ids, n)"),
    Row("segment_softmax(edges, ids, n)", "segment_softmax(edges, ids, n)"),
]

RANDOM = [
    Row("dropout(a, 0.1)", "F.dropout(a, 0.1, training)", comparable=False),
    Row("uniform((length, n))", "rand(length, n)", comparable=False),
    Row("normal((length, n))", "randn(length, n)", comparable=False),
    Row("categorical(a)", "multinomial(a.softmax(-1), 1)", comparable=False),
]

PRODUCTS = [
    *map(same, ["matmul(a, square_)", "a @ square_.T", "a @ row", "blocks @ other_blocks"]),
    same("einsum('ihd,jhd->hij', queries, keys)", growth=2),
    same("einsum('ij,ij->i', a, b)"),
    same("slogdet(blocks)[1]"),
]

CHANNELS_FIRST = "f(image.permute(2, 0, 1)[None])"
LAYERS = [
    layer("Linear(256, 256)", "Linear(256, 256)"),
    layer("Bilinear(256, 256, 4)", "Bilinear(256, 256, 4)", "f(xs, xs)", "f(xs, xs)"),
    layer("Embedding(n, 64)", "Embedding(n, 64)", "f(ids)", "f(ids)"),
    layer("LayerNorm(256)", "LayerNorm(256)"),
    layer("RMSNorm(256)", "RMSNorm(256)"),
    layer("Dropout(0.1)", "Dropout(0.1)"),
    layer("SequenceDropout(0.1)", "Dropout(0.1)", their_call="xs * f(ones(256))"),
    layer("Conv1d(256, 64, 3)", "Conv1d(256, 64, 3, padding=1)", "stack(f(xs))", "f(xs.T)"),
    layer("Conv2d(32, 64, 3)", "Conv2d(32, 64, 3, padding=1)", "f(image)", CHANNELS_FIRST),
    layer("MaxPool2d(2)", "MaxPool2d(2)", "f(image)", CHANNELS_FIRST),
    layer("LSTMCell(256, 64)", "LSTMCell(256, 64)", "f(xs, f(xs))[0]", "f(xs, f(xs))[0]"),
    layer("GRUCell(256, 64)", "GRUCell(256, 64)", "f(xs, f(xs))", "f(xs, f(xs))"),
    layer("LSTM(256, 128)", "LSTM(256, 128)", "stack(f(xs)[0])", "f(xs)[0]"),
    layer("GRU(256, 128)", "GRU(256, 128)", "stack(f(xs)[0])", "f(xs)[0]"),
    layer(
        "MultiHeadAttention(256, 4)",
        "MultiheadAttention(256, 4)",
        "stack(f(xs))",
        "f(xs, xs, xs, need_weights=False)[0]",
        growth=2,
    ),
    layer(
        "TransformerEncoderLayer(256, 4)",
        "TransformerEncoderLayer(256, 4, 1024, activation='gelu')",
        growth=2,
    ),
    Row(
        "f(xs, [f(xs), f(-xs)])[0]",
        "f(xs, [f(xs), f(-xs)])[0]",
        "nn.TreeLSTM(256, 64)",
        "TreeLSTM(256, 64)",
        False,
    ),
    Row("f.loss(tag_scores, tags.tolist())", "f.loss(tag_scores, tags)", "nn.CRF(17)", "CRF(17)"),
    Row("f.decode(tag_scores)", "f.decode(tag_scores)", "nn.CRF(17)", "CRF(17)"),
]

# Each takes a step on `a`, from the gradient of this product's sum of squares.
OPTIMIZERS = [
    Row(
        "a * 2",
        "a * 2",
        f"optim.{ours}([a], 1e-6{more})",
        f"optim.{theirs}([a], 1e-6{more}{fused})",
    )
    for ours, theirs, more, fused in [
        ("SGD", "SGD", "", ", fused=True"),
        ("SGD", "SGD", ", momentum=0.9", ", fused=True"),
        ("Adagrad", "Adagrad", "", ", fused=True"),
        ("RMSProp", "RMSprop", "", ""),
        ("Adam", "Adam", "", ", fused=True"),
        ("AdamW", "AdamW", "", ", fused=True"),
    ]
]

HEADS_FIRST = "*(x.transpose(0, 1)[None] for x in (queries, keys, values))"
ATTENTION = [
    *(
        Row(
            f"attention(queries, keys, values, causal={causal})",
            f"F.scaled_dot_product_attention({HEADS_FIRST}, is_causal={causal})[0].transpose(0, 1)",
            growth=2,
        )
        for causal in (False, True)
    ),
    Row("rotary(queries)", "rotary(queries)"),
]

ROWS = ELEMENTWISE + REDUCTIONS + DECODING + MOVING + RANDOM + PRODUCTS + ATTENTION
ROWS += LAYERS + OPTIMIZERS
