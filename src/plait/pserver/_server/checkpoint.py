"""Checkpoints: a folder for each, with one file from every shard.

A folder's name says which pushes it holds, so shards that disagree never fill the same one, and a
checkpoint is finished exactly when all of its files are there. A file is a zip of `manifest.json`
and NumPy arrays, written a piece at a time.
"""

import contextlib
import hashlib
import json
import os
import re
import secrets
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plait.io.internal import replacing
from plait.pserver._errors import ServerError
from plait.pserver._server.storage import Storage, make_storage
from plait.pserver._spec import Spec

FORMAT_VERSION = 1
_KEPT = 2
_FOLDER_NAME = re.compile(r"run-([0-9]+)-step-([0-9]+)-[0-9a-f]+-shards-([1-9][0-9]*)")


class Checkpoint(NamedTuple):
    run: int  # Grows with each restore, since a restore takes the step back.
    step: int
    shards: int
    path: Path

    def file(self, shard: int) -> Path:
        return self.path / f"shard-{shard}.npz"

    def finished(self) -> bool:
        return all(self.file(shard).exists() for shard in range(self.shards))

    def manifests(self) -> list[dict[str, Any]]:
        found = []
        for shard in range(self.shards):
            with _reading(self.file(shard)) as archive:
                manifest = json.loads(archive.read("manifest.json"))
                if manifest["version"] != FORMAT_VERSION:
                    raise ServerError(
                        f"[restore] expected checkpoint format {FORMAT_VERSION}, got "
                        f"{manifest['version']!r} in {self.file(shard)}; a newer plait wrote it"
                    )
            found.append(manifest)
        return found

    def load(self, shard: int, shards: int) -> tuple[dict[str, Storage], list[int]]:
        """The tables of one of any number of shards, and each trainer's step."""
        manifests = self.manifests()
        # A table that some shards lack was still being declared, and has had no push.
        names = set.intersection(*(set(manifest["tables"]) for manifest in manifests))
        tables: dict[str, Storage] = {}
        for source in [shard] if shards == self.shards else range(self.shards):
            with _reading(self.file(source)) as archive:
                for name, entry in manifests[source]["tables"].items():
                    if name not in names:
                        continue
                    if name not in tables:
                        tables[name] = make_storage(Spec(**entry["spec"]), shard, shards)
                        tables[name].updates = entry["updates"]
                    for piece in entry["pieces"]:
                        tables[name].load(*_read_piece(archive, piece))
        return tables, manifests[0]["steps"]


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
        return Checkpoint(int(match[1]), int(match[2]), int(match[3]), self.path / name)

    def plan(self, run: int, step: int, cut: Sequence[int], shards: int) -> Checkpoint:
        digest = hashlib.blake2b(json.dumps(cut).encode(), digest_size=6).hexdigest()
        return self.named(f"run-{run}-step-{step}-{digest}-shards-{shards}")

    def write(
        self, checkpoint: Checkpoint, shard: int, tables: dict[str, Storage], cut: Sequence[int]
    ) -> None:
        checkpoint.path.mkdir(exist_ok=True)
        with replacing(checkpoint.file(shard)) as file, zipfile.ZipFile(file, "w") as archive:
            entries = {
                name: {
                    "spec": table.spec.to_json(),
                    "updates": table.updates,
                    "pieces": list(_write_pieces(archive, number, table)),
                }
                for number, (name, table) in enumerate(tables.items())
            }
            manifest = {"version": FORMAT_VERSION, "steps": cut, "tables": entries}
            archive.writestr("manifest.json", json.dumps(manifest))
        self._prune()

    def _prune(self) -> None:
        everything = sorted(self._all())
        kept = [checkpoint for checkpoint in everything if checkpoint.finished()][-_KEPT:]
        for checkpoint in everything:
            if kept and checkpoint not in kept and checkpoint[:2] < kept[-1][:2]:
                shutil.rmtree(checkpoint.path, ignore_errors=True)  # Other shards are at it too.

    def _all(self) -> list[Checkpoint]:
        return [self.named(name) for name in os.listdir(self.path) if _FOLDER_NAME.fullmatch(name)]


def _write_pieces(archive: zipfile.ZipFile, number: int, table: Storage) -> Iterator[str]:
    for index, arrays in enumerate(table.dump()):
        piece = f"{number}.{index}"
        for kind, array in zip(("ids", "records"), arrays, strict=True):
            with archive.open(f"{piece}.{kind}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
        yield piece


def _read_piece(archive: zipfile.ZipFile, piece: str) -> Iterator[Any]:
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
