"""A plait graph as one node of PyTorch's autograd."""

import warnings
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from plait import nn
from plait._base import describe
from plait.engine import Graph, Parameter, Tensor, tensor, vjp

# Several wrappers may hold one parameter of plait's, and must then share what PyTorch has of it.
# These give PyTorch's parameter by its `id`, and each view of its weights by that and the address.
_twins: "WeakValueDictionary[int, torch.Tensor]" = WeakValueDictionary()
_views: "WeakValueDictionary[tuple[int, int], torch.Tensor]" = WeakValueDictionary()


def to_plait(owner: str, value: torch.Tensor) -> Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"[{owner}] expected a PyTorch tensor, got {describe(value)}")
    value = value.detach()
    return tensor((value.float() if value.is_floating_point() else value).cpu().numpy())


def to_torch(value: Tensor) -> torch.Tensor:
    return torch.from_dlpack(value)  # plait exports a copy.


def backward(values: list[torch.Tensor], gradients: list[Tensor]) -> None:
    if values:
        pairs = zip(values, gradients, strict=True)
        torch.autograd.backward(values, [to_torch(found).to(value) for value, found in pairs])


class Wrapped(torch.nn.Module):
    """What `plait.torch.wrap` gives."""

    def __init__(self, model: nn.Module, forward: Callable[..., Any] | None) -> None:
        super().__init__()
        self._model, self._forward = model, forward
        self._links = []
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad and not _is_plain_memory(parameter):
                continue  # Such as int8 weights, which PyTorch could neither read nor train.
            *path, last = name.split(".")
            # `add_module` would refuse a name that PyTorch has a use for, such as "forward".
            holder: torch.nn.Module = self
            for step in path:
                holder = holder._modules.setdefault(step, torch.nn.Module())
            self._links.append(_Link(name, parameter, holder._parameters, last))

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        self._reconnect()
        # For each of plait's tensors that may need a gradient, the one of PyTorch's that gets it.
        sources: dict[Tensor, torch.Tensor] = {link.ours: link.theirs for link in self._links}

        def bring_in(value: torch.Tensor) -> Tensor:
            sources[constant := to_plait("wrap", value)] = value
            return constant

        arguments, keywords = _map_tensors(bring_in, torch.Tensor, (arguments, keywords))
        sources = {ours: theirs for ours, theirs in sources.items() if theirs.requires_grad}
        seed = int(torch.randint(2**62, ())) if self.training else 0
        with Graph(train=self.training, grad=torch.is_grad_enabled(), seed=seed):
            if self._forward is None:
                result = self._model(*arguments, **keywords)  # type: ignore[operator]
            else:
                result = self._forward(self._model, *arguments, **keywords)
            outputs: list[Tensor] = []
            _map_tensors(lambda output: outputs.append(_in_graph(output)), Tensor, result)
        converted = iter(_GraphFunction.apply(outputs, list(sources), *sources.values()))
        return _map_tensors(lambda _: next(converted), Tensor, result)

    def extra_repr(self) -> str:
        return repr(self._model)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._reconnect()
        linked, inventory = {link.ours for link in self._links}, self._model._inventory()
        left_out = [name for name, one in inventory.parameters.items() if one not in linked]
        if left_out := [*left_out, *inventory.constants]:
            warnings.warn(
                f"[wrap] PyTorch's state_dict leaves out weights that are int8 or constants, such "
                f"as {left_out[0]}; plait.save(model, path) keeps them",
                stacklevel=3,
            )
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._reconnect()
        super()._load_from_state_dict(*arguments)

    def _reconnect(self) -> None:
        for link in self._links:
            link.reconnect()


def _is_plain_memory(parameter: Parameter) -> bool:
    """Whether `numpy` gives the weights themselves, and not a copy."""
    return np.may_share_memory(parameter.numpy(), parameter.numpy()) or not parameter.size


class _Link:
    """Keeps a parameter of plait's and one of PyTorch's on the same memory."""

    def __init__(self, name: str, ours: Parameter, holder: dict[str, Any], key: str) -> None:
        self.ours, self._name, self._holder, self._key = ours, name, holder, key
        twin = _twins.get(id(ours))
        if twin is None or (id(ours), twin.data_ptr()) not in _views:
            twin = torch.nn.Parameter(torch.empty(0), ours.requires_grad)
            twin.plait_requires_grad = ours.requires_grad
        holder[key] = twin
        self._requires_grad = ours.requires_grad
        # PyTorch's steps write in place, as hogwild ones do, so `state_dict` must make copies.
        ours._hogwild = True
        self._share()

    @property
    def theirs(self) -> torch.Tensor:
        return self._holder[self._key]

    def reconnect(self) -> None:
        """Follow whichever side has replaced its weights, or been frozen or unfrozen."""
        ours, theirs, address = self.ours, self.theirs, self._shared.data_ptr()
        if theirs.data_ptr() != address and (id(ours), theirs.data_ptr()) not in _views:
            if theirs.dtype != torch.float32 or theirs.device.type != "cpu":
                raise TypeError(
                    f"[wrap] expected {self._name} to stay float32 on the CPU, got {theirs.dtype} "
                    f"on {theirs.device}; leave the wrapped module out of calls such as to()"
                )
            if theirs.shape != ours.shape:
                raise ValueError(
                    f"[wrap] expected {self._name} to keep the shape {ours.shape}, "
                    f"got {tuple(theirs.shape)}"
                )
            values = theirs.detach()
            self._share()
            self._shared.copy_(values)  # In place, since other wrappers may be on this memory.
        elif not ours.numpy().ctypes.data == theirs.data_ptr() == address:
            self._share()
        # What the two sides last agreed on. Another wrapper of the same twin may know better.
        agreed = getattr(theirs, "plait_requires_grad", self._requires_grad)
        if agreed != ours.requires_grad or agreed != theirs.requires_grad:
            ours.requires_grad = theirs.requires_grad = agreed = not agreed
        self._requires_grad = theirs.plait_requires_grad = agreed

    def _share(self) -> None:
        if not _is_plain_memory(self.ours):
            raise TypeError(f"[wrap] expected {self._name} to be float32 in the CPU's memory")
        ours = self.ours
        view = _views.get((id(ours), ours.numpy().ctypes.data))
        if view is None:
            # A new copy, since earlier results of `numpy` and `state_dict` must not change.
            ours.assign(ours.numpy())
            # While this view exists, plait keeps no packed copy that could fall out of date.
            view = torch.from_dlpack(ours.numpy())
        _twins[id(ours)], _views[id(ours), view.data_ptr()] = self.theirs, view
        self.theirs.data = self._shared = view


class _GraphFunction(torch.autograd.Function):
    """Reads outputs that have been recorded. `theirs` are the tensors that `ours` stand for."""

    @staticmethod
    def forward(ctx: Any, outputs: list[Tensor], ours: list[Tensor], *theirs: Any) -> Any:
        ctx.set_materialize_grads(False)
        # PyTorch then raises if a step changes the shared weights before the backward pass.
        weights = [t for o, t in zip(ours, theirs, strict=True) if isinstance(o, Parameter)]
        # It frees what is saved after the backward pass, and the graph should go with it.
        carrier = torch.empty(0)
        carrier.plait_outputs = outputs
        ctx.save_for_backward(carrier, *weights)
        ctx.ours, ctx.devices = ours, [value.device for value in theirs]
        return tuple(map(to_torch, outputs))

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        # PyTorch's `once_differentiable` would let a gradient penalty pass, and add nothing.
        if torch.is_grad_enabled():
            raise RuntimeError("[wrap] expected first-order gradients, got create_graph=True")
        given = zip(ctx.saved_tensors[0].plait_outputs, cotangents, strict=True)
        used = [(output, to_plait("wrap", found)) for output, found in given if found is not None]
        if not used:
            return None, None, *[None] * len(ctx.ours)
        constants = [one for one in ctx.ours if not isinstance(one, Parameter)]
        gradients = vjp([pair[0] for pair in used], [pair[1] for pair in used], wrt=constants)
        found = [
            to_torch(gradients[one]).to(device) if one in gradients else None
            for one, device in zip(ctx.ours, ctx.devices, strict=True)
        ]
        return None, None, *found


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
