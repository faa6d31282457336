"""Exporting tables to a safetensors file, a piece at a time.

A dense table is one array under its own name. A sparse table is two: `NAME.ids`, and `NAME.rows`
in the same order. The metadata has each table's declaration. The header must give the number of
rows, so the ids are listed first, into a temporary file.
"""

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np

from plait._base import Array, describe
from plait.io.internal import write_in_pieces
from plait.pserver._client import importing, listing
from plait.pserver._client.client import Client, connect
from plait.pserver._keys import PathLike
from plait.pserver._server.checkpoint import Checkpoint, CheckpointFolder
from plait.pserver._spec import Spec

# Each call gives a table's ids from the start, this many at a time.
_Ids: TypeAlias = Callable[[int], Iterator[Array]]


def export(
    source: Client | str | Iterable[str] | os.PathLike[str],
    path: PathLike,
    tables: str | Iterable[str] | None = None,
    *,
    key: PathLike | None = None,
    timeout: float = 60.0,
) -> dict[str, int]:
    """Write tables' weights to a safetensors file, and give the number of rows of each.

    Args:
        source: A client, the addresses of running servers, a `checkpoint_dir`, whose newest
            checkpoint is read, or one checkpoint's folder in it.
        path: The file, which appears only once it is whole. `Client.load` imports it.
        tables: Their names. By default, all.
        key: The servers' key file, with addresses.
        timeout: As for `connect`, with addresses.
    """
    with contextlib.ExitStack() as cleanup:
        reader: _FromServers | _FromCheckpoint
        if isinstance(source, Client):
            reader = _FromServers(source)
        elif isinstance(source, os.PathLike) or (isinstance(source, str) and _is_path(source)):
            reader = _FromCheckpoint(_find_checkpoint(Path(source)))
        else:
            client = connect(source, None, key=key, timeout=timeout)
            reader = _FromServers(cleanup.enter_context(client))
        specs = _chosen(reader.specs, tables)
        counts: dict[str, int] = {}
        arrays: dict[str, Array] = {}
        pieces: dict[str, Iterable[Array]] = {}

        def add(name: str, shape: tuple[int, ...], dtype: type, given: Iterable[Array]) -> None:
            if name in arrays:
                raise ValueError(
                    f"[export] expected one array named {name!r}, but two tables need that name; "
                    "export them to separate files"
                )
            arrays[name], pieces[name] = np.broadcast_to(np.zeros((), dtype), shape), given

        if not (folder := Path(path).absolute().parent).is_dir():
            raise FileNotFoundError(f"[export] expected a file in a folder that exists, got {path}")
        # Beside the file, since the usual folder for temporary files is often in memory.
        spool = cleanup.enter_context(tempfile.TemporaryFile(dir=folder))
        for spec in specs:
            if not spec.sparse:
                counts[spec.name] = spec.rows
                add(spec.name, spec.shape, np.float32, reader.dense(spec))
                continue
            start = spool.tell()
            spool.writelines(ids.tobytes() for ids in reader.ids(spec))
            count = counts[spec.name] = (spool.tell() - start) // 8
            ids = functools.partial(_spooled, spool, start, count)
            add(spec.name + importing.IDS_SUFFIX, (count,), np.int64, ids(1 << 18))
            rows = reader.rows(spec, ids)
            add(spec.name + importing.ROWS_SUFFIX, (count, spec.width), np.float32, rows)
        about = {"version": importing.FORMAT_VERSION, "tables": [spec.to_json() for spec in specs]}
        metadata = {importing.METADATA_KEY: json.dumps(about)}
        write_in_pieces(path, arrays, pieces.__getitem__, metadata)
    return counts


class _FromServers:
    def __init__(self, client: Client) -> None:
        self._client, self.specs = client, listing.declared(client)

    def dense(self, spec: Spec) -> Iterator[Array]:
        yield from self._pull(spec, [None])

    def ids(self, spec: Spec) -> Iterator[Array]:
        return listing.stored_ids(self._client._handle(spec))

    def rows(self, spec: Spec, ids: _Ids) -> Iterator[Array]:
        return self._pull(spec, ids(importing.rows_per_piece(self._client, spec)))

    def _pull(self, spec: Spec, wanted: Iterable[Array | None]) -> Iterator[Array]:
        table = self._client._handle(spec)
        return (self._client.exchange(pull={table: each})[table] for each in wanted)


class _FromCheckpoint:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self.specs = checkpoint, checkpoint.specs()

    def dense(self, spec: Spec) -> Iterator[Array]:
        return self._checkpoint.stream(spec)

    def ids(self, spec: Spec) -> Iterator[Array]:
        return self._checkpoint.stream(spec, ids_only=True)

    def rows(self, spec: Spec, ids: _Ids) -> Iterator[Array]:
        return self._checkpoint.stream(spec)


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


def _chosen(specs: Mapping[str, Spec], tables: str | Iterable[str] | None) -> list[Spec]:
    names = list(specs if tables is None else [tables] if isinstance(tables, str) else tables)
    for name in names:
        if not isinstance(name, str) or name not in specs:
            known = ", ".join(map(repr, specs)) or "none"
            raise ValueError(
                f"[export] expected the name of a table ({known}), got {describe(name)}"
            )
    if not names:
        raise ValueError("[export] expected at least one table, got none")
    return [specs[name] for name in dict.fromkeys(names)]


def _spooled(spool: IO[bytes], start: int, count: int, length: int) -> Iterator[Array]:
    for first in range(0, count, length):
        spool.seek(start + 8 * first)
        yield np.frombuffer(spool.read(8 * min(length, count - first)), np.int64)
