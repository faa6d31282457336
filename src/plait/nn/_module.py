from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from plait import _core
from plait.engine._arrays import Array, as_array
from plait.engine._parameter import Parameter
from plait.engine._saving import check_state, state_arrays


class Module:
    """Anything made of parameters. A subclass sets attributes, and needs no `super().__init__()`.

    Parameters are found in its attributes, and in the modules, lists, tuples and dicts there.
    """

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Each parameter once, under the first dotted path that leads to it."""
        found, seen = [], set()
        stack: list[tuple[str, object]] = [("", self)]
        while stack:
            path, value = stack.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Parameter):
                found.append((path[1:], value))
            members = [
                (f"{path}.{key}", v) for key, v in _members(value) if isinstance(v, _HOLDERS)
            ]
            stack.extend(reversed(members))
        return found

    def parameters(self) -> list[Parameter]:
        return [parameter for _, parameter in self.named_parameters()]

    def state_dict(self) -> dict[str, Array]:
        """The weights by name, read-only, all from between the same two steps."""
        named = self._by_name()
        return dict(zip(named, _core.read_together(list(named.values())), strict=True))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace all the weights at once, or raise and replace none."""
        named, arrays = self._by_name(), state_arrays(state)
        check_state(named, arrays, "the state")
        weights = [as_array("load", arrays[name], np.float32) for name in named]
        _core.assign(list(named.values()), weights)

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


def _members(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, Module):
        return vars(value).items()
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple) else ()
