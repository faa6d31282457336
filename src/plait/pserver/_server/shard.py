"""A shard: the tables and the barrier behind one port. Its sessions take turns with it."""

import contextlib
import dataclasses
import statistics
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from plait.pserver._errors import DisconnectedError, ServerError
from plait.pserver._server.barrier import Barrier
from plait.pserver._server.checkpoint import Checkpoint, CheckpointFolder
from plait.pserver._server.restoring import OpenCheckpoint, step_of
from plait.pserver._server.storage import Parts, Tables
from plait.pserver._settings import Settings
from plait.pserver._views import View

_FINALS_TRIED = 3


class Place(NamedTuple):
    """Where a shard stands in its job's list of addresses."""

    shard: int
    shards: int


class Holder(Protocol):
    """The session that has a rank."""

    token: str

    def silent_for(self) -> float: ...


@dataclasses.dataclass
class Run:
    """A stretch of training. A new one starts, from a checkpoint, when a part has no copy left."""

    number: int
    base: str  # The name of the checkpoint that it started from, if any.
    job: str  # A random name, which lasts through restores.
    place: Place
    barrier: Barrier
    parts: Parts
    servers: str = ""  # Without replicas, a digest of the server processes that take part.
    view: View | None = None
    # The views in which the tables have been as they are now. A final checkpoint is written for
    # each, since a stop may come when only some shards have heard of the last.
    view_numbers: list[int] = dataclasses.field(default_factory=list)
    sessions: dict[int, Holder] = dataclasses.field(default_factory=dict)  # By rank.
    uncounted_steps: Sequence[int] = ()  # Each rank's, in a checkpoint that had no counters.
    checked_step: int = 0  # When `claim_checkpoint` last looked.
    era: int = 0  # A session lasts only while this stays the same.
    had_trainer: bool = False
    frozen: bool = False  # Nobody can join until a new view is installed.
    ended: bool = False

    @property
    def tables(self) -> Tables:
        """The shard's own part. Any others have the same names."""
        return self.parts[self.place.shard]

    @property
    def leads(self) -> bool:
        return self.place.shard == (0 if self.view is None else self.view.shards[0])


class Shard:
    def __init__(
        self, settings: Settings, boot: str, folder: CheckpointFolder | None, max_readers: int
    ) -> None:
        self.settings, self.folder, self.max_readers = settings, folder, max_readers
        self.boot = boot  # A random name, which changes when the server restarts.
        self.lock = threading.RLock()  # It guards everything but the counts of traffic.
        self.changed = threading.Condition(self.lock)
        self.run = self.load_run(0, "", "", Place(0, 1), [0])
        self.readers: set[object] = set()  # The sessions with rank=None.
        self.stopped = False
        self.paused_until = 0.0  # Until then, commits wait for a checkpoint to choose its cut.
        self.job = ""  # The first trainer fixes it, and the place. A reader's choice binds nobody.
        self._sleepers = 0
        self._identity: str | None = None
        self._traffic = threading.Lock()
        self._received = self._sent = self._shared = 0

    @property
    def shared_settings(self) -> dict[str, Any]:
        """Those that all the servers of a job must agree on."""
        settings, folder = self.settings, self.folder
        if folder and not (self.job and self._identity):  # It can change while servers start.
            self._identity = folder.identity()
        return {
            "num_gradient_servers": settings.trainers,
            "mode": settings.mode,
            "reduce": settings.reduce,
            "staleness": settings.staleness,
            "max_frame": settings.max_frame,
            "checkpoint_dir": self._identity,
            "checkpoint_every": folder and settings.checkpoint_every,
            "resume_rounds": folder and settings.resume_rounds,
        }

    def enter_run(
        self, place: Place, servers: str, job: str, chosen: tuple[int, str] | None
    ) -> Run:
        """Without replicas: switch to the run that a joining client is in, if that is another.

        Args:
            chosen: The run's number and base. Shard 0 chooses them, and gets `None`.
        """
        run = self.run
        if self.job and place != run.place:
            raise ValueError(
                "[connect] expected the addresses in the order that the first trainer gave, where "
                f"this is shard {run.place.shard} of {run.place.shards}, "
                f"got it as shard {place.shard} of {place.shards}"
            )
        if servers == run.servers and (chosen is None or chosen[0] == run.number):
            return run
        if self.job and self.folder is None:
            raise ServerError(
                "[connect] expected the servers that this job began with, but one is new, and "
                "there is no checkpoint_dir to restore its tables from; restart them all"
            )
        number, base = chosen or self.choose_run()
        if number < run.number and run.had_trainer:
            raise DisconnectedError("a newer run has begun")
        self.switch_to(self.load_run(number, base, job, place, [place.shard]))
        self.run.servers = servers
        return self.run

    def choose_run(self) -> tuple[int, str]:
        latest = self.folder and self.folder.latest()
        # The clock makes the number larger than that of a run which died before it saved anything.
        number = max(time.time_ns() // 1000, self.run.number + 1, latest.run + 1 if latest else 0)
        return number, latest.path.name if latest else ""

    def load_run(self, number: int, base: str, job: str, place: Place, held: list[int]) -> Run:
        """A run that holds these parts, as the checkpoint `base` has them."""
        if not base or self.folder is None:
            parts = {part: Tables() for part in held}
            return Run(number, base, job, place, Barrier(self.settings, parts), parts)
        with OpenCheckpoint(self.folder.named(base)) as saved:
            parts = {part: saved.load(part, place.shards) for part in held}
            barrier = Barrier(self.settings, parts, saved.steps, saved.edits)
            if self.settings.resume_rounds and (waiting := saved.waiting(parts, place.shards)):
                barrier.readmit_pushes(waiting)
            uncounted = () if saved.has_counters else barrier.steps()
        return Run(number, base, job, place, barrier, parts, uncounted_steps=uncounted)

    def switch_to(self, run: Run) -> None:
        self.end_sessions()
        self.run.ended, self.run, run.checked_step = True, run, run.barrier.step

    def end_sessions(self) -> None:
        self.run.era, self.paused_until = self.run.era + 1, 0.0
        self.changed.notify_all()

    def freeze(self) -> None:
        """Keep every client out until the replicas have a new view."""
        self.run.frozen = True
        self.end_sessions()

    def note_trainer(self) -> None:
        """From now on this shard may write checkpoints, so the folder must be its job's alone."""
        run = self.run
        if self.folder is not None:
            try:
                self.folder.claim(run.job)
            except OSError as error:
                raise ServerError(f"[connect] cannot write to checkpoint_dir: {error}") from None
            if run.leads and not run.had_trainer and self.choose_run()[1] != run.base:
                raise ValueError(
                    f"[connect] expected the newest checkpoint in {self.folder.path}, but another "
                    "job has saved one since these servers read it; restart them"
                )
        self.job, run.had_trainer = run.job, True

    def wait(self, seconds: float) -> None:
        """Let other sessions work, until something has changed."""
        self._sleepers += 1
        try:
            self.changed.wait(seconds)
        finally:
            self._sleepers -= 1

    def apply_updates(self) -> None:
        """Apply what is due, and wake the sessions that wait for it."""
        if self._sleepers:  # Even waking nobody takes time.
            self.changed.notify_all()
        try:
            self.run.barrier.backlog.apply()
        except MemoryError:
            return  # The next request tries again, and reports it.

    def claim_checkpoint(self) -> bool:
        """True for one caller each time that a periodic checkpoint falls due."""
        every, run = self.settings.checkpoint_every, self.run
        if self.folder is None or every is None or not run.leads:
            return False
        last, run.checked_step = run.checked_step, run.barrier.step
        return run.checked_step // every > last // every

    def reach(self, cut: Sequence[int]) -> bool:
        """Bring the tables to hold just the pushes up to `cut`. Gives False if they are past it."""
        barrier = self.run.barrier
        barrier.catch_up(cut)
        self.changed.notify_all()
        return barrier.cut() == cut

    def served_parts(self) -> list[int]:
        """Those that this shard reads for pulls, exports and checkpoints."""
        run = self.run
        return [run.place.shard] if run.view is None else run.view.served_by(run.place.shard)

    def save(self, cut: Sequence[int]) -> None:
        """Write this shard's files of the checkpoint that holds just the pushes up to `cut`."""
        assert self.folder is not None
        run = self.run
        if not self.reach(cut):
            raise TimeoutError("[checkpoint] training went on before every shard was told to save")
        number = run.number if run.view is None else run.view.number
        checkpoint = self.folder.at_cut(number, run.barrier.step, cut, run.place.shards)
        self._write(checkpoint, self.served_parts())

    def save_final(self) -> None:
        """End the run, and write what its final checkpoint lacks of this shard's parts."""
        run = self.run
        run.ended = True
        self.end_sessions()
        for checkpoint in self._finals() if run.had_trainer else ():
            if missing := [part for part in run.parts if not checkpoint.file(part).exists()]:
                self._write(checkpoint, missing)
            if checkpoint.finished():
                break

    def save_if_another_has_stopped(self) -> None:
        """Finish the final checkpoint that another server began, so its restart loses nothing."""
        if any(checkpoint.path.exists() for checkpoint in self._finals()):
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
            "checkpoint_step": step_of(latest) if latest else None,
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
                    "bytes": sum(tables[name].bytes for tables in self.run.parts.values()),
                }
                for name, table in self.run.tables.items()
                if not table.spec.is_counter
            },
            "bytes_received": self._received,
            "bytes_sent": self._sent,
            "bytes_shared": self._shared,
        }

    def _finals(self) -> list[Checkpoint]:
        run, folder = self.run, self.folder
        numbers = run.view_numbers[::-1][:_FINALS_TRIED] or [run.number]
        return [folder.final(number, run.place.shards) for number in numbers] if folder else []

    def _write(self, checkpoint: Checkpoint, parts: list[int]) -> None:
        assert self.folder is not None
        run = self.run
        try:
            run.barrier.backlog.apply()
            for part in parts:
                checkpoint.write(part, run.parts[part], run.barrier)
            self.folder.remove_old()
        except (OSError, MemoryError) as error:
            reason = str(error) or "out of memory"
            raise ServerError(f"[checkpoint] could not write {checkpoint.path}: {reason}") from None


def _summary(latencies: list[float]) -> dict[str, Any] | None:
    if not latencies:
        return None
    return {"median": statistics.median(latencies), "max": max(latencies), "rounds": latencies}
