"""`save` and `load`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from plait._base import Array, between_commits, describe
from plait.engine import Parameter
from plait.engine.internal import unwrapped
from plait.io import write_arrays
from plait.io.internal import open_arrays
from plait.saving._generators import as_generator
from plait.saving._loading import LoadReport, load_parts
from plait.saving._narrow import check_version, stored_arrays, version_metadata
from plait.saving._parts import Checkpointed, Stateful, inventory_of, plannable, prefix_of
from plait.saving._plain_values import Encoder, check_values_version
from plait.saving._sources import Notes, Source

Saveable: TypeAlias = Stateful | Mapping[str, Any]


def save(what: Saveable, path: str | os.PathLike[str]) -> None:
    """Write a module, an optimizer or a dict as one safetensors file.

    A dict may hold modules, optimizers, parameters, `plait.RandomState()`, Python's and NumPy's
    random generators, and plain values such as an epoch, a vocabulary or a list of NumPy arrays.
    The weights and the optimizers' states are all from between the same two steps.
    The write is atomic: whatever goes wrong, `path` is the old file or the whole new one.

    An object of your own can be an entry too, if it has `state_dict()` and
    `load_state_dict(state)`. It is read just after the others, and its arrays must have the saved
    shapes when it is loaded. So save what grows, such as a history of losses, as a plain value. A
    subclass of a container, such as `Counter`, comes back as its base type.

    It needs extra memory only for a copy of the plain values, of an optimizer's state, and of a
    `hogwild` optimizer's weights.
    """
    parts, path = _unwrapped(_parts("save", what)), _checked_path("save", path)
    _refuse_pretrained_folder(Path(path))
    modules = {
        key: inventory_of({key: part}, {key: part})
        for key, part in plannable(parts).items()
        if part._only_weights
    }
    ours = {key: part for key, part in parts.items() if isinstance(part, Checkpointed | Parameter)}
    encoder = Encoder()

    def read(key: str) -> dict[str, Array]:
        if key in modules:
            return modules[key].read_parameters()
        return _arrays_of(key, parts[key], encoder)

    # Steps wait while our own objects are read. Other objects' methods might wait for a step.
    states = between_commits(lambda: {key: read(key) for key in ours})
    tables = inventory_of({key: parts[key] for key in modules}, plannable(parts)).read_tables()
    arrays: dict[str, Array] = {}
    for found in [*(states[key] if key in ours else read(key) for key in parts), tables]:
        for name, array in found.items():
            if arrays.setdefault(name, array) is not array:
                raise ValueError(f"[save] expected distinct names, got {name} twice")
    versions = version_metadata(arrays) | encoder.metadata
    write_arrays(path, arrays, _notes(parts).to_metadata() | versions)


def load(into: Saveable, path: str | os.PathLike[str], *, strict: bool = True) -> LoadReport:
    """Fill `into` from a safetensors file. If this raises, nothing has changed.

    A module gets only its weights. An optimizer that is loaded with it resumes its run, so its
    parameters are frozen or unfrozen as they were then.

    A dict may ask for only some of the entries that were saved, and the others are not read. Its
    plain values and arrays are replaced, in the dict itself, by the saved ones. Its random
    generators go on from their saved states.

    Tied weights load from a file that has them under any of their names. Loading needs memory for
    one copy of what it loads.

    Args:
        strict: `False` loads the weights that fit, and reports the others instead of raising.
    """
    parts, path = _parts("load", into), _checked_path("load", path)
    with open_arrays(path) as file:
        check_version(file)
        check_values_version(file)
        return load_parts(parts, plannable(_unwrapped(parts)), Source.of_file(file), strict)


def _checked_path(owner: str, path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"[{owner}] expected a path, got {describe(path)}")
    return os.fsdecode(path)


def _refuse_pretrained_folder(path: Path) -> None:
    """`transformers` would find none of its names in the file, and go on with random weights."""
    config = path.parent / "config.json"
    is_its_name = re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", path.name)
    if is_its_name and config.is_file() and b'"model_type"' in config.read_bytes():
        raise ValueError(
            f"[save] expected another name than {path}, where transformers reads its own weights; "
            "plait.pretrained.save(model, folder) writes those"
        )


def _parts(owner: str, what: object) -> dict[str, Any]:
    if isinstance(unwrapped(what), Stateful):
        return {"": what}
    if not isinstance(what, Mapping):
        raise TypeError(
            f"[{owner}] expected a module, an optimizer or a dict, got {describe(what)}"
        )
    if isinstance(what, dict) and all(isinstance(key, str) for key in what):
        return what if owner == "load" else dict(what)  # `load` puts plain values into it.
    parts = {str(key): part for key, part in what.items()}
    if owner == "load" and not all(map(_is_loaded_in_place, parts.values())):
        raise TypeError(
            f"[load] expected a dict with string keys to put values in, got {describe(what)}"
        )
    if len(parts) < len(what):
        raise ValueError(f"[{owner}] expected keys that differ as text, got {list(what)}")
    return parts


def _unwrapped(parts: dict[str, Any]) -> dict[str, Any]:
    return {key: unwrapped(part) for key, part in parts.items()}


def _is_loaded_in_place(part: object) -> bool:
    return isinstance(unwrapped(part), Stateful | Parameter) or as_generator(part) is not None


def _arrays_of(key: str, part: object, encoder: Encoder) -> dict[str, Array]:
    if isinstance(part, Parameter):
        return stored_arrays({key: part})
    if isinstance(part, Stateful):
        return {prefix_of(key) + name: array for name, array in part.state_dict().items()}
    if generator := as_generator(part):
        return {key: encoder.encode(key, generator.state())}
    return {key: part if isinstance(part, np.ndarray) else encoder.encode(key, part)}


def _notes(parts: Mapping[str, Any]) -> Notes:
    inventory = inventory_of(parts, plannable(parts))
    name_of = {parameter: name for name, parameter in reversed(inventory.parameters.items())}
    notes = Notes(aliases=inventory.aliases)
    notes.frozen = [name for name, p in inventory.parameters.items() if not p.requires_grad]
    for key, part in parts.items():
        if isinstance(part, Checkpointed) and (trained := part._trained_parameters()):
            notes.trained[key] = [name_of.get(parameter) for parameter in trained]
        elif not isinstance(part, Stateful | Parameter | np.ndarray):
            notes.values.append(key)
    return notes
