from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from plait import _core
from plait._base import Array, as_array
from plait.engine import Parameter, tensor
from plait.engine.internal import check_state, state_arrays


class Module:
    """Anything made of parameters. A subclass sets attributes, and needs no `super().__init__()`.

    Parameters are found in its attributes, and in the modules, lists, tuples and dicts there.
    """

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Each parameter once, under the first dotted path that leads to it."""
        return [(path[1:], value) for path, value in _walk(self) if isinstance(value, Parameter)]

    def parameters(self) -> list[Parameter]:
        """Each parameter once, for an optimizer."""
        return [parameter for _, parameter in self.named_parameters()]

    def state_dict(self) -> dict[str, Array]:
        """The weights by name, frozen ones too, read-only, all from between the same two steps."""
        named = self._by_name()
        state = dict(zip(named, _core.read_together(list(named.values())), strict=True))
        return state | {name: getattr(*place)._read() for name, place in _frozen(self).items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace all the weights at once, or raise and replace none."""
        named, frozen, arrays = self._by_name(), _frozen(self), state_arrays(state)
        wanted = named | {name: getattr(*place) for name, place in frozen.items()}
        check_state(wanted, arrays, "the state")
        constants = {name: tensor(arrays[name], np.float32) for name in frozen}
        weights = [as_array("load", arrays[name], np.float32) for name in named]
        _core.assign(list(named.values()), weights)
        for name, (module, attribute) in frozen.items():
            setattr(module, attribute, constants[name])

    def _frozen_attributes(self) -> list[str]:
        """Those that hold weights as constants, which are saved but not trained."""
        return []

    def _by_name(self) -> dict[str, Parameter]:
        named: dict[str, Parameter] = {}
        for name, parameter in self.named_parameters():
            if named.setdefault(name, parameter) is not parameter:
                raise ValueError(f"[Module] expected distinct names, got two parameters at {name}")
        return named

    def __repr__(self) -> str:
        count = sum(parameter.size for parameter in self.parameters())
        return f"<{type(self).__name__} with {count:,} weights>"


_HOLDERS = (Parameter, Module, list, tuple, dict)


def _walk(root: Module) -> Iterator[tuple[str, object]]:
    """Each holder once, depth first, with a path that has a dot before each name."""
    seen = set()
    stack: list[tuple[str, object]] = [("", root)]
    while stack:
        path, value = stack.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield path, value
        members = [(f"{path}.{key}", v) for key, v in _members(value) if isinstance(v, _HOLDERS)]
        stack.extend(reversed(members))


def _frozen(root: Module) -> dict[str, tuple[Module, str]]:
    return {
        f"{path}.{attribute}"[1:]: (module, attribute)
        for path, module in _walk(root)
        if isinstance(module, Module)
        for attribute in module._frozen_attributes()
    }


def _members(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, Module):
        return vars(value).items()
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple) else ()
