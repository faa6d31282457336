import numpy as np
import plait

w = plait.Parameter(np.eye(3))
with plait.Graph() as graph:
    outputs = [plait.tanh(w @ x) for x in np.ones((100, 3))]  # Nothing has run yet.
    loss = plait.add_n(outputs).sum()
    print(loss.item())

assert graph.stats() == (202, 4)  # Nodes, and kernel calls.

from pathlib import Path

model = plait.nn.Module()
model.embed, model.join = plait.nn.Embedding(10, 32), plait.nn.Linear(64, 32)


def encode(tree):
    if isinstance(tree, int):
        return model.embed(tree)
    return plait.tanh(model.join(plait.concat([encode(child) for child in tree])))


with plait.Graph() as graph:
    plait.add_n([encode(tree) for tree in [(1, (2, 3)), ((4, 5), (6, 7)), (8, 9)]])

Path("graph.svg").write_text(graph.to_svg(model), encoding="utf-8")
Path("graph.dot").write_text(graph.to_dot(model), encoding="utf-8")  # For Graphviz.

table = plait.Parameter(np.ones((1000, 3)))


def gradients_for(row):
    with plait.Graph():
        return plait.grad((w @ table[row]).sum())


gradients = (gradients_for(7) + gradients_for(42)) / 2
assert gradients[w].shape == (3, 3)  # Zeros, if the loss did not depend on it.
rows, values = gradients.rows(table)  # A table's gradient holds only the rows used.
assert rows.tolist() == [7, 42]
assert gradients.clip(1.0).norm() < 1.001

def forward(x):
    return np.cumsum(x, axis=-1)


def backward(gradient, output, x):
    return np.cumsum(gradient[..., ::-1], axis=-1)[..., ::-1]


cumsum = plait.custom_op(forward, backward, name="cumsum")
assert cumsum([1.0, 2.0, 3.0]).tolist() == [1, 3, 6]
plait.testing.check_gradients(cumsum, np.ones(5))
