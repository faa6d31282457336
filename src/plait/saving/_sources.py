"""Where a load gets its arrays: from a file, or from a dict in memory."""

import dataclasses
import json
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, Self, cast

import numpy as np

from plait import _core
from plait._base import Array, describe
from plait.engine import Tensor
from plait.io.internal import ArrayFile

_NOTES_KEY = "plait_contents"
# Marks a module in the `_metadata` of PyTorch's state_dict whose weights are laid out as plait's.
PLAIT_LAYOUT = "plait_layout"


@dataclasses.dataclass
class Notes:
    """What `save` records about a file's arrays, in its metadata.

    Attributes:
        aliases: As in `Inventory`.
        frozen: The names of the frozen parameters.
        trained: By an optimizer's key, the names of its parameters; None for one not in the file.
        values: The names of the arrays that hold plain values.
    """

    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    frozen: list[str] = dataclasses.field(default_factory=list)
    trained: dict[str, list[str | None]] = dataclasses.field(default_factory=dict)
    values: list[str] = dataclasses.field(default_factory=list)

    def to_metadata(self) -> dict[str, str]:
        return {_NOTES_KEY: json.dumps(vars(self), sort_keys=True)}

    @classmethod
    def of(cls, file: ArrayFile) -> Self:
        try:
            return cls(**json.loads(file.metadata.get(_NOTES_KEY, "{}")))
        except (ValueError, TypeError):
            raise ValueError(
                f"[load] expected {_NOTES_KEY} as `save` writes it, got other text in {file.path}"
            ) from None


@dataclasses.dataclass
class Source:
    """Named arrays that are read only when asked for.

    Attributes:
        origin: What to call it in an error.
        arrays: By name, something with the array's `shape` and `dtype`.
        key: The entry of a saved dict that these arrays belong to, or "".
        from_pytorch: The names of the arrays that PyTorch's layers may have laid out.
        is_foreign: Whether they come from a file that plait did not write.
    """

    origin: str
    arrays: Mapping[str, Any]
    read_into: Callable[[str, Array], None]
    notes: Notes = dataclasses.field(default_factory=Notes)
    key: str = ""
    from_pytorch: Container[str] = ()
    is_foreign: bool = False

    @classmethod
    def of_file(cls, file: ArrayFile) -> Self:
        theirs = file.arrays if file.metadata.get("format") == "pt" else ()
        notes, is_foreign = Notes.of(file), not file.is_plaits
        return cls(file.path, file.arrays, file.read_into, notes, "", theirs, is_foreign)

    @classmethod
    def of_state(cls, state: object) -> Self:
        if not isinstance(state, Mapping):
            raise TypeError(f"[load] expected a dict of arrays by name, got {describe(state)}")
        arrays = {str(name): np.asarray(value) for name, value in state.items()}
        ours = prefixes_in_plait_layout(state)
        theirs = {
            str(name)
            for name, value in state.items()
            if hasattr(value, "__torch_function__") and not str(name).startswith(ours)
        }

        def read_into(name: str, target: Array) -> None:
            np.copyto(target, arrays[name])

        return cls("the state", arrays, read_into, from_pytorch=theirs)

    def within(self, key: str, names: Iterable[str]) -> "Source":
        """The arrays of one entry of a dict, without the entry's key in their names."""
        if not key:
            return self
        arrays = {name.removeprefix(f"{key}."): self.arrays[name] for name in names}

        def read_into(name: str, target: Array) -> None:
            self.read_into(f"{key}.{name}", target)

        origin = f"{key!r} in {self.origin}"
        return Source(origin, arrays, read_into, self.notes, key, is_foreign=self.is_foreign)

    def read(self, name: str) -> Array:
        array = np.empty(self.arrays[name].shape, self.arrays[name].dtype)
        self.read_into(name, array)
        return array

    def read_constant(self, name: str) -> Tensor:
        """A new float32 constant, read straight into its storage."""
        constant, elements = _core.empty(Tensor, self.arrays[name].shape)
        self.read_into(name, elements)
        return constant

    def check(self, shapes: Mapping[str, tuple[int, ...] | None], advice: str = "") -> None:
        """Raise unless it has just these names, with these shapes. None allows any shape."""
        missing, extra = shapes.keys() - self.arrays.keys(), self.arrays.keys() - shapes.keys()
        if missing or extra:
            faults = [
                f"{fault} {', '.join(sorted(names)[:5])}{', ...' if len(names) > 5 else ''}"
                for fault, names in [("lacks", missing), ("also has", extra)]
                if names
            ]
            raise ValueError(
                f"[load] expected {len(shapes)} arrays, but {self.origin} "
                f"{' and '.join(faults)}{advice}"
            )
        for name, shape in shapes.items():
            if shape is not None and not self.fits(name, shape):
                raise ValueError(
                    f"[load] expected {name} to be real numbers of shape {shape}, got "
                    f"{self.arrays[name].dtype} of shape {self.arrays[name].shape} in "
                    f"{self.origin}{advice}"
                )

    def fits(self, name: str, shape: tuple[int, ...]) -> bool:
        return self.arrays[name].shape == shape and self.arrays[name].dtype.kind in "biuf"


def with_layout_of(own: object, state: dict[str, Any]) -> dict[str, Any]:
    """`state`, with the marks that PyTorch's state_dict `own` has on its wrapped modules."""
    if not hasattr(own, "_metadata"):
        return state
    marked: Any = OrderedDict(state)
    marked._metadata = own._metadata
    return cast(dict[str, Any], marked)


def prefixes_in_plait_layout(state: object) -> tuple[str, ...]:
    """In PyTorch's state_dict, how the names that belong to wrapped modules start."""
    modules = getattr(state, "_metadata", {})
    return tuple(path and f"{path}." for path, notes in modules.items() if PLAIT_LAYOUT in notes)
