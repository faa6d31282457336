import numpy as np
import plait
from plait import nn

layer = nn.Linear(16, 16)


def kernel_calls(lengths):
    with plait.Graph() as graph:
        sentences = [plait.tanh(layer(np.ones((length, 16)))) for length in lengths]
        plait.add_n([(plait.softmax(x @ x.T) @ x).sum() for x in sentences]).item()
    return graph.stats().kernel_calls


assert kernel_calls(range(2, 34)) == kernel_calls([9])

class Cell(nn.Module):
    def __init__(self, width):
        self.gate, self.fresh = nn.Linear(2 * width, width), nn.Linear(2 * width, width)

    @plait.compile
    def __call__(self, left, right):
        both = plait.concat([left, right])
        gate = plait.sigmoid(self.gate(both))
        return gate * plait.tanh(self.fresh(both)) + (1 - gate) * (left + right)


cell, embed = Cell(16), nn.Embedding(10, 16)


def encode(tree):  # The recursion stays in Python.
    return embed(tree) if isinstance(tree, int) else cell(*map(encode, tree))


with plait.Graph():
    gradients = plait.grad(encode(((1, 2), (3, (4, 5)))).sum())
