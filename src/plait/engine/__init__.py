"""Graphs, tensors and gradients. `plait` exports these names."""

from plait import _base
from plait._base import get_num_threads, instruction_set, set_num_threads
from plait.engine._compile import compile
from plait.engine._gradients import Gradients, grad, recompute, vjp
from plait.engine._graph import Graph
from plait.engine._parameter import Parameter
from plait.engine._random import RandomState, seed
from plait.engine._tensor import Tensor, tensor

__all__ = [
    "Gradients",
    "Graph",
    "Parameter",
    "RandomState",
    "Tensor",
    "compile",
    "get_num_threads",
    "grad",
    "instruction_set",
    "recompute",
    "seed",
    "set_num_threads",
    "tensor",
    "vjp",
]

_base.publish(globals(), "plait")
