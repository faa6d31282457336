"""Random operations. What they draw depends on the seed, and not on batching or threads."""

from collections.abc import Sequence

from plait._base import real_number
from plait.engine import Tensor
from plait.engine.internal import TensorLike, as_shape, as_tensor, draw_key, graph_for, operation

_dropout, _uniform = operation("dropout"), operation("uniform")


def dropout(x: TensorLike, rate: float = 0.5) -> Tensor:
    """Zero each element with probability `rate`, and scale the others by `1 / (1 - rate)`.

    It does nothing where nothing is being trained: in `Graph(train=False)`, and outside any graph.
    """
    x, rate = as_tensor("dropout", x), real_number("dropout", "a rate", rate, 0, 1)
    graph = graph_for(x)
    if rate == 0 or graph is None or not graph.train:
        return x
    return _dropout(x, rate, draw_key(graph))


def uniform(shape: int | Sequence[int] = ()) -> Tensor:
    """Random numbers from 0 up to, but not including, 1."""
    return _uniform.apply((draw_key(graph_for()),), *as_shape("uniform", shape))
