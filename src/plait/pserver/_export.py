"""Exporting tables to a safetensors file, a piece at a time.

A dense table is one array under its own name. A sparse table is two: `NAME.ids`, and `NAME.rows`
in the same order. The metadata has each table's declaration.
"""

import functools
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from plait._base import Array, describe
from plait.io.internal import write_in_pieces
from plait.pserver._client import importing
from plait.pserver._client.client import Client, connect
from plait.pserver._client.snapshots import Snapshot, declared, with_snapshot
from plait.pserver._keys import PathLike
from plait.pserver._server.checkpoint import Checkpoint, CheckpointFolder
from plait.pserver._server.restoring import OpenCheckpoint
from plait.pserver._spec import Spec


def export(
    source: Client | str | Iterable[str] | os.PathLike[str],
    path: PathLike,
    tables: str | Iterable[str] | None = None,
    *,
    key: PathLike | None = None,
    timeout: float = 60.0,
) -> dict[str, int]:
    """Write one moment's weights of tables to a safetensors file, and give each one's rows.

    Args:
        source: A client, the addresses of running servers, a `checkpoint_dir`, whose newest
            checkpoint is read, or one checkpoint's folder in it.
        path: The file, which appears only once it is whole. `Client.load` imports it.
        tables: Their names. By default, all.
        key: The servers' key file, with addresses.
        timeout: As for `connect`, with addresses.
    """
    if not Path(path).absolute().parent.is_dir():
        raise FileNotFoundError(f"[export] expected a file in a folder that exists, got {path}")
    names = None if tables is None else [tables] if isinstance(tables, str) else list(tables)
    write = functools.partial(_write, path=path, names=names)
    if isinstance(source, Client):
        if names is not None:
            _chosen(declared(source), names)  # The error lists the tables that there are.
        return with_snapshot(source, names, write)
    if isinstance(source, os.PathLike) or (isinstance(source, str) and _is_path(source)):
        with OpenCheckpoint(_find_checkpoint(Path(source))) as checkpoint:
            return write(checkpoint)
    with connect(source, None, key=key, timeout=timeout) as client:
        return export(client, path, names)


def _write(
    source: Snapshot | OpenCheckpoint, path: PathLike, names: list[str] | None
) -> dict[str, int]:
    specs = _chosen({n: spec for n, spec in source.specs.items() if not spec.is_counter}, names)
    counts = {spec.name: source.count(spec) for spec in specs}
    arrays: dict[str, Array] = {}
    pieces: dict[str, Iterable[Array]] = {}

    def add(name: str, shape: tuple[int, ...], dtype: type, given: Iterable[Array]) -> None:
        if name in arrays:
            raise ValueError(
                f"[export] expected one array named {name!r}, but two tables need that name; "
                "export them to separate files"
            )
        arrays[name], pieces[name] = np.broadcast_to(np.zeros((), dtype), shape), given

    for spec in specs:
        name, count = spec.name, counts[spec.name]
        if spec.sparse:
            add(name + importing.IDS_SUFFIX, (count,), np.int64, source.pieces(spec, ids_only=True))
            add(name + importing.ROWS_SUFFIX, (count, spec.width), np.float32, source.pieces(spec))
        else:
            add(name, spec.shape, np.float32, source.pieces(spec))
    about = {"version": importing.FORMAT_VERSION, "tables": [spec.to_json() for spec in specs]}
    write_in_pieces(path, arrays, pieces.__getitem__, {importing.METADATA_KEY: json.dumps(about)})
    return counts


def _is_path(source: str) -> bool:
    """An address has a colon and no slash."""
    return os.path.exists(source) or os.sep in source or ":" not in source


def _find_checkpoint(path: Path) -> Checkpoint:
    if not path.is_dir():
        raise FileNotFoundError(
            f"[export] expected a folder of checkpoints, or addresses as host:port, got {path}"
        )
    path = path.resolve()
    if (path / "shard-0.npz").exists():
        found: Checkpoint | None = CheckpointFolder(path.parent).named(path.name)
    else:
        found = CheckpointFolder(path).latest()
    if found is None or not found.finished():
        raise FileNotFoundError(f"[export] expected a finished checkpoint in {path}, got none")
    return found


def _chosen(specs: Mapping[str, Spec], names: list[str] | None) -> list[Spec]:
    names = list(specs) if names is None else names
    for name in names:
        if not isinstance(name, str) or name not in specs:
            known = ", ".join(map(repr, specs)) or "none"
            raise ValueError(
                f"[export] expected the name of a table ({known}), got {describe(name)}"
            )
    if not names:
        raise ValueError("[export] expected at least one table, got none")
    return [specs[name] for name in dict.fromkeys(names)]
