"""`create_graph=True` through every operation and layer, against the usual pass and PyTorch."""

import numpy as np
import pytest
from closeness import assert_close
from ops.test_operations import CASES, GRADIENT_ONLY, M, as_leaf, each, has_gradient, normal

import plait
from plait import _core, nn
from plait.engine._gradients.composites import DECOMPOSITIONS
from plait.engine._gradients.elementwise import is_elementwise
from plait.engine._gradients.rules import RULES
from plait.engine._native import operation

SMALL, TAGS, HEADS = normal(4, 6), [1, 0, 5, 5], normal(3, 4, 2)
cube = plait.custom_op(
    lambda x: x**3, lambda g, y, x: 3 * x**2 * g, vjp=lambda g, y, x: 3 * x**2 * g, name="cube"
)
EXACT = np.float32([0, 0, 1, -1, 100])
plait.seed(0)
lstm, crf, convolution = nn.LSTM(6, 3, bidirectional=True), nn.CRF(6), nn.Conv1d(6, 2, 3)
embedding, transformer = nn.Embedding(7, 6), nn.TransformerEncoderLayer(6, 2, 8)


def case(name, function, *inputs):
    return pytest.param(function, inputs, id=name)


def with_settings(function, settings):
    return lambda *inputs: function(*inputs, **settings)


ALL = [
    *[
        case(one.id, with_settings(one.values[0], one.values[3]), *one.values[2])
        for one in CASES
        if has_gradient(*one.values)
    ],
    *[case(name, function, M) for name, function in (GRADIENT_ONLY | {"custom_op": cube}).items()],
    case("lstm over a sequence", lambda x: plait.stack(lstm(list(x))[0]), SMALL),
    case("crf", lambda x: crf.loss(x, TAGS), SMALL),
    case("lookups", lambda x: x * embedding(TAGS) * embedding(5) + embedding.weight[-1], SMALL),
    case("tied table", lambda x: (x * embedding(TAGS)) @ embedding.weight.T, SMALL),
    case("conv1d", lambda x: plait.stack(convolution(x)), SMALL),
    case("conv2d", nn.Conv2d(2, 3, 2), HEADS),
    case("transformer", lambda x: plait.stack(transformer(x)), SMALL),
    case(
        "grouped attention",
        lambda q, k, v, bias: plait.attention(q, k, v, window=3, bias=bias, dropout=0.3),
        *(HEADS, normal(5, 2, 2), normal(5, 2, 3), normal(4, 1, 5)),
    ),
    case("masked attention", lambda x: plait.attention(x, x, x, bias=np.tri(3) > 0), HEADS),
    case("slices", lambda x: x[1::2, ::4].sum() * x[::-1, 1:3] * x[:2].reshape(-1)[3:5], SMALL),
    # At these points a branch, or a gradient of zero, could hide the curvature.
    case("logaddexp of equals", plait.logaddexp, EXACT, EXACT),
    case("elu far out", plait.elu, EXACT[2:]),
    case("norm with zeros", lambda x: plait.norm(x) + plait.norm(x, axis=0), EXACT[:4]),
    case("std at the mean", plait.std, EXACT[:4]),
    case("a log of zero", lambda x: plait.log(x) + plait.sqrt(x) - 1 / x, np.float32([1, 1])),
    case("sinh at zero", operation("sinh"), EXACT[:4]),
]


def next_loss(gradients, directions):
    """One number that depends on all the gradients, for plait or for PyTorch."""
    return sum((g * d + 0.1 * g * g).sum() for g, d in zip(gradients, directions, strict=True))


@pytest.mark.parametrize(("function", "inputs"), ALL)
def test_three_orders_match_pytorch(function, inputs):
    torch = pytest.importorskip("torch")
    from ops.torch_replay import replay

    draw, leaves = np.random.default_rng(0), each(as_leaf, inputs)
    with plait.Graph(seed=0, passes=False) as plain:
        result = function(*leaves) * 1.0
        theirs, twins = replay(plain, result)
    parameters = [parameter for parameter in twins if parameter.requires_grad]
    with plait.Graph(seed=0):
        ours, theirs = [function(*leaves)], [theirs]
        for order in 1, 2, 3:
            directions = [draw.normal(size=x.shape) for x in ours]
            loss = next_loss(ours, directions) * 1.0
            their_loss = next_loss(theirs, map(torch.tensor, directions))
            if not their_loss.requires_grad:
                break
            recorded = plait.grad(loss, create_graph=True)
            ours = [recorded[parameter] for parameter in parameters]
            theirs = torch.autograd.grad(
                their_loss,
                [twins[p] for p in parameters],
                create_graph=True,
                materialize_grads=True,
            )
            usual = plait.grad(loss)
            assert set(recorded) == set(usual)
            wanted = torch.cat([x.detach().flatten() for x in theirs])
            for gradients in recorded, usual:
                found = np.concatenate([gradients[p].numpy().ravel() for p in parameters])
                assert_close(found, wanted, 3e-6 * 10**order, f"order {order}")


def test_every_primitive_has_a_rule():
    views_and_integers = {"reshape", "argmax", "argmin", "argsort", "segment_argmax"}
    draws = {"uniform", "categorical", "decode"}
    # A cache's pages belong to a frozen decoder, through which the usual pass does not go either.
    known = {*RULES, *DECOMPOSITIONS, "concat", "stack", "lstm_steps", "cached_attention"}
    left = {name for name in _core.primitive_names() if not is_elementwise(name)} - known
    assert left == views_and_integers | draws
