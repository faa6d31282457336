"""Reading tables from a safetensors file, a piece at a time. `_export.py` describes the file."""

import json
import math
from collections.abc import Iterator

import numpy as np

from plait._base import ENCODING, Array, as_array
from plait.io.internal import ArrayFile
from plait.pserver._client.caller import Caller
from plait.pserver._client.snapshots import rows_per_piece
from plait.pserver._spec import Spec, owners

FORMAT_VERSION = 1
METADATA_KEY, IDS_SUFFIX, ROWS_SUFFIX = "plait_tables", ".ids", ".rows"


def specs_in(file: ArrayFile) -> list[Spec]:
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


def check_file(file: ArrayFile, name: str, client: Caller, spec: Spec) -> None:
    """Read the table through once, so that a damaged or unsuitable file changes nothing."""
    client._check_trainer("load")
    shards = client._shards
    counts = np.zeros(shards, np.int64)
    for ids, rows in pieces_of(file, name, client, spec):
        if not np.isfinite(rows).all():
            raise ValueError(
                f"[load] expected finite float32 values for {name!r} in {file.path}, got NaN or "
                f"infinity in row {ids[~np.isfinite(rows).all(axis=1)][0]}"
            )
        if spec.max_rows is not None:
            counts += count_by_part(ids, shards)
    check_room(spec, counts, file.path)


def count_by_part(ids: Array, shards: int) -> Array:
    return np.bincount(owners(ids, shards).astype(np.intp), minlength=shards)


def check_room(spec: Spec, counts: Array, source: object) -> None:
    """Refuse rows that a capped table would evict at once."""
    shards = len(counts)
    for shard, count in enumerate(counts):
        if (cap := spec.cap(shard, shards)) is not None and count > cap:
            share = f" on shard {shard}, whose share is {cap:,}" if shards > 1 else ""
            raise ValueError(
                f"[load] expected at most max_rows={spec.max_rows:,} rows for {spec.name!r}, got "
                f"{count:,}{share} in {source}; first declare the table with a larger max_rows"
            )


def pieces_of(
    file: ArrayFile, name: str, client: Caller, spec: Spec
) -> Iterator[tuple[Array, Array]]:
    """Ids and their rows, few enough at a time for one request."""
    length = rows_per_piece(client, spec)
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
    if (dtype := file.arrays[rows_name].dtype) == np.int8 or rows_name + ENCODING in file.arrays:
        raise ValueError(
            f"[load] expected weights in {rows_name!r} in {file.path}, got {dtype} codes; "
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
