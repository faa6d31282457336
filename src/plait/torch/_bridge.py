"""The bridge's functions. Each imports PyTorch only when it is called."""

import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from plait import engine
from plait._base import describe
from plait.engine import Gradients, Graph, Tensor
from plait.engine.internal import graph_for
from plait.nn import Module

if TYPE_CHECKING:
    import torch

# For each graph, the constants that stand for PyTorch's tensors, with those tensors.
_inputs: weakref.WeakKeyDictionary[Graph, dict[Tensor, Any]] = weakref.WeakKeyDictionary()


def wrap(model: Module, forward: Callable[..., Any] | None = None) -> "torch.nn.Module":
    """A `torch.nn.Module` that runs `model`, and that PyTorch's autograd and optimizers train.

    Its parameters have the names of the model's, and share their memory. Each call is one graph,
    which follows PyTorch's `train()`, `eval()`, `no_grad()` and `manual_seed`. Tensors are
    converted on the way in and out, inside lists, tuples and dicts too. All else passes as it is.

    Args:
        forward: A call runs `forward(model, *arguments)` in place of `model(*arguments)`. This is
            the place for a loop over examples, which then batch.
    """
    from plait.torch._autograd import Wrapped

    if not isinstance(model, Module):
        raise TypeError(f"[wrap] expected a plait.nn.Module, got {describe(model)}")
    if not callable(model if forward is None else forward):
        raise TypeError("[wrap] expected a model with a __call__, or a function as forward")
    return Wrapped(model, forward)


def from_torch(value: "torch.Tensor") -> Tensor:
    """A copy of a PyTorch tensor for the current graph. `plait.torch.grad` sends gradients back."""
    from plait.torch._autograd import to_plait

    constant = to_plait("from_torch", value)
    if value.requires_grad:
        if (graph := graph_for()) is None:
            raise RuntimeError(
                "[from_torch] expected a current graph, for a tensor that requires a gradient; "
                "call it inside `with plait.Graph():`, or detach the tensor"
            )
        _inputs.setdefault(graph, {})[constant] = value
    return constant


def grad(loss: Tensor, wrt: Iterable[Tensor] = ()) -> Gradients:
    """`plait.grad`, whose backward pass goes on into the tensors that came through `from_torch`.

    PyTorch's parameters get their `.grad`, as from `backward()`. plait's are returned, as usual.
    """
    from plait.torch._autograd import backward

    inputs = _inputs.get(loss.graph, {}) if isinstance(loss, Tensor) and loss.graph else {}
    gradients = engine.grad(loss, wrt=[*wrt, *inputs])
    backward(list(inputs.values()), [gradients[constant] for constant in inputs])
    return gradients
