"""A folder's safetensors files, and how their arrays become a model's parameters."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plait._base import Array
from plait.io.internal import ArrayFile, open_arrays
from plait.pretrained._hub.folder import Config, is_inside

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class Stored(NamedTuple):
    """Where a checkpoint has one of our parameters."""

    names: list[str]  # The arrays, which lie side by side in ours.
    transposed: bool = False  # PyTorch's matrices have their outputs first.
    widths: tuple[int, ...] = ()  # The outputs of each array, if there are several.

    def split(self, values: Array) -> dict[str, Array]:
        parts = np.split(values, np.cumsum(self.widths[:-1], dtype=int), -1)
        return {n: p.T if self.transposed else p for n, p in zip(self.names, parts, strict=True)}


class Checkpoint:
    """The arrays of a folder, with or without the prefix that a model with a head gives them."""

    def __init__(self, folder: Path, places: dict[str, ArrayFile]) -> None:
        self._folder = folder
        self._places = {plain_name(name): (file, name) for name, file in places.items()}

    def __contains__(self, name: str) -> bool:
        return plain_name(name) in self._places

    def _find(self, name: str) -> tuple[ArrayFile, str]:
        if name not in self:
            raise ValueError(
                f"[pretrained] expected the weights {plain_name(name)}, as config.json implies, "
                f"in {self._folder}"
            )
        return self._places[plain_name(name)]

    def tie(self, table: Stored, head: Stored) -> bool:
        """Make one array serve as both, unless the files hold two that differ."""
        names = [plain_name(stored.names[0]) for stored in (table, head)]
        places = [self._places[name] for name in names if name in self._places]
        if len(places) < 2:
            self._places |= {name: place for name in names for place in places}
            return True
        pieces = (file.read_in_pieces(name, 2**18) for file, name in places)
        return all(map(np.array_equal, *pieces))

    def read(self, stored: Stored, shape: tuple[int, ...]) -> Array:
        """The parameter's values, which must have that shape."""
        parts = []
        for name, width in zip(stored.names, stored.widths or shape[-1:], strict=True):
            file, name = self._find(name)
            found, wanted = (
                file.arrays[name],
                (*shape[:-1], width)[:: -1 if stored.transposed else 1],
            )
            if found.shape != wanted or found.dtype.kind != "f":
                raise ValueError(
                    f"[pretrained] expected {name} to be floats of shape {wanted}, as config.json "
                    f"implies, got {found.dtype_name} of shape {found.shape} in {file.path}"
                )
            file.read_into(name, part := np.empty(wanted, np.float32))
            parts.append(part)
        values = np.concatenate(parts, 0 if stored.transposed else -1) if parts[1:] else parts[0]
        return values.T if stored.transposed else values


def plain_name(name: str) -> str:
    """The first BERTs had other names for their norms' weights."""
    name = re.sub(r"^(bert|distilbert|roberta|mpnet|model|transformer(?!\.layer))\.", "", name)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace(".beta", ".bias")


def shard_names(folder: Path) -> list[str]:
    """The files that the index lists. Any others may be left from an earlier save."""
    listed = Config(folder / INDEX).section("weight_map")
    for name in listed.values:
        listed.get(name, ..., "a file in the model's folder", is_inside)
    return sorted(set(listed.values.values()))


@contextlib.contextmanager
def open_checkpoint(folder: Path) -> Iterator[Checkpoint]:
    names = [WHOLE] if (folder / WHOLE).is_file() else shard_names(folder)
    if not names:
        raise FileNotFoundError(
            f"[pretrained] expected a {WHOLE}, or shards with a {INDEX}, in {folder}; plait reads "
            "no other weights, since a pickle such as pytorch_model.bin can run code"
        )
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise FileNotFoundError(f"[pretrained] expected {missing[0]} in {folder}, as {INDEX} says")
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(open_arrays(folder / name)) for name in names]
        yield Checkpoint(folder, {name: file for file in files for name in file.arrays})
