"""A plait graph as one node of PyTorch's autograd."""

import itertools
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from plait import nn
from plait._base import Array, describe
from plait.engine import Graph, Parameter, Tensor, tensor, vjp
from plait.saving.internal import PLAIT_LAYOUT, doubtful_matrices
from plait.torch._sharing import Holder, _Link, borrowing, is_plain_memory, to_numpy


def to_plait(owner: str, value: torch.Tensor) -> Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"[{owner}] expected a PyTorch tensor, got {describe(value)}")
    return tensor(to_numpy(value))


def to_torch(value: Tensor) -> torch.Tensor:
    return torch.from_dlpack(value)  # plait exports a copy.


class Imported:
    """A graph's constants that stand for PyTorch's tensors. `grad` hands it their gradients."""

    def __init__(self) -> None:
        self.tensors: dict[Tensor, torch.Tensor] = {}

    def add(self, constant: Tensor, value: torch.Tensor) -> None:
        # A copy, since a later change in place would give `value` another history.
        with torch.inference_mode(False), torch.enable_grad():
            self.tensors[constant] = value.to("cpu", torch.float32, copy=True)

    def backward(self, gradients: dict[Tensor, Tensor]) -> None:
        if gradients:
            # Another loss of the graph may go the same way. A step, or the graph's end, frees it.
            values = [self.tensors[constant] for constant in gradients]
            torch.autograd.backward(values, [*map(to_torch, gradients.values())], retain_graph=True)


class Wrapped(Holder):
    """What `plait.torch.wrap` gives."""

    def __init__(self, model: nn.Module, forward: Callable[..., Any] | None) -> None:
        super().__init__()
        self._model, self._forward = model, forward
        self._links = []
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad and not is_plain_memory(parameter):
                continue  # Such as narrow weights, which PyTorch could neither read nor train.
            *path, last = name.split(".")
            # `add_module` would refuse a name that PyTorch has a use for, such as "forward".
            holder: torch.nn.Module = self
            for step in path:
                holder = holder._modules.setdefault(step, Holder())
            self._links.append(_Link(name, parameter, holder._parameters, last))

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        lent = self._reconnect()
        seed = int(torch.randint(2**62, ())) if self.training else 0
        graph = Graph(train=self.training, grad=torch.is_grad_enabled(), seed=seed)
        graph._imported = call = _Call(self._model)

        def bring_in(value: torch.Tensor) -> Tensor:
            constant = to_plait("wrap", value)
            if value.requires_grad:
                call.add(constant, value)
            return constant

        arguments, keywords = _map_tensors(bring_in, torch.Tensor, (arguments, keywords))
        with borrowing(lent):
            with graph:
                if self._forward is None:
                    result = self._model(*arguments, **keywords)  # type: ignore[operator]
                else:
                    result = self._forward(self._model, *arguments, **keywords)
                outputs: list[Tensor] = []
                _map_tensors(lambda output: outputs.append(_in_graph(output)), Tensor, result)
            weights = {link.ours: link.theirs for link in self._links if link.theirs.requires_grad}
            converted = iter(call.run(outputs, weights))
        return _map_tensors(lambda _: next(converted), Tensor, result)

    def extra_repr(self) -> str:
        return repr(self._model)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._reconnect()
        super()._save_to_state_dict(state, prefix, keep_vars)
        for name, array in self._unlinked(self._model.state_dict()).items():
            state[prefix + name] = torch.from_numpy(np.array(array))
        getattr(state, "_metadata", {}).setdefault(prefix[:-1], {})[PLAIT_LAYOUT] = True

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, notes: Any, strict: bool, *faults: list[str]
    ) -> None:
        self._reconnect()
        own, (missing, _, _) = self._model.state_dict(), faults
        if PLAIT_LAYOUT not in notes:
            self._check_layout(own, state, prefix)
        names = self._unlinked(own)
        missing += [prefix + name for name in names if prefix + name not in state]
        # PyTorch gives each module a dict of its own, and finds fault with what is left in it.
        given = {name: state.pop(prefix + name) for name in names if prefix + name in state}
        if given:
            self._model.load_state_dict(own | {name: to_numpy(one) for name, one in given.items()})
            self._reconnect()
        super()._load_from_state_dict(state, prefix, notes, strict, *faults)

    def _check_layout(self, own: dict[str, Array], state: dict[str, Any], prefix: str) -> None:
        names = [name for name in self._model._inventory().transposed if prefix + name in state]
        shapes = {name: (own[name].shape, tuple(state[prefix + name].shape)) for name in names}
        given = {name: state[prefix + name] for name in doubtful_matrices(shapes)}
        if doubtful := [name for name, matrix in given.items() if not matrix.equal(matrix.T)]:
            raise ValueError(
                f"[load] expected {prefix}{min(doubtful)} as (inputs, outputs), got a square "
                "matrix that may be from PyTorch's own Linear, which has the transpose; use "
                "plait.torch.load_state(model, state) for that. If it is from a wrapper, keep the "
                "dict that state_dict gave, or give the model's load_state_dict NumPy's arrays"
            )

    def _unlinked(self, state: dict[str, Array]) -> dict[str, Array]:
        """The part of the model's state that PyTorch has no parameter for, such as narrow ones."""
        linked = {link._name for link in self._links}
        return {name: array for name, array in state.items() if name not in linked}

    def _reconnect(self) -> dict[Parameter, torch.Tensor]:
        """Gives the tensors that are only lent to it, as `functional_call` lends them."""
        return {link.ours: link.theirs for link in self._links if not link.reconnect()}

    def __getstate__(self) -> dict[str, Any]:
        self._reconnect()
        return dict(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for holder in self.modules():
            if type(holder) is torch.nn.Module:  # As release 2c0cf9d pickled them.
                holder.__class__ = Holder
        for link in self._links:
            link.restore()


class _Call:
    """Takes the place of `Imported` in a wrapper's graph, and gives gradients to autograd."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: dict[Tensor, Any] = {}
        self.parameters: list[Parameter] = []
        self._model = model
        self._found: dict[Tensor, Tensor] = {}

    def add(self, constant: Tensor, value: torch.Tensor) -> None:
        self.tensors[constant] = value

    def backward(self, gradients: dict[Tensor, Tensor]) -> None:
        self._found = gradients

    def run(self, outputs: list[Tensor], weights: dict[Parameter, torch.Tensor]) -> Any:
        inputs = list(self.tensors.values())
        # Autograd has what it needs of the inputs, so their values are not kept alive.
        self.tensors, self.parameters = dict.fromkeys(self.tensors), list(weights)
        return _GraphFunction.apply(self, outputs, *weights.values(), *inputs)

    def gradients(self, outputs: list[Tensor], cotangents: list[Tensor]) -> list[Tensor | None]:
        """For each weight and then each input; None for one that the outputs do not depend on."""
        of_weights = dict(vjp(outputs, cotangents).items())
        if unknown := of_weights.keys() - self.parameters:
            self._refuse_new(unknown)
        of_inputs, self._found = self._found, {}
        return [*map(of_weights.get, self.parameters), *map(of_inputs.get, self.tensors)]

    def _refuse_new(self, unknown: set[Parameter]) -> None:
        for name, parameter in self._model.named_parameters():
            if parameter in unknown:
                raise RuntimeError(
                    f"[wrap] expected the parameters that the model had when it was wrapped, got "
                    f"{name}, which PyTorch cannot train; wrap the model again"
                )


class _Ticket(np.ndarray[Any, Any]):
    """A number that keeps a graph alive for as long as PyTorch keeps a tensor on its memory.

    Autograd frees what is saved for backward once it has run, and checkpointing drops it at once
    and makes it again. Saved this way, the graph comes and goes with the rest.
    """

    call: _Call
    outputs: list[Tensor]


_tickets: "WeakValueDictionary[int, _Ticket]" = WeakValueDictionary()
_ticket_numbers = itertools.count()


class _GraphFunction(torch.autograd.Function):
    """Reads outputs that have been recorded. `theirs` are the call's weights and its inputs."""

    @staticmethod
    def forward(ctx: Any, call: _Call, outputs: list[Tensor], *theirs: Any) -> Any:
        ctx.set_materialize_grads(False)
        number = next(_ticket_numbers)
        ticket = _tickets[number] = np.array([number]).view(_Ticket)
        ticket.call, ticket.outputs = call, outputs
        # PyTorch then raises if a step changes the shared weights before the backward pass.
        ctx.save_for_backward(torch.from_numpy(ticket), *theirs[: len(call.parameters)])
        ctx.devices = [value.device for value in theirs]
        return tuple(map(to_torch, outputs))

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        # PyTorch's `once_differentiable` would let a gradient penalty pass, and add nothing.
        if torch.is_grad_enabled():
            raise RuntimeError("[wrap] expected first-order gradients, got create_graph=True")
        saved = ctx.saved_tensors
        if (ticket := _tickets.get(saved[0].item())) is None:
            raise RuntimeError(
                "[wrap] expected what it saved for backward, got a copy, which has no graph; "
                "call the wrapper outside saved_tensors_hooks"
            )
        given = zip(ticket.outputs, cotangents, strict=True)
        used = [(output, to_plait("wrap", found)) for output, found in given if found is not None]
        if not used:
            return None, None, *[None] * len(ctx.devices)
        found = ticket.call.gradients([pair[0] for pair in used], [pair[1] for pair in used])
        pairs = zip(found, ctx.devices, strict=True)
        return None, None, *(None if one is None else to_torch(one).to(to) for one, to in pairs)


def _in_graph(output: Tensor) -> Tensor:
    """A parameter or an input may be returned as it is, but gradients start only from nodes."""
    return output * 1 if output.graph is None and output.dtype == "float32" else output


def _map_tensors(function: Callable[[Any], Any], kind: type, value: Any) -> Any:
    """`value`, with `function` applied to each `kind` in it. What holds none is not copied."""
    if isinstance(value, kind):
        return function(value)
    if not isinstance(value, list | tuple | dict):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [_map_tensors(function, kind, item) for item in old]
    if all(one is other for one, other in zip(old, new, strict=True)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, new, strict=True))
    return getattr(value, "_make", type(value))(new)  # A named tuple has `_make`.
