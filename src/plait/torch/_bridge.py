"""The bridge's functions. Each imports PyTorch only when it is called."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from plait import engine
from plait._base import describe
from plait.engine import Gradients, Tensor
from plait.engine.internal import graph_for
from plait.nn import Module
from plait.nn.internal import unwrapped

if TYPE_CHECKING:
    import torch


def wrap(model: Module, forward: Callable[..., Any] | None = None) -> "torch.nn.Module":
    """A `torch.nn.Module` that runs `model`, and that PyTorch's autograd and optimizers train.

    Its parameters have the names of the model's, and share their memory. Each call is one graph,
    which follows PyTorch's `train()`, `eval()`, `no_grad()` and `manual_seed`. Tensors are
    converted on the way in and out, inside lists, tuples and dicts too. All else passes as it is.

    Wrappers of models with a common layer share those parameters. `torch.func.functional_call`,
    activation checkpointing and `inference_mode` work as for any module. Its `state_dict` has the
    whole model, with any narrow weights, in plait's layout.

    Args:
        forward: A call runs `forward(model, *arguments)` in place of `model(*arguments)`. This is
            the place for a loop over examples, which then batch.
    """
    from plait.torch._autograd import Wrapped

    if not isinstance(unwrapped(model), Module):
        raise TypeError(f"[wrap] expected a plait.nn.Module, got {describe(model)}")
    if not callable(unwrapped(model) if forward is None else forward):
        raise TypeError("[wrap] expected a model with a __call__, or a function as forward")
    return Wrapped(model, forward)


def from_torch(value: "torch.Tensor") -> Tensor:
    """A copy of a PyTorch tensor for the current graph, through which gradients flow back.

    If a loss depends on it, `plait.grad` goes on into PyTorch, whose parameters get their `.grad`
    as from `backward()`.

    Several losses may share one PyTorch network, so its half of the graph is kept until plait's
    optimizer steps, or plait's graph is freed.
    """
    from plait.torch._autograd import Imported, to_plait

    constant, graph = to_plait("from_torch", value), graph_for()
    if graph is not None and graph._is_trace:
        # `compile` then runs the function as plain Python, and gives this as its reason.
        raise RuntimeError("it takes a tensor from PyTorch")
    if not value.requires_grad or (graph is not None and not graph._allows_gradients):
        return constant
    if graph is None:
        raise RuntimeError(
            "[from_torch] expected a current graph, for a tensor that requires a gradient; "
            "call it inside `with plait.Graph():`, or detach the tensor"
        )
    graph._imported = graph._imported or Imported()
    graph._imported.add(constant, value)
    return constant * 1  # Any graph could use the constant itself, and would lose its gradient.


def grad(loss: Tensor, wrt: Iterable[Tensor] = ()) -> Gradients:
    """The same as `plait.grad`, which goes on into the tensors that came through `from_torch`."""
    return engine.grad(loss, wrt)
