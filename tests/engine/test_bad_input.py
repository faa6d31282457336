"""A mistake raises at its line, names the operation, and leaves the graph usable."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import plait
from plait import nn, optim

w = plait.Parameter(np.ones((2, 3)))
with plait.Graph():
    foreign = w * 1

MISTAKES = [
    # Shapes.
    (lambda x: x + np.ones(4), ValueError, "add", "(2, 3) and (4,)"),
    (lambda x: x @ x, ValueError, "matmul", "(2, 3) and (2, 3)"),
    (lambda x: plait.concat([x, x.T]), ValueError, "concat", "(3, 2)"),
    (lambda x: plait.stack([x, x[0]]), ValueError, "stack", "(3,)"),
    (lambda x: plait.add_n([x, x[0]]), ValueError, "add_n", "(3,)"),
    (lambda x: plait.add_n([]), ValueError, "add_n", "0"),
    (lambda x: x.reshape(4, -1), ValueError, "reshape", "(4, -1)"),
    (lambda x: x.transpose(0, 0), ValueError, "transpose", "(0, 0)"),
    (lambda x: x.transpose(-2, -1), ValueError, "transpose", "as it does in PyTorch"),
    (lambda x: x[None].transpose(-2, -1), ValueError, "transpose", "as it does in PyTorch"),
    (lambda x: x.sum(2), ValueError, "sum", "2"),
    (lambda x: x.mean((0, 0)), ValueError, "mean", "(0, 0)"),
    (lambda x: x[:0].max(), ValueError, "max", "shape (0,)"),
    (lambda x: plait.softmax(x, 2), ValueError, "softmax", "2"),
    (lambda x: plait.split(x, 2, 1), ValueError, "split", "3"),
    (lambda x: plait.broadcast_to(x, 3), ValueError, "broadcast_to", "(3,)"),
    (lambda x: plait.cross_entropy(x, [0, 1, 2]), ValueError, "cross_entropy", "(3,)"),
    (lambda x: plait.tensor([[1], [1, 2]]), ValueError, "tensor", "list [[1], [1, 2]]"),
    (lambda x: x.item(), ValueError, "item", "(2, 3)"),
    (lambda x: bool(x), ValueError, "bool", "(2, 3)"),
    (lambda x: plait.grad(x), ValueError, "grad", "(2, 3); sum or average it"),
    (lambda x: w.assign([1]), ValueError, "assign", "(1,)"),
    (lambda x: plait.Gradients({w: [1]}), ValueError, "Gradients", "(1,)"),
    (lambda x: nn.Linear(4, 2)(x), ValueError, "Linear", "(2, 3)"),
    (lambda x: nn.LayerNorm(4)(x), ValueError, "LayerNorm", "(2, 3)"),
    (lambda x: nn.LSTM(4, 2)(x), ValueError, "LSTM", "(3,)"),
    (lambda x: nn.GRUCell(3, 2)(x, x), ValueError, "GRU", "(2, 3)"),
    (lambda x: nn.TreeLSTM(3, 3, arity=2)(x, [(x, x)]), ValueError, "TreeLSTM", "1"),
    # Indices.
    (lambda x: x[2], IndexError, "index", "2"),
    (lambda x: x[0, -4], IndexError, "index", "-4"),
    (lambda x: x[:, [0, 3]], IndexError, "index", "3"),
    (lambda x: x[0, 0, 0], IndexError, "index", "3"),
    (lambda x: x[2**70], IndexError, "index", "a larger one"),
    (lambda x: x[[0, 2**70]], IndexError, "index", "list"),
    (lambda x: x[0.5], TypeError, "index", "float"),
    (lambda x: x[x > 0], TypeError, "index", "a mask computed in a graph; use where"),
    (lambda x: nn.Embedding(5, 2)(5), IndexError, "Embedding", "5"),
    (lambda x: nn.Embedding(5, 2)(-1), IndexError, "Embedding", "-1"),
    (lambda x: plait.cross_entropy(x[0], 3), IndexError, "cross_entropy", "3"),
    (lambda x: plait.cross_entropy(x[0], 0.5), TypeError, "cross_entropy", "float32"),
    # Things that are not tensors.
    (lambda x: plait.tanh(None), TypeError, "tanh", "None"),
    (lambda x: x * None, TypeError, "multiply", "None"),
    (lambda x: plait.concat([x, None]), TypeError, "concat", "None"),
    (lambda x: plait.concat(None), TypeError, "concat", "None"),
    (lambda x: plait.sum([x, x]), TypeError, "sum", "a list of them; join them with stack"),
    (lambda x: plait.tensor("12"), TypeError, "tensor", "str '12'"),
    (lambda x: plait.tensor(1j), TypeError, "tensor", "complex"),
    (lambda x: plait.where(x, x, x), TypeError, "where", "float32"),
    (lambda x: plait.grad(None), TypeError, "grad", "None"),
    (lambda x: nn.Linear(3, 2)(None), TypeError, "Linear", "None"),
    (lambda x: nn.Embedding(3, 2)(None), TypeError, "Embedding", "None"),
    (lambda x: nn.LSTMCell(3, 3)(x, x), TypeError, "LSTM", "Tensor"),
    (lambda x: nn.TreeLSTM(3, 3)(None), TypeError, "TreeLSTM", "None"),
    (lambda x: optim.SGD(nn.Linear(1, 1)), TypeError, "SGD", "Linear"),
    (lambda x: optim.SGD([w]).step(x.sum()), TypeError, "step", "Tensor"),
    # Graphs.
    (lambda x: x + foreign, RuntimeError, "add", "tensors of two"),
    (lambda x: plait.stack([foreign, x]), RuntimeError, "stack", "tensors of two"),
    (lambda x: plait.grad(plait.tensor(1.0)), RuntimeError, "grad", "a constant"),
    # Settings and sizes.
    (lambda x: plait.dropout(x, 1.5), ValueError, "dropout", "1.5"),
    (lambda x: plait.Graph(seed=0.5), TypeError, "Graph", "0.5"),
    (lambda x: plait.zeros((1,) * 9), ValueError, "zeros", "(1, 1,"),
    (lambda x: plait.ones(2**70), ValueError, "ones", str(2**70)),
    (lambda x: nn.Linear(10**6, 10**6), ValueError, "Parameter", "(1000000, 1000000)"),
    (lambda x: nn.Linear(0, 1), ValueError, "Linear", "0"),
    (lambda x: optim.Adam([w], lr=np.nan), ValueError, "Adam", "nan"),
    (lambda x: optim.Adam([w], betas=(0.9, 1)), ValueError, "Adam", "1"),
]


@pytest.mark.parametrize(("mistake", "kind", "name", "got"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_is_named_and_does_no_harm(mistake, kind, name, got):
    with plait.Graph():
        x = w * 2
        with pytest.raises(kind, match=rf"^\[{name}\] expected ") as caught:
            mistake(x)
        assert got and got in str(caught.value).partition("got ")[2]
        assert plait.grad((x * x).sum())[w].tolist() == [[8] * 3] * 2


def test_a_computed_index_out_of_range_raises_when_it_is_read():
    with plait.Graph():
        index = plait.argmax([0, 1])
        good, bad = w[index].sum(), w[index + 1].sum()
        for read in [bad.item, bad.item, lambda: plait.grad(bad)]:
            with pytest.raises(IndexError, match="expected an index from -2 to 1, got 2"):
                read()
        assert good.item() == 3
        assert plait.grad(good)[w].tolist() == [[0] * 3, [1] * 3]


def test_grad_raises_where_none_was_promised():
    with plait.Graph(grad=False), pytest.raises(RuntimeError, match=r"\[grad\] .* grad=False"):
        plait.grad(w.sum())


def test_no_call_with_junk_crashes_the_process(tmp_path):
    script = Path(__file__).with_name("junk_calls.py")
    result = subprocess.run(
        [sys.executable, "-X", "faulthandler", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-300:] + result.stderr
    assert result.stdout.endswith("survived\n")
