"""`save` and `load`: parameters and builders, with what is needed to make them again."""

import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from plait._base import describe
from plait.dynet._builders.lstm import VanillaLSTMBuilder
from plait.dynet._expressions.errors import ModelError
from plait.dynet._files.meta_files import pickled, unpickled
from plait.dynet._files.text_files import (
    FileName,
    file_name_of,
    old_format_error,
    read_records,
    write_records,
)
from plait.dynet._model.collection import ParameterCollection, expect_collection
from plait.dynet._model.parameters import ParameterBase, fill
from plait.io.internal import replacing


def _norms_prefix(key: str) -> str:
    """The key of a builder's layer norms. It is outside the builder's, so DyNet ignores it."""
    return key.removesuffix("/") + ".norms/"


def _norms_of(thing: object) -> list[ParameterBase]:
    """An LSTM's layer norms, which belong to the parent of its collection."""
    return list(thing._norms()) if isinstance(thing, VanillaLSTMBuilder) else []


def _keys(objects: list[Any]) -> list[str]:
    """A key for each object: its name, unless that would also match another object's entries."""
    for thing in objects:
        if not isinstance(thing, ParameterBase) and not hasattr(thing, "spec"):
            raise AttributeError(
                "[save] expected parameters, or objects with spec, from_spec and "
                f"param_collection, got {describe(thing)}"
            )
    names = [
        file_name_of(
            (thing if isinstance(thing, ParameterBase) else thing.param_collection()).name()
        )
        for thing in objects
    ]
    prefixes = [name for name in names if name.endswith("/")]
    nested = any(name.startswith(p) and name != p for p in prefixes for name in names)
    if not nested and len(set(names)) == len(names):
        return names
    return [f"/saved-{number}{name}" for number, name in enumerate(names)]


def save(basename: FileName, objects: Iterable[Any]) -> None:
    """Write `basename.data` and `basename.meta`.

    An object is a parameter, a table, or anything with `spec`, `from_spec` and `param_collection`.
    """
    base, objects = os.fsdecode(basename), list(objects)
    meta, records = b"", []
    for thing, key in zip(objects, _keys(objects), strict=True):
        if isinstance(thing, ParameterBase):
            meta += pickled(("LookupParameters" if thing._is_table else "Parameters", key))
            records.append(thing._record(key))
            continue
        meta += pickled((type(thing), thing.spec, key))
        records += thing.param_collection()._records(key)
        for number, norm in enumerate(_norms_of(thing)):
            records.append(norm._record(f"{_norms_prefix(key)}_{number}"))
    try:
        unpickled(meta, f"{base}.meta")
    except ModelError as error:
        warnings.warn(f"[save] the model is saved, but loading it will say: {error}", stacklevel=2)
    with replacing(f"{base}.meta") as file:
        file.write(meta)
        write_records(f"{base}.data", records)


def load_generator(
    basename: FileName, params: ParameterCollection, *, trusted: bool = False
) -> Iterator[Any]:
    """As `load`, one object at a time."""
    expect_collection("load", params)
    meta, data = (f"{os.fsdecode(basename)}.{suffix}" for suffix in ("meta", "data"))
    if not os.path.exists(meta) and os.path.exists(old := f"{os.fsdecode(basename)}.pym"):
        raise old_format_error(old)
    for description in unpickled(Path(meta).read_bytes(), meta, trusted):
        match description:
            case ("Parameters", str(key)):
                yield params.load_param(data, key)
            case ("LookupParameters", str(key)):
                yield params.load_lookup_param(data, key)
            case (type() as kind, spec, str(key)) if hasattr(kind, "from_spec"):
                yield _rebuild(kind, spec, key, data, params)
            case _:
                raise ModelError(
                    f"[load] expected a saved object in {meta}, got {describe(description)}"
                )


def _rebuild(kind: Any, spec: Any, key: str, data: str, params: ParameterCollection) -> Any:
    rebuilt = kind.from_spec(spec, params)
    rebuilt.param_collection().populate(data, key)
    if norms := _norms_of(rebuilt):
        records = list(read_records(data, lambda name: name.startswith(_norms_prefix(key))))
        if not records:
            warnings.warn(f"[load] {data} lacks the layer norms of {key}", stacklevel=4)
        elif len(records) != len(norms):
            raise ModelError(f"[load] expected {len(norms)} norms for {key}, got {len(records)}")
        else:
            fill(norms, records)
    return rebuilt


def load(basename: FileName, params: ParameterCollection, *, trusted: bool = False) -> list[Any]:
    """Make again, in `params`, the objects that `save` wrote.

    A spec may hold plain values and plain objects, of classes that are imported already. Nothing
    is called but each saved object's `from_spec`. With `trusted`, the file is an ordinary pickle:
    it can hold anything, and can run any code.
    """
    return list(load_generator(basename, params, trusted=trusted))
