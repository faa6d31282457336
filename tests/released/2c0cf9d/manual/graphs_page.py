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

x = plait.tensor([1.0, 2.0, 3.0])
with plait.Graph():
    hidden = w @ x
    assert plait.grad((hidden * hidden).sum(), wrt=[hidden, x])[hidden].tolist() == [2, 4, 6]
    assert plait.vjp(hidden, [1.0, 0.0, 0.0])[w][0].tolist() == [1, 2, 3]

def backward(gradient, output, matrix):
    return -output.swapaxes(-1, -2) @ gradient @ output.swapaxes(-1, -2)


inverse = plait.custom_op(np.linalg.inv, backward, shape=lambda shape: shape)
assert inverse([[2.0, 0.0], [0.0, 4.0]]).tolist() == [[0.5, 0], [0, 0.25]]
plait.testing.check_gradients(inverse, np.eye(3) + 0.1)

points = plait.Parameter(np.zeros(3))
try:
    with plait.Graph(check_finite=True):
        distance = plait.sqrt(plait.square(points).sum())
        plait.grad(distance)
except FloatingPointError as error:
    print(error)
