"""Importing tables from a safetensors file, a piece at a time. `_export.py` describes the file."""

import json
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from plait._base import Array, as_array
from plait.io.internal import ArrayFile, open_arrays
from plait.pserver._client.listing import declared
from plait.pserver._keys import PathLike
from plait.pserver._spec import Spec, owners

if TYPE_CHECKING:
    from plait.pserver._client.client import Client
    from plait.pserver._client.tables import DenseTable, SparseTable, Table

FORMAT_VERSION = 1
METADATA_KEY, IDS_SUFFIX, ROWS_SUFFIX = "plait_tables", ".ids", ".rows"
_PIECE_BYTES = 4 << 20


def rows_per_piece(client: "Client", spec: Spec) -> int:
    size = min(_PIECE_BYTES, client._membership.settings["max_frame"] - 8)
    return max(1, size // (4 * spec.width + 8))


def load_table(table: "Table", path: PathLike, name: str) -> None:
    with open_arrays(path) as file:
        _check(file, name, table._client, table._spec)
        _assign(file, name, table)


def load_tables(client: "Client", path: PathLike) -> dict[str, "DenseTable | SparseTable"]:
    with open_arrays(path) as file:
        specs, existing = _specs(file), declared(client)
        for spec in specs:
            _check(file, spec.name, client, existing.get(spec.name, spec))
        tables = {}
        for spec in specs:
            name, rule, settings = spec.name, spec.optimizer, spec.settings
            if name in existing:
                tables[name] = client.table(name)
            elif spec.sparse:
                tables[name] = client.sparse(
                    name,
                    spec.width,
                    rule,
                    init_scale=spec.init_scale,
                    seed=spec.seed,
                    max_rows=spec.max_rows,
                    **settings,
                )
            else:
                tables[name] = client.dense(name, file.read(name), rule, **settings)
                continue
            _assign(file, name, tables[name])
        return tables


def _specs(file: ArrayFile) -> list[Spec]:
    try:
        about = json.loads(file.metadata[METADATA_KEY])
        if (version := about["version"]) == FORMAT_VERSION:
            return [Spec(**entry) for entry in about["tables"]]
    except (LookupError, TypeError, json.JSONDecodeError):
        raise ValueError(
            f"[load] expected a file from plait.pserver.export, got {file.path}; "
            "for another file, declare a table and call table.load(path, name)"
        ) from None
    raise ValueError(
        f"[load] expected tables of format {FORMAT_VERSION}, got {version!r} in {file.path}; "
        "a newer plait wrote it"
    )


def _check(file: ArrayFile, name: str, client: "Client", spec: Spec) -> None:
    """Read the table through once, so that a damaged or unsuitable file changes nothing."""
    if client.rank is None:
        raise ValueError("[load] expected a trainer, got a client with rank=None")
    shards = client._shards
    counts = np.zeros(shards, np.int64)
    for ids, rows in _pieces(file, name, spec, rows_per_piece(client, spec)):
        if not np.isfinite(rows).all():
            raise ValueError(
                f"[load] expected finite float32 values for {name!r} in {file.path}, got NaN or "
                f"infinity in row {ids[~np.isfinite(rows).all(axis=1)][0]}"
            )
        if spec.max_rows is not None:
            counts += np.bincount(owners(ids, shards).astype(np.intp), minlength=shards)
    for shard, count in enumerate(counts):
        if (cap := spec.cap(shard, shards)) is not None and count > cap:
            share = f" on shard {shard}, whose share is {cap:,}" if shards > 1 else ""
            raise ValueError(
                f"[load] expected at most max_rows={spec.max_rows:,} rows for {spec.name!r}, got "
                f"{count:,}{share} in {file.path}; first declare the table with a larger max_rows"
            )


def _assign(file: ArrayFile, name: str, table: "Table") -> None:
    for ids, rows in _pieces(file, name, table._spec, rows_per_piece(table._client, table._spec)):
        table._assign_rows(ids, rows)


def _pieces(file: ArrayFile, name: str, spec: Spec, length: int) -> Iterator[tuple[Array, Array]]:
    has_ids = spec.sparse and {name + IDS_SUFFIX, name + ROWS_SUFFIX} <= file.arrays.keys()
    rows_name = name + ROWS_SUFFIX if has_ids else name
    if rows_name not in file.arrays:
        names = ", ".join(list(file.arrays)[:20]) or "nothing"
        raise ValueError(
            f"[load] expected {name!r} in {file.path}, which has {names}; name= chooses another"
        )
    shape = file.arrays[rows_name].shape
    count = math.prod(shape[:1])
    if shape != (expected := (count, spec.width) if spec.sparse else spec.shape):
        raise ValueError(f"[load] expected {rows_name!r} of shape {expected}, got {shape}")
    if file.arrays[rows_name].dtype.kind not in "fiu":
        raise ValueError(f"[load] expected real numbers in {rows_name!r} in {file.path}")
    if file.arrays[rows_name].dtype == np.int8:
        raise ValueError(
            f"[load] expected weights in {rows_name!r} in {file.path}, got int8 codes; "
            "load them into a float32 model, and save that"
        )
    ids: Iterator[Array] = (np.arange(i, min(i + length, count)) for i in range(0, count, length))
    if has_ids:
        stored = file.arrays[name + IDS_SUFFIX]
        if stored.shape != (count,) or stored.dtype.kind not in "iu":
            raise ValueError(
                f"[load] expected {count:,} integers in {name + IDS_SUFFIX!r}, "
                f"got {stored.dtype_name} of shape {stored.shape}"
            )
        ids = (as_array("load", each) for each in file.read_in_pieces(name + IDS_SUFFIX, length))
    if spec.width:
        pieces = file.read_in_pieces(rows_name, length * spec.width)
        for some, rows in zip(ids, pieces, strict=True):
            with np.errstate(over="ignore"):  # What is too large becomes infinity, and is refused.
                narrowed = rows.astype(np.float32, copy=False)
            yield some, narrowed.reshape(len(some), spec.width)
