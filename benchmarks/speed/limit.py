"""The limit of one core: only a model's matrix products, at NumPy's best rate on large matrices.

No engine reaches it, since it leaves out Python, activations, the optimizer and memory traffic.
"""

import math
import timeit
from pathlib import Path
from typing import Any

import dynet_models
import numpy as np


class FlopCounter:
    """Takes the place of both `dy` and its model. It counts products, and every vector is 0."""

    def __init__(self) -> None:
        self.flops = 0

    def add_parameters(self, shape: int | tuple[int, int]) -> "Matrix | int":
        return Matrix(self, shape) if isinstance(shape, tuple) else 0

    def add_lookup_parameters(self, shape: tuple[int, int]) -> list[int]:
        return [0] * shape[0]

    def VanillaLSTMBuilder(self, layers: int, inputs: int, width: int, model: Any) -> "Lstm":
        return Lstm(self, (4 * width, inputs + width))

    def affine_transform(self, terms: list[Any]) -> int:
        _, matrix, vector = terms
        return matrix * vector

    def _no_product(self, *operands: Any) -> int:
        return 0

    cmult = concatenate = esum = logistic = pickneglogsoftmax = tanh = _no_product


class Matrix:
    def __init__(self, counter: FlopCounter, shape: tuple[int, int]) -> None:
        self._counter, self._size = counter, math.prod(shape)

    def __mul__(self, vector: int) -> int:
        # A multiply and an add for each weight, in the forward pass and for both gradients.
        self._counter.flops += 3 * 2 * self._size
        return 0


class Lstm(Matrix):
    def initial_state(self) -> "Lstm":
        return self

    def transduce(self, inputs: list[int]) -> list[int]:
        return [self * x for x in inputs]


def peak_flops(side: int = 1536) -> float:
    a, b, out = np.ones((3, side, side), np.float32)
    return 2 * side**3 / min(timeit.repeat(lambda: np.matmul(a, b, out=out), number=1, repeat=6))


def rate(model: str, data: Path | None, timed: slice) -> float:
    """Examples a second, over that part of the model's examples."""
    counter = FlopCounter()
    examples, loss = dynet_models.MODELS[model](counter, counter, data)
    losses = [loss(example) for example in examples[timed]]
    return len(losses) * peak_flops() / counter.flops
