"""Checkpoints: a folder for each, with one file for every part of the tables.

A checkpoint is finished exactly when all of its files are there. A file is a zip of
`manifest.json` and NumPy arrays, written a piece at a time.

During training, the shards first agree on a cut. The folder is named after it, so shards that
disagreed would never fill the same one. Servers that are stopped cannot agree, since one may be
gone before the next is told. Each writes its own cut and its pushes in flight to the run's *final*
folder, and loading completes every push that any shard had committed.

Format 3 did not say which pushes were waiting for their round, and had no weight decays. Format 1
also had no edits, caps, learning rates, pushes in flight or final folders.
"""

import contextlib
import fcntl
import hashlib
import json
import math
import os
import re
import secrets
import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from plait._base import Array
from plait.io.internal import replacing
from plait.pserver._errors import ServerError
from plait.pserver._server.barrier import Barrier
from plait.pserver._server.storage import Storage, Tables
from plait.pserver._server.updates import Push

FORMAT_VERSION = 4
_CHECKPOINTS_KEPT = 2
_FOLDER_NAME = re.compile(r"run-([0-9]+)-(?:step-([0-9]+)-[0-9a-f]+|final)-shards-([1-9][0-9]*)")

Manifest: TypeAlias = dict[str, Any]


class Checkpoint(NamedTuple):
    """Checkpoints sort from oldest to newest."""

    run: int  # It grows with each restore, which takes the step back, and with each view.
    order: float  # The step, or infinity for the run's final checkpoint.
    shards: int
    path: Path

    def file(self, part: int) -> Path:
        return self.path / f"shard-{part}.npz"

    def finished(self) -> bool:
        return all(self.file(part).exists() for part in range(self.shards))

    def write(self, part: int, tables: Tables, barrier: Barrier) -> None:
        self.path.mkdir(exist_ok=True)
        in_flight = [] if math.isfinite(self.order) else barrier.in_flight()
        with replacing(self.file(part)) as file, zipfile.ZipFile(file, "w") as archive:
            manifest = {
                "version": FORMAT_VERSION,
                "steps": barrier.steps(),
                "edits": barrier.edits(),
                "waiting": [
                    t.rank for t in barrier.trainers if in_flight and t.pending is not None
                ],
                "drops": tables.drops,
                "sync": barrier.sync,
                "mean": barrier.mean,
                "tables": {
                    name: _write_table(archive, str(number), table)
                    for number, (name, table) in enumerate(tables.items())
                },
                "pushes": [_write_push(archive, tables, *push) for push in in_flight],
            }
            archive.writestr("manifest.json", json.dumps(manifest))


class CheckpointFolder:
    """The `checkpoint_dir` that all the servers of one job share."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._claims: dict[str, IO[bytes]] = {}

    def prepare(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if not any(self.path.glob("identity-*")):
            (self.path / f"identity-{secrets.token_hex(8)}").touch()

    def identity(self) -> str:
        """A random name, by which servers on different hosts can tell that they share a folder."""
        return min((path.name for path in self.path.glob("identity-*")), default="")

    def claim(self, job: str) -> None:
        """Keep other jobs out for as long as this process lives, or raise if one is here."""
        if job in self._claims:
            return
        own = self.path / f".job-{hashlib.blake2b(job.encode(), digest_size=8).hexdigest()}"
        with contextlib.ExitStack() as cleanup:
            # Its own lock comes first, so that of two jobs that start at once, one sees the other.
            file = cleanup.enter_context(own.open("a+b"))
            with contextlib.suppress(OSError):  # Some file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_SH)
            others = [path for path in self.path.glob(".job-*") if path != own]
            if not os.fstat(file.fileno()).st_nlink or not all(map(_remove_if_unlocked, others)):
                raise ValueError(
                    f"[connect] expected a checkpoint_dir of this job's own, but the servers of "
                    f"another are using {self.path}; stop those, or choose another folder"
                )
            self._claims[job] = file
            cleanup.pop_all()

    def drafts(self) -> dict[Path, int]:
        """The size of each file that is being written."""
        sizes = {}
        with contextlib.suppress(OSError):  # Each vanishes when it is finished.
            for draft in self.path.glob("run-*/.*.tmp"):
                sizes[draft] = draft.stat().st_size
        return sizes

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


def _remove_if_unlocked(path: Path) -> bool:
    try:
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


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


def _write_push(
    archive: zipfile.ZipFile, tables: Tables, stream: int, step: int, push: Push
) -> Manifest:
    changes = []
    for index, change in enumerate(push):
        table, ids = change.table, change.ids
        if not tables.has(table):
            continue
        ids = table.ids() if ids is None else ids  # Then any number of shards can restore them.
        piece = _write_piece(archive, f"push.{stream}.{step}.{index}", ids, change.values)
        about = {"lr": change.action, "bound": change.bound, "decay": change.decay}
        changes.append({"table": table.spec.name, "piece": piece, **about})
    return {"rank": stream, "step": step, "changes": changes}


def _write_piece(archive: zipfile.ZipFile, piece: str, ids: Array, records: Array) -> str:
    for kind, array in [("ids", ids), ("records", records)]:
        with archive.open(f"{piece}.{kind}.npy", "w", force_zip64=True) as member:
            np.save(member, array, allow_pickle=False)
    return piece
