"""Reading a checkpoint, onto any number of shards. `checkpoint.py` describes its files."""

import collections
import contextlib
import dataclasses
import functools
import json
import math
import zipfile
from collections.abc import Iterator
from typing import Self

import numpy as np

from plait._base import Array
from plait.pserver._errors import ServerError
from plait.pserver._server.checkpoint import FORMAT_VERSION, Checkpoint, Manifest
from plait.pserver._server.storage import Parts, SparseStorage, Storage, Tables, make_storage
from plait.pserver._server.updates import Backlog, Change, Push
from plait.pserver._spec import Spec

_FORMATS = (1, 3, FORMAT_VERSION)


class OpenCheckpoint:
    """It holds its files open, so it stays whole even if the servers remove it meanwhile.

    Attributes:
        specs: The declarations of its tables.
        steps, edits: For each trainer, the most that any shard had applied.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self.shards = checkpoint, checkpoint.shards
        self._archives: list[zipfile.ZipFile] = []
        with contextlib.ExitStack() as cleanup:
            self._manifests = [self._open(source, cleanup) for source in range(self.shards)]
            self._files = cleanup.pop_all()
        self.steps, self.edits = (
            [max(each) for each in zip(*(m[name] for m in self._manifests), strict=True)]
            for name in ("steps", "edits")
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._files.close()

    @property
    def has_counters(self) -> bool:
        """Before format 4, optimizers did not count their own steps."""
        return bool(self._manifests[0]["version"] >= 4)

    @functools.cached_property
    def specs(self) -> dict[str, Spec]:
        first, *others = self._manifests
        # A table that some shards lack was being declared or dropped, and so holds nothing.
        return {
            name: Spec(**entry["spec"])
            for name, entry in first["tables"].items()
            if all(name in other["tables"] for other in others)
            and len({manifest["drops"].get(name, 0) for manifest in self._manifests}) == 1
        }

    @property
    def step(self) -> int:
        return max(self.steps) if self._manifests[0]["sync"] else sum(self.steps)

    def load(self, part: int, shards: int) -> Tables:
        """One of any number of parts."""
        tables, sources = Tables(), self._sources(part, shards)
        for manifest in self._manifests:
            tables.drops |= collections.Counter(manifest["drops"])
        for name, spec in self.specs.items():
            table = tables[name] = make_storage(spec, part, shards)
            for source in sources:
                for piece in self._piece_names(source, name):
                    table.load(self._read(source, piece), self._read(source, piece, "records"))
            if len(sources) > 1 and spec.max_rows is not None:
                self._merge_ages(table)
        for source in sources:
            self._complete(source, part, tables)
        return tables

    def waiting(self, parts: Parts, shards: int) -> dict[int, Push]:
        """By rank, the pushes that had been accepted, and whose round had yet to finish."""
        ranks = {rank for manifest in self._manifests for rank in manifest["waiting"]}
        found: dict[int, dict[object, Change]] = {}
        for part, tables in parts.items():
            for source in self._sources(part, shards):
                for push in self._manifests[source]["pushes"]:
                    rank, step = push["rank"], push["step"]
                    if rank in ranks and step > self.steps[rank] and self._was_accepted(rank, step):
                        joined = found.setdefault(rank, {})
                        for change in self._changes(source, push, tables):
                            key = change.table, type(change.action)
                            joined[key] = _joined(joined[key], change) if key in joined else change
        return {rank: list(found[rank].values()) for rank in sorted(found)}

    def count(self, spec: Spec) -> int:
        return sum(map(len, self.pieces(spec, ids_only=True))) if spec.sparse else spec.rows

    def pieces(self, spec: Spec, ids_only: bool = False) -> Iterator[Array]:
        """A table's weights, or else its ids, a piece at a time. Both come in the same order."""
        for source in spec.in_order(self.shards):
            # Only the rows that pushes in flight may change are loaded, and they come last.
            due = [change for push in self._due(source) for change in push["changes"][spec.name]]
            changing = [self._read(source, change["piece"]) for change in due]
            held, tables = np.concatenate([np.zeros(0, np.int64), *changing]), Tables()
            table = tables[spec.name] = make_storage(spec, source, self.shards)
            for piece in self._piece_names(source, spec.name):
                ids = self._read(source, piece)
                loaded = np.isin(ids, held) if spec.sparse else np.ones(len(ids), bool)
                if ids_only and not loaded.any():
                    yield ids
                    continue
                records = self._read(source, piece, "records")
                table.load(ids[loaded], records[loaded])
                yield ids[~loaded] if ids_only else records[~loaded, 0]
            self._complete(source, source, tables)
            yield from (ids if ids_only else records[:, 0] for ids, records in table.dump())

    def _open(self, source: int, cleanup: contextlib.ExitStack) -> Manifest:
        with self._reporting_damage(source):
            archive = cleanup.enter_context(zipfile.ZipFile(self._checkpoint.file(source)))
            self._archives.append(archive)
            manifest: Manifest = json.loads(archive.read("manifest.json"))
            if manifest["version"] not in _FORMATS:
                raise ServerError(
                    f"[restore] expected a checkpoint format among {_FORMATS}, got "
                    f"{manifest['version']!r} in {archive.filename}; a newer plait wrote it"
                )
            for push in manifest.setdefault("pushes", []):
                changes, push["changes"] = push["changes"], collections.defaultdict(list)
                for change in changes:
                    push["changes"][change["table"]].append(change)
            return {"edits": [0] * len(manifest["steps"]), "drops": {}, "waiting": []} | manifest

    def _sources(self, part: int, shards: int) -> list[int]:
        return [part] if shards == self.shards else list(range(self.shards))

    def _piece_names(self, source: int, table: str) -> list[str]:
        return list(self._manifests[source]["tables"][table]["pieces"])

    def _was_accepted(self, rank: int, step: int) -> bool:
        return any(rank in m["waiting"] and m["steps"][rank] + 1 == step for m in self._manifests)

    def _due(self, source: int) -> list[Manifest]:
        """One file's pushes and edits in flight that another shard had applied."""
        cut = self.steps + self.edits
        return [p for p in self._manifests[source]["pushes"] if p["step"] <= cut[p["rank"]]]

    def _changes(self, source: int, entry: Manifest, tables: Tables) -> Push:
        push = []
        for name, table in tables.items():
            for saved in entry["changes"][name]:
                ids, values = (self._read(source, saved["piece"], k) for k in ("ids", "records"))
                ours, about = table.holds(ids), (saved["bound"], saved.get("decay"))
                values = values[ours] if len(values) else values  # A deletion has none.
                push.append(Change(table, saved["lr"], ids[ours], values, *about))
        return push

    def _complete(self, source: int, part: int, tables: Tables) -> None:
        """After a file's rows, restore the tables' counts and rates, and apply what is due."""
        manifest, backlog = self._manifests[source], Backlog({part: tables})
        for name, table in tables.items():
            table.updates = manifest["tables"][name]["updates"]
            if rates := dict(manifest["tables"][name].get("rates", ())):
                table.rates, table.default_rate = rates, rates[min(rates)]
        in_round = {}
        for entry in self._due(source):
            if manifest["sync"] and entry["rank"] < len(manifest["steps"]):
                in_round[entry["rank"]] = self._changes(source, entry, tables)
            else:
                backlog.add_round([self._changes(source, entry, tables)], mean=False)
        if in_round:
            backlog.add_round([in_round[rank] for rank in sorted(in_round)], manifest["mean"])
        backlog.apply()

    def _merge_ages(self, table: Storage) -> None:
        """Each file lists its rows from the least recently pushed. Interleave those lists."""
        assert isinstance(table, SparseStorage)
        lists = []
        for source in range(self.shards):
            read = (
                self._read(source, piece) for piece in self._piece_names(source, table.spec.name)
            )
            lists.append(
                np.concatenate([np.zeros(0, np.int64), *(i[table.holds(i)] for i in read)])
            )
        recency = np.concatenate([np.linspace(1, 0, len(ids))[::-1] for ids in lists])
        table.touch(np.concatenate(lists)[np.argsort(recency)])

    def _read(self, source: int, piece: str, kind: str = "ids") -> Array:
        name = f"{piece}.{kind}.npy"
        with self._reporting_damage(source), self._archives[source].open(name) as member:
            array: Array = np.lib.format.read_array(member, allow_pickle=False)
            member.read()  # The checksum is compared at the end.
        return array

    @contextlib.contextmanager
    def _reporting_damage(self, source: int) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, zipfile.BadZipFile, LookupError, TypeError, ValueError) as error:
            raise ServerError(
                f"[restore] expected a whole checkpoint file, got {self._checkpoint.file(source)}: "
                f"{error}; move its folder away to go back to the one before"
            ) from None


def step_of(checkpoint: Checkpoint) -> int:
    if math.isfinite(checkpoint.order):
        return int(checkpoint.order)
    with OpenCheckpoint(checkpoint) as opened:
        return opened.step


def _joined(first: Change, second: Change) -> Change:
    """One change of a table, from two files' shares of it."""
    assert first.ids is not None and second.ids is not None
    ids = np.concatenate([first.ids, second.ids])
    values = np.concatenate([first.values, second.values])
    return dataclasses.replace(first, ids=ids, values=values, bound=max(first.bound, second.bound))
