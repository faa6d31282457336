"""Checkpoints: a folder for each, with one file from every shard.

A checkpoint is finished exactly when all of its files are there. A file is a zip of
`manifest.json` and NumPy arrays, written a piece at a time.

During training, the shards first agree on a cut. The folder is named after it, so shards that
disagreed would never fill the same one. Servers that are stopped cannot agree, since one may be
gone before the next is told. Each writes its own cut and its pushes in flight to the run's *final*
folder, and loading completes every push that any shard had applied.

Format 2 had no edits and no caps. Format 1 also had no learning rates, no pushes in flight and no
final folders.
"""

import collections
import contextlib
import hashlib
import json
import math
import os
import re
import secrets
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from plait._base import Array
from plait.io.internal import replacing
from plait.pserver._errors import ServerError
from plait.pserver._server.barrier import Barrier
from plait.pserver._server.storage import DenseStorage, SparseStorage, Storage, Tables, make_storage
from plait.pserver._server.updates import Backlog, Change, Push
from plait.pserver._spec import Spec
from plait.pserver._wire import ASSIGN

FORMAT_VERSION = 3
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
        steps = _furthest(manifests, "steps")
        return max(steps) if manifests[0]["sync"] else sum(steps)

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
                found.append({"edits": [0] * len(manifest["steps"]), "drops": {}} | manifest)
        return found

    def specs(self) -> dict[str, Spec]:
        """The declarations of its tables."""
        first, *others = manifests = self.manifests()
        # A table that some shards lack was being declared or dropped, and so holds nothing.
        return {
            name: Spec(**entry["spec"])
            for name, entry in first["tables"].items()
            if all(name in other["tables"] for other in others)
            and len({manifest["drops"].get(name, 0) for manifest in manifests}) == 1
        }

    def load(self, shard: int, shards: int) -> tuple[Tables, list[int], list[int]]:
        """The tables of one of any number of shards, and each trainer's step and count of edits."""
        manifests, tables = self.manifests(), Tables()
        for manifest in manifests:
            tables.drops |= collections.Counter(manifest["drops"])
        sources = [shard] if shards == self.shards else range(self.shards)
        for name, spec in self.specs().items():
            table = tables[name] = make_storage(spec, shard, shards)
            for source in sources:
                with _reading(self.file(source)) as archive:
                    for piece in manifests[source]["tables"][name]["pieces"]:
                        table.load(*_read_piece(archive, piece))
            if len(sources) > 1 and spec.max_rows is not None:
                self._merge_ages(manifests, table)
        for source in sources:
            with _reading(self.file(source)) as archive:
                _complete(archive, manifests, source, tables)
        return tables, _furthest(manifests, "steps"), _furthest(manifests, "edits")

    def stream(self, spec: Spec, *, ids_only: bool = False) -> Iterator[Array]:
        """A table's weights, or else its ids, a piece at a time and always in the same order."""
        manifests = self.manifests()
        starts = [
            0 if spec.sparse else spec.block(s, self.shards).start for s in range(self.shards)
        ]
        for source in np.argsort(starts, kind="stable").tolist():
            with _reading(self.file(source)) as archive:
                # Only the rows that pushes in flight may change are loaded, and they come last.
                changing = [np.zeros(0, np.int64)]
                for push in _due(manifests, source):
                    ours = [c for c in push["changes"] if c["table"] == spec.name]
                    changing += [_read_array(archive, change["piece"], "ids") for change in ours]
                held, tables = np.concatenate(changing), Tables()
                table = tables[spec.name] = make_storage(spec, source, self.shards)
                for piece in manifests[source]["tables"][spec.name]["pieces"]:
                    ids = _read_array(archive, piece, "ids")
                    loaded = np.isin(ids, held) if spec.sparse else np.ones(len(ids), bool)
                    if ids_only and not loaded.any():
                        yield ids
                        continue
                    records = _read_array(archive, piece, "records")
                    table.load(ids[loaded], records[loaded])
                    yield ids[~loaded] if ids_only else records[~loaded, 0]
                _complete(archive, manifests, source, tables)
                yield from (ids if ids_only else records[:, 0] for ids, records in table.dump())

    def _merge_ages(self, manifests: Sequence[Manifest], table: Storage) -> None:
        """Each file lists its rows from the least recently pushed. Interleave those lists."""
        assert isinstance(table, SparseStorage)
        lists = []
        for source, manifest in enumerate(manifests):
            with _reading(self.file(source)) as archive:
                pieces = manifest["tables"][table.spec.name]["pieces"]
                read = (_read_array(archive, piece, "ids") for piece in pieces)
                lists.append(
                    np.concatenate([np.zeros(0, np.int64), *(i[table.holds(i)] for i in read)])
                )
        recency = np.concatenate([np.linspace(1, 0, len(ids))[::-1] for ids in lists])
        table.touch(np.concatenate(lists)[np.argsort(recency)])

    def write(self, shard: int, tables: Tables, barrier: Barrier) -> None:
        self.path.mkdir(exist_ok=True)
        in_flight = [] if math.isfinite(self.order) else barrier.in_flight()
        with replacing(self.file(shard)) as file, zipfile.ZipFile(file, "w") as archive:
            manifest = {
                "version": FORMAT_VERSION,
                "steps": barrier.steps(),
                "edits": barrier.edits(),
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

    def prepare(self) -> None:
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


def _furthest(manifests: Sequence[Manifest], numbers: str) -> list[int]:
    """For each trainer, the most "steps" or "edits" that any shard has applied."""
    return [max(each) for each in zip(*(manifest[numbers] for manifest in manifests), strict=True)]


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
        if ids is None:  # Rows with ids can be restored onto any number of shards.
            assert isinstance(table, DenseStorage)
            ids = np.arange(table.block.start, table.block.stop)
        piece = _write_piece(archive, f"push.{stream}.{step}.{index}", ids, change.values)
        changes.append(
            {"table": table.spec.name, "lr": change.action, "bound": change.bound, "piece": piece}
        )
    return {"rank": stream, "step": step, "changes": changes}


def _read_push(archive: zipfile.ZipFile, entry: Manifest, tables: Tables) -> Push:
    push = []
    for saved in entry["changes"]:
        if (table := tables.get(saved["table"])) is not None:
            ids, values = _read_piece(archive, saved["piece"])
            ours, action = table.holds(ids), ASSIGN if saved["lr"] is None else saved["lr"]
            values = values[ours] if len(values) else values  # A deletion has none.
            push.append(Change(table, action, ids[ours], values, saved["bound"]))
    return push


def _due(manifests: Sequence[Manifest], source: int) -> list[Manifest]:
    """One file's pushes and edits in flight that another shard had applied."""
    cut = _furthest(manifests, "steps") + _furthest(manifests, "edits")
    return [
        push for push in manifests[source].get("pushes", ()) if push["step"] <= cut[push["rank"]]
    ]


def _complete(
    archive: zipfile.ZipFile, manifests: Sequence[Manifest], source: int, tables: Tables
) -> None:
    """After a file's rows, restore the tables' counts and rates, and apply what is due."""
    manifest, backlog = manifests[source], Backlog(tables)
    for name, table in tables.items():
        table.updates = manifest["tables"][name]["updates"]
        if rates := dict(manifest["tables"][name].get("rates", ())):
            table.rates, table.default_rate = rates, rates[min(rates)]
    in_round = []
    for entry in _due(manifests, source):
        if manifest["sync"] and entry["rank"] < len(manifest["steps"]):
            in_round.append(_read_push(archive, entry, tables))
        else:
            backlog.add_round([_read_push(archive, entry, tables)], mean=False)
    if in_round:
        backlog.add_round(in_round, manifest["mean"])
    backlog.apply()


def _write_piece(archive: zipfile.ZipFile, piece: str, ids: Array, records: Array) -> str:
    for kind, array in [("ids", ids), ("records", records)]:
        with archive.open(f"{piece}.{kind}.npy", "w", force_zip64=True) as member:
            np.save(member, array, allow_pickle=False)
    return piece


def _read_piece(archive: zipfile.ZipFile, piece: str) -> tuple[Array, Array]:
    return _read_array(archive, piece, "ids"), _read_array(archive, piece, "records")


def _read_array(archive: zipfile.ZipFile, piece: str, kind: str) -> Array:
    with archive.open(f"{piece}.{kind}.npy") as member:
        array: Array = np.lib.format.read_array(member, allow_pickle=False)
        member.read()  # The checksum is compared at the end.
    return array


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
