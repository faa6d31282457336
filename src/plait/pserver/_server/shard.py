"""A shard: the tables and the barrier behind one port. Its sessions take turns with it."""

import contextlib
import dataclasses
import statistics
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from plait.pserver._errors import DisconnectedError, ServerError
from plait.pserver._server.barrier import Barrier
from plait.pserver._server.checkpoint import Checkpoint, CheckpointFolder
from plait.pserver._server.storage import Tables
from plait.pserver._settings import Settings


class Place(NamedTuple):
    """Where a shard stands in its job's list of addresses."""

    shard: int
    shards: int


@dataclasses.dataclass
class Run:
    """A stretch of training. A new one starts, from a checkpoint, when any server restarts."""

    number: int
    base: str  # The name of the checkpoint that it started from, if any.
    servers: str  # A digest of the server processes that take part.
    place: Place
    barrier: Barrier
    tables: Tables
    sessions: dict[int, object] = dataclasses.field(default_factory=dict)  # By rank.
    # By a client's token, and by whether it was an edit.
    last_commits: dict[tuple[str, bool], int] = dataclasses.field(default_factory=dict)
    checked_step: int = 0  # When `claim_checkpoint` last looked.
    had_trainer: bool = False
    ended: bool = False


class Shard:
    def __init__(
        self, settings: Settings, boot: str, folder: CheckpointFolder | None, max_readers: int
    ) -> None:
        self.settings, self.folder, self.max_readers = settings, folder, max_readers
        self.boot = boot  # A random name, which changes when the server restarts.
        self.lock = threading.RLock()  # It guards everything but the counts of traffic.
        self.changed = threading.Condition(self.lock)
        tables = Tables()
        self.run = Run(0, "", "", Place(0, 1), Barrier(settings, tables), tables)
        self.readers: set[object] = set()  # The sessions with rank=None.
        self.stopped = False
        self.paused_until = 0.0  # Until then, commits wait for a checkpoint to choose its cut.
        self._place_fixed = False  # The first trainer fixes it. A reader's choice binds nobody.
        self._traffic = threading.Lock()
        self._received = self._sent = self._shared = 0

    def enter_run(self, place: Place, servers: str, chosen: tuple[int, str] | None) -> Run:
        """Switch to the run that a joining client is in, if it is not the current one.

        Args:
            chosen: The run's number and base. Shard 0 chooses them, and gets `None`.
        """
        run = self.run
        if self._place_fixed and place != run.place:
            raise ValueError(
                "[connect] expected the addresses in the order that the first trainer gave, where "
                f"this is shard {run.place.shard} of {run.place.shards}, "
                f"got it as shard {place.shard} of {place.shards}"
            )
        if servers == run.servers and (chosen is None or chosen[0] == run.number):
            return run
        if self._place_fixed and self.folder is None:
            raise ServerError(
                "[connect] expected the servers that this job began with, but one is new, and "
                "there is no checkpoint_dir to restore its tables from; restart them all"
            )
        number, base = chosen or self._choose_run()
        if number < run.number and run.had_trainer:
            raise DisconnectedError("a newer run has begun")
        tables, steps, edits = Tables(), list[int](), list[int]()
        if base and self.folder is not None:
            tables, steps, edits = self.folder.named(base).load(*place)
        barrier = Barrier(self.settings, tables, steps, edits)
        self.run = Run(number, base, servers, place, barrier, tables, checked_step=barrier.step)
        run.ended, self.paused_until = True, 0.0
        self.changed.notify_all()
        return self.run

    def note_trainer(self) -> None:
        self._place_fixed = self.run.had_trainer = True

    def apply_updates(self) -> None:
        """Apply what is due, and wake the sessions that wait for it."""
        self.changed.notify_all()
        try:
            self.run.barrier.backlog.apply()
        except MemoryError:
            return  # The next request tries again, and reports it.

    def claim_checkpoint(self) -> bool:
        """True for one caller each time that a periodic checkpoint falls due."""
        every, run = self.settings.checkpoint_every, self.run
        if self.folder is None or every is None or run.place.shard != 0:
            return False
        last, run.checked_step = run.checked_step, run.barrier.step
        return run.checked_step // every > last // every

    def save(self, cut: Sequence[int]) -> None:
        """Write this shard's file of the checkpoint that holds just the pushes up to `cut`."""
        assert self.folder is not None
        run = self.run
        run.barrier.catch_up(cut)
        if run.barrier.cut() != cut:
            raise TimeoutError("[checkpoint] training went on before every shard was told to save")
        self._write(self.folder.at_cut(run.number, run.barrier.step, cut, run.place.shards))

    def save_final(self) -> None:
        """End the run, and write this shard's file of its final checkpoint."""
        run = self.run
        run.ended = True
        if self.folder is not None and run.had_trainer:
            checkpoint = self.folder.final(run.number, run.place.shards)
            if not checkpoint.file(run.place.shard).exists():
                self._write(checkpoint)

    def save_if_another_has_stopped(self) -> None:
        """Finish the final checkpoint that another server began, so its restart loses nothing."""
        run = self.run
        if self.folder and self.folder.final(run.number, run.place.shards).path.exists():
            # If this fails, the job goes back to an older checkpoint, and its trainers are told.
            with contextlib.suppress(ServerError):
                self.save_final()

    def count_traffic(self, received: int, sent: int, shared: bool) -> None:
        with self._traffic:
            self._received += received
            self._sent += sent
            self._shared += shared * (received + sent)

    def status(self) -> dict[str, Any]:
        self.apply_updates()
        barrier = self.run.barrier
        latest = self.folder and self.folder.latest()
        return {
            "comment": self.settings.comment,
            "mode": self.settings.mode,
            "staleness": self.settings.staleness,
            "step": barrier.step,
            "checkpoint_step": latest.step if latest else None,
            "latency": _summary(list(barrier.backlog.latencies)),
            "kept_waiting": [trainer.kept_waiting for trainer in barrier.trainers],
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
            "bytes_shared": self._shared,
        }

    def _write(self, checkpoint: Checkpoint) -> None:
        assert self.folder is not None
        run = self.run
        try:
            run.barrier.backlog.apply()
            checkpoint.write(run.place.shard, run.tables, run.barrier)
            self.folder.remove_old()
        except (OSError, MemoryError) as error:
            reason = str(error) or "out of memory"
            raise ServerError(f"[checkpoint] could not write {checkpoint.path}: {reason}") from None

    def _choose_run(self) -> tuple[int, str]:
        latest = self.folder and self.folder.latest()
        # The clock makes the number larger than that of a run which died before it saved anything.
        number = max(time.time_ns() // 1000, self.run.number + 1, latest.run + 1 if latest else 0)
        return number, latest.path.name if latest else ""


def _summary(latencies: list[float]) -> dict[str, Any] | None:
    if not latencies:
        return None
    return {"median": statistics.median(latencies), "max": max(latencies), "rounds": latencies}
