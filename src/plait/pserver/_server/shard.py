"""A shard: the tables and the barrier behind one port. Its sessions take turns with it."""

import dataclasses
import threading
import time
from collections.abc import Sequence
from typing import Any

from plait.pserver._errors import DisconnectedError, ServerError
from plait.pserver._server.barrier import Barrier
from plait.pserver._server.checkpoint import CheckpointFolder
from plait.pserver._server.storage import Storage
from plait.pserver._settings import Settings


@dataclasses.dataclass
class Run:
    """A stretch of training. A new one starts, from a checkpoint, when any server restarts."""

    number: int
    base: str  # The checkpoint that it started from, if any.
    servers: str  # Stands for the server processes that take part.
    barrier: Barrier
    tables: dict[str, Storage] = dataclasses.field(default_factory=dict)
    sessions: dict[int, Any] = dataclasses.field(default_factory=dict)  # By rank.
    last_due: int = 0


class Shard:
    def __init__(self, settings: Settings, boot: str, folder: CheckpointFolder | None) -> None:
        self.settings, self.boot, self.folder = settings, boot, folder
        self.changed = threading.Condition()  # Guards all but the counts of traffic.
        self.run = Run(0, "", "", Barrier(settings))
        # Its index and the number of shards. It learns them from its first client.
        self.place: tuple[int, int] | None = None
        self.stopped = False
        self.held_until = 0.0  # Until then, pushes wait for a checkpoint to choose its cut.
        self._traffic = threading.Lock()
        self._received = self._sent = 0

    def take_part(
        self, place: tuple[int, int], servers: str, leader: tuple[int, str] | None
    ) -> None:
        """Be in the run that a joining client is in. Shard 0 chooses it, and others follow."""
        if self.place not in (None, place):
            raise ValueError(
                "[connect] expected the addresses in the order that the first trainer gave, where "
                f"this is shard {self.place[0]} of {self.place[1]}, "
                f"got it as shard {place[0]} of {place[1]}"
            )
        if servers == self.run.servers and (leader is None or leader[0] == self.run.number):
            return
        if self.place is not None and self.folder is None:
            raise ServerError(
                "[connect] expected the servers that this job began with, but one is new, and "
                "there is no checkpoint_dir to restore its tables from; restart them all"
            )
        number, base = leader or self._choose_run()
        if number < self.run.number:
            raise DisconnectedError("a newer run has begun")
        tables: dict[str, Storage] = {}
        steps: list[int] = []
        if base and self.folder is not None:
            tables, steps = self.folder.named(base).load(*place)
        barrier = Barrier(self.settings, steps)
        self.run = Run(number, base, servers, barrier, tables, last_due=barrier.step)
        self.place, self.held_until = place, 0.0
        self.changed.notify_all()

    def claim_checkpoint(self) -> bool:
        """True for one caller each time that a checkpoint falls due."""
        every, run = self.settings.checkpoint_every, self.run
        if self.folder is None or every is None or self.place is None or self.place[0] != 0:
            return False
        last, run.last_due = run.last_due, run.barrier.step
        return run.last_due // every > last // every

    def save(self, cut: Sequence[int]) -> None:
        """Write this shard's file of the checkpoint that holds just the pushes up to `cut`."""
        assert self.folder is not None and self.place is not None
        barrier = self.run.barrier
        barrier.catch_up(cut)
        if barrier.cut() != cut:
            raise TimeoutError("[checkpoint] training went on before every shard was told to save")
        checkpoint = self.folder.plan(self.run.number, barrier.step, cut, self.place[1])
        try:
            self.folder.write(checkpoint, self.place[0], self.run.tables, cut)
        except OSError as error:
            raise ServerError(f"[checkpoint] could not write {checkpoint.path}: {error}") from None

    def count_traffic(self, received: int, sent: int) -> None:
        with self._traffic:
            self._received += received
            self._sent += sent

    def status(self) -> dict[str, Any]:
        barrier = self.run.barrier
        latest = self.folder and self.folder.latest()
        return {
            "comment": self.settings.comment,
            "mode": self.settings.mode,
            "staleness": self.settings.staleness,
            "step": barrier.step,
            "checkpoint_step": latest.step if latest else None,
            "trainers": [
                {"rank": trainer.rank, "state": trainer.presence, "step": trainer.step}
                for trainer in barrier.trainers
            ],
            "tables": {
                name: {
                    "kind": "sparse" if table.spec.sparse else "dense",
                    "shape": table.spec.shape,
                    "optimizer": table.spec.optimizer,
                    "updates": table.updates,
                    "rows": table.rows,
                    "bytes": table.bytes,
                }
                for name, table in self.run.tables.items()
            },
            "bytes_received": self._received,
            "bytes_sent": self._sent,
        }

    def _choose_run(self) -> tuple[int, str]:
        latest = self.folder and self.folder.latest()
        # The clock makes the number larger than that of a run which died before it saved anything.
        number = max(time.time_ns() // 1000, self.run.number + 1, latest.run + 1 if latest else 0)
        return number, latest.path.name if latest else ""
