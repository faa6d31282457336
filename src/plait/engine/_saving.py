"""`save` and `load`, for anything that can list its arrays by name."""

import os
from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np

from plait._base import Array, describe
from plait.engine._parameter import Parameter


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> dict[str, Array]: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


Saveable: TypeAlias = Stateful | Mapping[str, Stateful | Parameter]


def save(what: Saveable, path: str | os.PathLike[str]) -> None:
    """Write a module, an optimizer, or a dict of them and of parameters, as one safetensors file.

    The write is atomic: whatever goes wrong, `path` is the old file or the whole new one.
    """
    from plait.io import write_arrays

    arrays = _flatten("save", _parts("save", what))
    write_arrays(_checked_path("save", path), arrays)


def load(into: Saveable, path: str | os.PathLike[str]) -> None:
    """Fill `into` from a file that `save` wrote. If anything does not fit, nothing changes.

    A dict may ask for only some of the entries that were saved.
    """
    from plait.io import read_arrays

    parts, path = _parts("load", into), _checked_path("load", path)
    before = _flatten("load", parts)
    stored, _ = read_arrays(path)
    prefixes = tuple(prefix for prefix, part in parts.items() if isinstance(part, Stateful))
    stored = {name: a for name, a in stored.items() if name in before or name.startswith(prefixes)}
    check_state(before, stored, path)
    try:
        _fill(parts, stored)
    except BaseException:  # A part has refused its values, after others had taken theirs.
        _fill(parts, before)
        raise


def state_arrays(state: object) -> dict[str, Array]:
    if not isinstance(state, Mapping):
        raise TypeError(f"[load] expected a dict of arrays by name, got {describe(state)}")
    return {str(name): np.asarray(value) for name, value in state.items()}


def check_state(wanted: Mapping[str, Any], given: Mapping[str, Array], source: str) -> None:
    """Raise unless `given` has just the names and shapes of `wanted`."""
    missing, extra = wanted.keys() - given.keys(), given.keys() - wanted.keys()
    if missing or extra:
        faults = [
            f"{fault} {', '.join(sorted(names)[:5])}{', ...' if len(names) > 5 else ''}"
            for fault, names in [("lacks", missing), ("also has", extra)]
            if names
        ]
        raise ValueError(
            f"[load] expected {len(wanted)} arrays, but {source} {' and '.join(faults)}"
        )
    for name, array in given.items():
        if array.shape != wanted[name].shape or array.dtype.kind not in "biuf":
            raise ValueError(
                f"[load] expected {name} to be real numbers of shape {wanted[name].shape}, "
                f"got {array.dtype} of shape {array.shape} in {source}"
            )


def _checked_path(owner: str, path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"[{owner}] expected a path, got {describe(path)}")
    return os.fsdecode(path)


def _parts(owner: str, what: object) -> dict[str, Stateful | Parameter]:
    """By a parameter's name, or by the prefix of a stateful object's names."""
    if isinstance(what, Stateful):
        return {"": what}
    if not isinstance(what, Mapping):
        raise TypeError(
            f"[{owner}] expected a module, an optimizer or a dict, got {describe(what)}"
        )
    for name, part in what.items():
        if not isinstance(part, Stateful | Parameter):
            raise TypeError(
                f"[{owner}] expected {name!r} to be a module, an optimizer or a parameter, "
                f"got {describe(part)}"
            )
    return {f"{name}{'' if isinstance(p, Parameter) else '.'}": p for name, p in what.items()}


def _flatten(owner: str, parts: dict[str, Stateful | Parameter]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for prefix, part in parts.items():
        state = {"": part.numpy()} if isinstance(part, Parameter) else part.state_dict()
        for name, array in state.items():
            if arrays.setdefault(prefix + name, array) is not array:
                raise ValueError(f"[{owner}] expected distinct names, got {prefix + name} twice")
    return arrays


def _fill(parts: dict[str, Stateful | Parameter], arrays: Mapping[str, Array]) -> None:
    for prefix, part in parts.items():
        if isinstance(part, Parameter):
            part.assign(arrays[prefix])
        else:
            part.load_state_dict({name: arrays[prefix + name] for name in part.state_dict()})
