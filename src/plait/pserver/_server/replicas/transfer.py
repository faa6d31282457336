"""Copying a part to a shard that is catching up, while training goes on.

The first pass sends every row. Each later one sends the rows that have changed since the one before
began, so the passes shrink. Training is held up only for the last, which also carries the barrier.
"""

import collections
import functools
from collections.abc import Callable

import numpy as np

from plait._base import Array
from plait.pserver._client.links import Link
from plait.pserver._errors import ProtocolError
from plait.pserver._server.requests import read_push
from plait.pserver._server.shard import Run
from plait.pserver._server.storage import SparseStorage, Storage, Tables, Watcher, make_storage
from plait.pserver._server.updates import Push
from plait.pserver._spec import Spec
from plait.pserver._wire import WHOLE, Message

_MOST_NOTES = 1024


class Sender:
    """The current copy's side."""

    def __init__(self, run: Run, part: int) -> None:
        if part not in run.parts:
            raise ProtocolError(f"[pserver] expected a part that this shard holds, got {part}")
        self.run, self._tables = run, run.parts[part]
        self._watchers: dict[Storage, Watcher] = {}
        self._changed: dict[Storage, list[Array] | None] = {}  # `None` is every row.
        self._pieces: collections.deque[tuple[Storage, Array]] = collections.deque()

    def begin_pass(self) -> Message:
        """Gives the tables that are new since the last pass, and those that are gone."""
        self.run.barrier.backlog.apply()
        gone = [table for table in self._watchers if not self._tables.has(table)]
        for table in gone:
            table.watchers.remove(self._watchers.pop(table))
        new = [table for table in self._tables.values() if table not in self._watchers]
        for table in new:
            self._watchers[table] = functools.partial(self._note, table)
            table.watchers.append(self._watchers[table])
            self._changed[table] = None
        changed, self._changed = self._changed, {}
        for table, notes in changed.items():
            if table in self._watchers:
                ids = table.ids() if notes is None else _distinct(notes)
                self._pieces.extend((table, piece) for piece in table.in_pieces(ids))
        return {
            "gone": [table.spec.name for table in gone],
            "new": [table.spec.to_json() for table in new],
            "pieces": len(self._pieces),
        }

    def next_piece(self) -> tuple[Message, list[Array]]:
        if not self._pieces:
            raise ProtocolError("[pserver] expected a pass that has pieces left")
        table, ids = self._pieces.popleft()
        stored = table.stores(ids)
        kept, deleted = ids[stored], ids[~stored]
        about = {"name": table.spec.name, "kept": len(kept), "deleted": len(deleted)}
        return {"piece": about}, [kept, table.records(kept), deleted]

    def describe(self) -> tuple[Message, list[Array]]:
        """All but the rows."""
        pending, arrays = [], list[Array]()
        for trainer in self.run.barrier.trainers:
            if trainer.pending is not None:
                changes = [c for c in trainer.pending if self._tables.has(c.table)]
                listed = [
                    (c.table.spec.name, 0, 0, WHOLE if c.ids is None else len(c.ids), c.action)
                    for c in changes
                ]
                decays = {c.table.spec.name: c.decay for c in changes if c.decay is not None}
                pending.append({"rank": trainer.rank, "push": listed, "decays": decays})
                arrays += [a for c in changes for a in (c.ids, c.values) if a is not None]
        tables = {
            name: (table.rows, table.updates, table.default_rate, list(table.rates.items()))
            for name, table in self._tables.items()
        }
        about = {"tables": tables, "drops": self._tables.drops, "pending": pending}
        return about | {"barrier": self.run.barrier.to_json()}, arrays

    def close(self) -> None:
        for table, watcher in self._watchers.items():
            table.watchers.remove(watcher)

    def _note(self, table: Storage, ids: Array | None) -> None:
        if ids is None:
            self._changed[table] = None
        elif (notes := self._changed.setdefault(table, [])) is not None:
            notes.append(ids.copy())
            if len(notes) > _MOST_NOTES:
                notes[:] = [_distinct(notes)]


class Receiver:
    """The side of the shard that is catching up."""

    def __init__(self, source: Link, run: int, part: int, shards: int) -> None:
        self.source, self.tables = source, Tables()
        self._part, self._shards = part, shards
        source.ask({"op": "follow", "run": run, "part": part})

    def copy_changes(self, after_each_piece: Callable[[], None]) -> int:
        """Make one pass, and give the number of floats that it moved."""
        plan, moved = self.source.ask({"op": "pass"}), 0
        for name in plan["gone"]:
            self.tables.pop(name).release()
        for spec in (Spec(**fields) for fields in plan["new"]):
            self.tables[spec.name] = make_storage(spec, self._part, self._shards)
        for _ in range(plan["pieces"]):
            reply, payload = self.source.fetch({"op": "piece"})
            table, count = self.tables[reply["piece"]["name"]], reply["piece"]["kept"]
            ids, records = payload.ids(count), payload.floats(count * table.depth, table.spec.width)
            table.load(ids, records.reshape(count, table.depth, table.spec.width))
            if isinstance(table, SparseStorage):
                table.delete(payload.ids(reply["piece"]["deleted"]))
            moved += records.size
            after_each_piece()
        return moved

    def finish(self) -> tuple[Message, dict[int, Push]]:
        """After the last pass. Gives the barrier, and this part's pushes that wait, by rank."""
        reply, payload = self.source.fetch({"op": "rest"})
        self.tables.drops.update(reply["drops"])
        for name, (rows, updates, default_rate, rates) in reply["tables"].items():
            table = self.tables[name]
            table.updates, table.default_rate, table.rates = updates, default_rate, dict(rates)
            if isinstance(table, SparseStorage):  # What the source has evicted is oldest here too.
                table.delete(table.ids(most=table.rows - rows))
        pending = {
            push["rank"]: read_push(push, payload, lambda name, *_: self.tables[name], 1)
            for push in reply["pending"]
        }
        return reply["barrier"], pending


def _distinct(notes: list[Array]) -> Array:
    """Each id once, where it last came, which keeps a capped table's order of eviction."""
    backwards = np.concatenate(notes)[::-1]
    places = np.sort(np.unique(backwards, return_index=True)[1])
    return backwards[places[::-1]]
