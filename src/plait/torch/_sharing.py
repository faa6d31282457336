"""Keeps a parameter of plait's, and those that stand for it in PyTorch, on the same memory."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from plait._base import Array
from plait.engine import Parameter

# Several wrappers may hold one parameter of plait's. This has its `Sharing` by its `id`.
_sharings: "WeakValueDictionary[int, Sharing]" = WeakValueDictionary()


def to_numpy(value: torch.Tensor) -> Array:
    value = value.detach()
    array: Array = (value.float() if value.is_floating_point() else value).cpu().numpy()
    return array


def is_plain_memory(parameter: Parameter) -> bool:
    """Whether `numpy` gives the weights themselves, and not a copy."""
    return np.may_share_memory(parameter.numpy(), parameter.numpy()) or not parameter.size


class Twin(torch.nn.Parameter):
    """PyTorch's side of a parameter. Setting its `data` changes plait's side at once."""

    sharing: "Sharing | None" = None

    @property
    def data(self) -> torch.Tensor:
        return torch.Tensor.data.__get__(_up_to_date(self))

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        torch.Tensor.data.__set__(self, value)
        if self.sharing is not None:
            self.sharing.follow_torch(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.nn.Parameter(self.data, self.requires_grad).__reduce_ex__(protocol)


class Holder(torch.nn.Module):
    """A parameter that is assigned to it takes the place of the twin that it had.

    `functional_call` goes round this method, which is how weights that it lends are told apart.
    """

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        sharing = getattr(self._parameters.get(name), "sharing", None)
        super().register_parameter(name, param)
        if sharing is not None and param is not None:
            sharing.add(param)

    # PyTorch's ways to a parameter go through these two, and so never show outdated weights.

    def __getattr__(self, name: str) -> Any:
        return _up_to_date(super().__getattr__(name))

    def named_modules(self, *arguments: Any, **keywords: Any) -> Any:
        for parameter in self._parameters.values():
            _up_to_date(parameter)
        return super().named_modules(*arguments, **keywords)


def _up_to_date(value: Any) -> Any:
    if isinstance(value, Twin) and value.sharing is not None:
        value.sharing.follow_plait()
    return value


class Sharing:
    """One parameter of plait's, PyTorch's view of its weights, and the twins on that view."""

    def __init__(self, ours: Parameter, name: str) -> None:
        self.ours, self._name = ours, name
        self._twins: WeakValueDictionary[int, Twin] = WeakValueDictionary()
        self._view: torch.Tensor = None
        self._requires_grad = ours.requires_grad  # What the two sides last agreed on.
        # PyTorch's steps write in place, as hogwild ones do, so `state_dict` must make copies.
        ours._hogwild = True
        self.follow_plait()

    @classmethod
    def of(cls, ours: Parameter, name: str) -> "Sharing":
        return _sharings.get(id(ours)) or _sharings.setdefault(id(ours), cls(ours, name))

    def twin(self) -> torch.nn.Parameter:
        """The one that all wrappers share, so that an optimizer sees the parameter once."""
        self.follow_plait()
        if twins := self._twins_on_view():
            self.reconnect(twins[0])
            return twins[0]
        self._requires_grad = self.ours.requires_grad
        with torch.inference_mode(False):
            self.add(twin := torch.nn.Parameter(self._view, self._requires_grad))
        return twin

    def add(self, theirs: torch.nn.Parameter) -> None:
        """Make a twin of it, whose values replace the weights. Another's twin stays theirs."""
        if type(theirs) in (torch.nn.Parameter, Twin) and not getattr(theirs, "sharing", None):
            theirs.__class__, theirs.sharing = Twin, self
            self._twins[id(theirs)] = theirs
            self.follow_torch(theirs)

    def reconnect(self, twin: Twin) -> None:
        """Follow whichever side has replaced its weights, or been frozen or unfrozen."""
        self.follow_torch(twin)
        if twin.dtype != torch.float32 or not twin.is_cpu:
            raise TypeError(
                f"[wrap] expected {self._name} to stay float32 on the CPU, got {twin.dtype} "
                f"on {twin.device}; leave the wrapped module out of calls such as to()"
            )
        self.follow_plait()
        if not self._requires_grad == self.ours.requires_grad == twin.requires_grad:
            self.ours.requires_grad = self._requires_grad = not self._requires_grad
            for one in self._twins.values():
                one.requires_grad = self._requires_grad

    def follow_torch(self, twin: Twin) -> None:
        """Take the values of a twin that has left the view, unless the next call must refuse them.

        They go into new memory, since the user may have kept the old `data` to put it back.
        """
        fits = twin.dtype == torch.float32 and twin.is_cpu and twin.shape == self.ours.shape
        if fits and not twin.is_set_to(self._view):
            self.ours.assign(to_numpy(twin))
            self._share([twin, *self._twins_on_view()])

    def follow_plait(self) -> None:
        if self._view is not None and self.ours.numpy().ctypes.data == self._view.data_ptr():
            return
        if not is_plain_memory(self.ours):
            raise TypeError(f"[wrap] expected {self._name} to be float32 in the CPU's memory")
        # A new copy, since earlier results of `numpy` and `state_dict` must not change.
        self.ours.assign(self.ours.numpy())
        self._share(self._twins_on_view())

    def _twins_on_view(self) -> list[Twin]:
        return [twin for twin in self._twins.values() if twin.data_ptr() == self._view.data_ptr()]

    def _share(self, twins: list[Twin]) -> None:
        # A tensor that is made in inference mode could never be trained again.
        with torch.inference_mode(False):
            # While this view exists, plait keeps no packed copy that could fall out of date.
            self._view = torch.from_dlpack(self.ours.numpy())
            for twin in twins:
                torch.Tensor.data.__set__(twin, self._view)


class _Link:
    """The place in a wrapper that stands for a parameter of plait's. Pickles hold this name."""

    def __init__(self, name: str, ours: Parameter, holder: dict[str, Any], key: str) -> None:
        self.ours, self._name, self._holder, self._key = ours, name, holder, key
        holder[key] = Sharing.of(ours, name).twin()

    @property
    def theirs(self) -> torch.Tensor:
        if self._holder.get(self._key) is None:
            raise TypeError(
                f"[wrap] expected {self._name} to stay a parameter; to run with weights that are "
                "computed from it, use torch.func.functional_call"
            )
        return self._holder[self._key]

    def restore(self) -> None:
        """After it has been copied or unpickled."""
        Sharing.of(self.ours, self._name).add(self.theirs)

    def reconnect(self) -> bool:
        """False if the place holds a tensor that is only lent to it."""
        theirs = self.theirs
        if theirs.shape != self.ours.shape:
            raise ValueError(
                f"[wrap] expected {self._name} to keep the shape {self.ours.shape}, "
                f"got {tuple(theirs.shape)}"
            )
        if (sharing := getattr(theirs, "sharing", None)) is not None:
            sharing.reconnect(theirs)
        return sharing is not None and sharing.ours is self.ours


@contextlib.contextmanager
def borrowing(lent: Mapping[Parameter, torch.Tensor]) -> Iterator[None]:
    """The parameters have these values for a while. A graph that uses them meanwhile keeps them."""
    own = [(ours, ours.numpy(), ours.requires_grad) for ours in lent]
    try:
        for ours, theirs in lent.items():
            ours.assign(to_numpy(theirs))
            ours.requires_grad = theirs.requires_grad
        yield
    finally:
        for ours, weights, requires_grad in own:
            ours.assign(weights)
            ours.requires_grad = requires_grad
            if (sharing := _sharings.get(id(ours))) is not None:
                sharing.follow_plait()  # PyTorch may step before the next call.
