"""A user's program, for mypy to check and not to run. Each `type: ignore` must be needed."""

from typing import assert_type

import numpy as np

import plait
from plait import Tensor, nn


class Tagger(nn.Module):
    def __init__(self) -> None:
        self.embed = nn.Embedding.from_vectors([nn.read_vectors("glove.txt").get("the")])
        self.lstm = nn.LSTM(4, 4)
        self.head = nn.Linear(4, 3)
        self.crf = nn.CRF(3)

    def __call__(self, words: list[int]) -> list[Tensor]:
        outputs, states = self.lstm([self.embed(word) for word in words])
        assert_type(states, list[tuple[Tensor, Tensor] | None])
        return [assert_type(self.head(output), Tensor) for output in outputs]


model = Tagger()
optimizer = plait.distribute(plait.optim.Adam(model.parameters(), clip=5))
optimizer.lr = assert_type(plait.optim.CosineDecay(0.1, 100)(optimizer.steps), float)
with plait.Graph() as graph:
    x = assert_type(plait.tanh(2 * model([0])[0] @ np.eye(3) + 1)[1:].sum(), Tensor)
    assert_type(plait.concat([x, -x]) > 0, Tensor)
    gradients = assert_type(plait.grad(model.crf.loss(model([0]), [1])), plait.Gradients)
    optimizer.step(gradients / 2)
assert_type(graph.stats().kernel_calls, int)
assert_type(x.shape, tuple[int, ...])
assert_type(x.graph, plait.Graph | None)
plait.save({"model": model, "optimizer": optimizer}, "checkpoint")
memoryview(plait.memory.Pool().alloc(1))

# The names that are imported lazily.
assert_type(plait.map(model, [[0]], threads=2), list[list[Tensor]])
assert_type(plait.profile().seconds, float)
assert_type(plait.cluster.rank(), int)
assert_type(plait.dynet.zeros(2), plait.dynet.Expression)
assert_type(plait.io.read_arrays("checkpoint")[1], dict[str, str])
assert_type(plait.pserver.start().addresses[0], str)
assert_type(plait.testing.ArrayExecutor(graph), plait.testing.ArrayExecutor)

plait.tahn(x)  # type: ignore[attr-defined]
plait.tanh(x, x)  # type: ignore[call-arg]
plait.map(model, ["a sentence"])  # type: ignore[arg-type]
plait.optim.Adam(model.parameters(), clipping=5)  # type: ignore[call-arg]
optimizer.step(x)  # type: ignore[arg-type]
