"""Checkpoints: a folder for each, with one file from every shard.

A checkpoint is finished exactly when all of its files are there. A file is a zip of
`manifest.json` and NumPy arrays, written a piece at a time.

During training, the shards first agree on a cut. The folder is named after it, so shards that
disagreed would never fill the same one. Servers that are stopped cannot agree, since one may be
gone before the next is told. Each writes its own cut and its pushes in flight to the run's *final*
folder, and loading completes every push that any shard had applied.

Format 1 had no learning rates, no pushes in flight and no final folders.
"""

import contextlib
import hashlib
import json
import math
import os
import re
import secrets
import shutil
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from plait._base import Array
from plait.io.internal import replacing
from plait.pserver._errors import ServerError
from plait.pserver._server.barrier import Barrier
from plait.pserver._server.storage import DenseStorage, Storage, make_storage
from plait.pserver._server.updates import Backlog, Change, Push
from plait.pserver._spec import Spec

FORMAT_VERSION = 2
_CHECKPOINTS_KEPT = 2
_FOLDER_NAME = re.compile(r"run-([0-9]+)-(?:step-([0-9]+)-[0-9a-f]+|final)-shards-([1-9][0-9]*)")

Manifest: TypeAlias = dict[str, Any]


class Checkpoint(NamedTuple):
    """Checkpoints sort from oldest to newest."""

    run: int  # It grows with each restore, since a restore takes the step back.
    order: float  # The step, or infinity for the run's final checkpoint.
    shards: int
    path: Path

    @property
    def step(self) -> int:
        if math.isfinite(self.order):
            return int(self.order)
        manifests = self.manifests()
        return max(_cut(manifests)) if manifests[0]["sync"] else sum(_cut(manifests))

    def file(self, shard: int) -> Path:
        return self.path / f"shard-{shard}.npz"

    def finished(self) -> bool:
        return all(self.file(shard).exists() for shard in range(self.shards))

    def manifests(self) -> list[Manifest]:
        found = []
        for shard in range(self.shards):
            with _reading(self.file(shard)) as archive:
                manifest = json.loads(archive.read("manifest.json"))
                if manifest["version"] not in range(1, FORMAT_VERSION + 1):
                    raise ServerError(
                        f"[restore] expected checkpoint format 1 to {FORMAT_VERSION}, got "
                        f"{manifest['version']!r} in {self.file(shard)}; a newer plait wrote it"
                    )
            found.append(manifest)
        return found

    def load(self, shard: int, shards: int) -> tuple[dict[str, Storage], list[int]]:
        """The tables of one of any number of shards, and each trainer's step."""
        manifests = self.manifests()
        cut = _cut(manifests)
        # A table that some shards lack was still being declared, and has had no push.
        names = set.intersection(*(set(manifest["tables"]) for manifest in manifests))
        tables: dict[str, Storage] = {}
        for source in [shard] if shards == self.shards else range(self.shards):
            with _reading(self.file(source)) as archive:
                for name, entry in manifests[source]["tables"].items():
                    if name in names:
                        if name not in tables:
                            tables[name] = make_storage(Spec(**entry["spec"]), shard, shards)
                        _read_table(archive, entry, tables[name])
                _complete_pushes(archive, manifests[source], cut, tables)
        return tables, cut

    def write(self, shard: int, tables: Mapping[str, Storage], barrier: Barrier) -> None:
        self.path.mkdir(exist_ok=True)
        in_flight = [] if math.isfinite(self.order) else barrier.pushes_in_flight()
        with replacing(self.file(shard)) as file, zipfile.ZipFile(file, "w") as archive:
            manifest = {
                "version": FORMAT_VERSION,
                "steps": barrier.cut(),
                "sync": barrier.sync,
                "mean": barrier.mean,
                "tables": {
                    name: _write_table(archive, str(number), table)
                    for number, (name, table) in enumerate(tables.items())
                },
                "pushes": [_write_push(archive, *push) for push in in_flight],
            }
            archive.writestr("manifest.json", json.dumps(manifest))


class CheckpointFolder:
    """The `checkpoint_dir` that all the servers of one job share."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        if not any(self.path.glob("identity-*")):
            (self.path / f"identity-{secrets.token_hex(8)}").touch()

    def identity(self) -> str:
        """A random name, by which servers on different hosts can tell that they share a folder."""
        return min((path.name for path in self.path.glob("identity-*")), default="")

    def latest(self) -> Checkpoint | None:
        return max(filter(Checkpoint.finished, self._all()), default=None)

    def named(self, name: str) -> Checkpoint:
        match = _FOLDER_NAME.fullmatch(name)
        if match is None:
            raise ServerError(f"[restore] expected the name of a checkpoint, got {name[:100]!r}")
        order = math.inf if match[2] is None else int(match[2])
        return Checkpoint(int(match[1]), order, int(match[3]), self.path / name)

    def at_cut(self, run: int, step: int, cut: Sequence[int], shards: int) -> Checkpoint:
        digest = hashlib.blake2b(json.dumps(cut).encode(), digest_size=6).hexdigest()
        return self.named(f"run-{run}-step-{step}-{digest}-shards-{shards}")

    def final(self, run: int, shards: int) -> Checkpoint:
        return self.named(f"run-{run}-final-shards-{shards}")

    def remove_old(self) -> None:
        everything = sorted(self._all())
        kept = [each for each in everything if each.finished()][-_CHECKPOINTS_KEPT:]
        for each in everything:
            if kept and each not in kept and each[:2] < kept[-1][:2]:
                shutil.rmtree(each.path, ignore_errors=True)  # Other shards remove it too.

    def _all(self) -> list[Checkpoint]:
        return [self.named(name) for name in os.listdir(self.path) if _FOLDER_NAME.fullmatch(name)]


def _cut(manifests: Sequence[Manifest]) -> list[int]:
    """The cut that holds every push that any shard has applied."""
    return [max(steps) for steps in zip(*(each["steps"] for each in manifests), strict=True)]


def _write_table(archive: zipfile.ZipFile, prefix: str, table: Storage) -> Manifest:
    pieces = []
    for index, (ids, records) in enumerate(table.dump()):
        pieces.append(_write_piece(archive, f"{prefix}.{index}", ids, records))
    return {
        "spec": table.spec.to_json(),
        "updates": table.updates,
        "rates": sorted(table.rates.items()),
        "pieces": pieces,
    }


def _read_table(archive: zipfile.ZipFile, entry: Manifest, table: Storage) -> None:
    table.updates = entry["updates"]
    if rates := dict(entry.get("rates", ())):
        table.rates, table.default_rate = rates, rates[min(rates)]
    for piece in entry["pieces"]:
        table.load(*_read_piece(archive, piece))


def _write_push(archive: zipfile.ZipFile, rank: int, step: int, push: Push) -> Manifest:
    changes = []
    for index, change in enumerate(push):
        table, ids = change.table, change.ids
        if ids is None:  # Rows with ids can be restored onto any number of shards.
            assert isinstance(table, DenseStorage)
            ids = np.arange(table.block.start, table.block.stop)
        piece = _write_piece(archive, f"push.{rank}.{step}.{index}", ids, change.values)
        changes.append(
            {"table": table.spec.name, "lr": change.lr, "bound": change.bound, "piece": piece}
        )
    return {"rank": rank, "step": step, "changes": changes}


def _read_push(archive: zipfile.ZipFile, entry: Manifest, tables: Mapping[str, Storage]) -> Push:
    push = []
    for saved in entry["changes"]:
        table, (ids, values) = tables[saved["table"]], _read_piece(archive, saved["piece"])
        ours = table.holds(ids)
        push.append(Change(table, saved["lr"], ids[ours], values[ours], saved["bound"]))
        push[-1].locate()
    return push


def _complete_pushes(
    archive: zipfile.ZipFile, manifest: Manifest, cut: list[int], tables: Mapping[str, Storage]
) -> None:
    """Apply the file's pushes in flight that another shard had applied."""
    due = [entry for entry in manifest.get("pushes", ()) if entry["step"] <= cut[entry["rank"]]]
    if not due:
        return
    pushes, backlog = [_read_push(archive, entry, tables) for entry in due], Backlog()
    for together in [pushes] if manifest["sync"] else [[push] for push in pushes]:
        backlog.add_round(together, manifest["mean"])
    backlog.apply()


def _write_piece(archive: zipfile.ZipFile, piece: str, ids: Array, records: Array) -> str:
    for kind, array in [("ids", ids), ("records", records)]:
        with archive.open(f"{piece}.{kind}.npy", "w", force_zip64=True) as member:
            np.save(member, array, allow_pickle=False)
    return piece


def _read_piece(archive: zipfile.ZipFile, piece: str) -> Iterator[Array]:
    for kind in ("ids", "records"):
        with archive.open(f"{piece}.{kind}.npy") as member:
            yield np.lib.format.read_array(member, allow_pickle=False)
            member.read()  # The checksum is compared at the end.


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (OSError, EOFError, zipfile.BadZipFile, LookupError, TypeError, ValueError) as error:
        raise ServerError(
            f"[restore] expected a whole checkpoint file, got {path}: {error}; "
            "move its folder away to go back to the one before"
        ) from None
