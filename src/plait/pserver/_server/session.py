"""What one client asks of one shard: a method for each kind of request."""

import math
import os
import resource
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from plait import _core
from plait._base import Array, describe
from plait.pserver._errors import DisconnectedError, ProtocolError, non_finite
from plait.pserver._server.barrier import Presence, Trainer
from plait.pserver._server.shard import Run, Shard
from plait.pserver._server.storage import DenseStorage, Gradient, Storage, make_storage
from plait.pserver._settings import LONGEST_WAIT
from plait.pserver._spec import Spec
from plait.pserver._wire import WHOLE, Message, Payload, field

# All in seconds.
_GLANCE = 0.1  # How often a waiting session looks whether its client is still there.
_HANDOVER = 2.0  # For a rank's last session to notice that its trainer has died.
_HOLD = 5.0  # For a trainer that has held the shards to tell them what to save.
_DECLARING = 5.0  # For the trainer that began to declare a table to finish.

Reply: TypeAlias = tuple[Message, Sequence[Array]]


class Session:
    STRANGERS_TIMEOUT = 10.0

    def __init__(self, shard: Shard, client_gone: Callable[[], bool]) -> None:
        self.timeout = self.STRANGERS_TIMEOUT  # The client's own, once it has joined.
        self.keeps_payload = False  # Whether a push that is not yet applied lies in the last one.
        self._shard, self._client_gone = shard, client_gone
        self._run: Run | None = None
        self._trainer: Trainer | None = None
        self._token = ""
        self._holding = False

    @property
    def joined(self) -> bool:
        return self._run is not None

    def answer(self, message: Message, payload: Payload) -> Reply:
        name = field(message, "op", str)
        handler = (_AFTER_JOINING if self.joined else _BEFORE_JOINING).get(name)
        if handler is None:
            raise ProtocolError(f"[pserver] expected a request that is due, got {describe(name)}")
        with self._shard.changed:
            self._check_current()
            return handler(self, message, payload)

    def progress(self) -> Message:
        """Goes with every reply, errors too, so that a client always knows where it stands."""
        if self._trainer is None or self._run is None:
            return {}
        return {"step": self._trainer.step, "left": self._run.barrier.left}

    def end(self) -> None:
        with self._shard.changed:
            self._release_hold()
            if self._run and self._trainer and self._run.sessions.get(self._trainer.rank) is self:
                del self._run.sessions[self._trainer.rank]
                self._run.barrier.lose(self._trainer)
                self._shard.changed.notify_all()

    def _hello(self, message: Message, payload: Payload) -> Reply:
        settings, folder = self._shard.settings, self._shard.folder
        shared = {
            "num_gradient_servers": settings.trainers,
            "mode": settings.mode,
            "reduce": settings.reduce,
            "staleness": settings.staleness,
            "max_frame": settings.max_frame,
            "checkpoint_dir": folder and folder.identity(),
        }
        return {"boot": self._shard.boot, "settings": shared}, ()

    def _status(self, message: Message, payload: Payload) -> Reply:
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        return {**self._shard.status(), "pid": os.getpid(), "peak_memory": peak}, ()

    def _join(self, message: Message, payload: Payload) -> Reply:
        shard, trainers = self._shard, self._shard.settings.trainers
        rank = None if message.get("rank") is None else field(message, "rank", int)
        if rank is not None and not 0 <= rank < trainers:
            raise ValueError(
                f"[connect] expected a rank below num_gradient_servers={trainers}, got {rank}"
            )
        index, count = field(message, "index", int), field(message, "count", int)
        timeout, left = field(message, "timeout", float), field(message, "left", list)
        if not (0 <= index < count and 0 < timeout <= LONGEST_WAIT):
            raise ProtocolError("[connect] expected a shard's index and a timeout within range")
        self._token = field(message, "token", str)
        leader = (field(message, "run", int), field(message, "base", str)) if index else None
        shard.take_part((index, count), field(message, "servers", str), leader)
        run = shard.run
        if rank is not None:
            self._take_rank(run, run.barrier.trainers[rank], left)
        self._run, self.timeout = run, timeout
        return {"run": run.number, "base": run.base}, ()

    def _take_rank(self, run: Run, trainer: Trainer, left: list[int]) -> None:
        def taken() -> bool:
            holder = run.sessions.get(trainer.rank)
            return holder is not None and holder._token != self._token

        if not self._wait(taken, _HANDOVER):
            raise ValueError(f"[connect] expected a free rank, but rank {trainer.rank} is in use")
        run.barrier.join(trainer)
        run.sessions[trainer.rank], self._trainer = self, trainer
        # A restore forgets who had left, but the trainers that lived through it remember.
        for other in run.barrier.trainers:
            if other.presence is Presence.EXPECTED and other.rank in left:
                run.barrier.leave(other)
        self._shard.changed.notify_all()

    def _resume(self, message: Message, payload: Payload) -> Reply:
        self._commit(field(message, "step", int))
        return {}, ()

    def _leave(self, message: Message, payload: Payload) -> Reply:
        trainer = self._own_trainer()
        self._shard.run.barrier.leave(trainer)
        del self._shard.run.sessions[trainer.rank]
        self._run = self._trainer = None
        self._shard.changed.notify_all()
        return {}, ()

    def _declare(self, message: Message, payload: Payload) -> Reply:
        try:
            spec = Spec(**field(message, "spec", dict))
        except (TypeError, OverflowError) as error:
            raise ProtocolError(f"[pserver] expected a table's declaration: {error}") from None
        tables, place = self._shard.run.tables, self._shard.place
        assert place is not None
        block = spec.block(*place)
        initial = payload.floats(0 if spec.sparse else block.stop - block.start, spec.width)
        payload.finish()
        if message.get("second"):  # Then the first one's values should be on every shard.
            self._wait(lambda: spec.name not in tables, min(_DECLARING, self.timeout))
        if spec.name in tables:
            tables[spec.name].spec.check_same(spec)
            return {"second": True}, ()
        table = make_storage(spec, *place)
        if isinstance(table, DenseStorage):
            table.fill(initial)
        tables[spec.name] = table
        self._shard.changed.notify_all()
        return {"second": False}, ()

    def _describe(self, message: Message, payload: Payload) -> Reply:
        name, tables = field(message, "name", str), self._shard.run.tables
        if not self._wait(lambda: name not in tables, self.timeout):
            raise TimeoutError(
                f"[table] waited {self.timeout:g} s for a trainer to declare {name!r}; "
                + _whereabouts(
                    [t for t in self._shard.run.barrier.trainers if t is not self._trainer]
                )
            )
        return {"spec": tables[name].spec.to_json()}, ()

    def _exchange(self, message: Message, payload: Payload) -> Reply:
        """Any of: stage a push, commit it, pull. All is checked before anything changes."""
        barrier, reply = self._shard.run.barrier, {}
        pushes = [self._read_push(entry, payload) for entry in _entries(message, "push", 3)]
        pulls = [self._read_rows(entry, payload) for entry in _entries(message, "pull", 2)]
        payload.finish()
        if len(pushes) > 1 and len({push.table for push in pushes}) != len(pushes):
            raise ProtocolError("[push] expected each table once in a push")
        self._check_reply_size(pulls)
        if "stage" in message:
            self._stage(field(message, "stage", int), pushes)
        if "commit" in message:
            self._commit(field(message, "commit", int))
        if (trainer := self._trainer) is not None:
            if pulls:
                self._wait_for_trainers("pull", barrier.holding_pull, trainer)
            in_step = "commit" in message and not barrier.holding_pull(trainer)
            if in_step and self._shard.claim_checkpoint():
                reply["checkpoint"] = True
            if pushes:
                self.keeps_payload = trainer.staged is not None or trainer.pending is not None
        return reply, [table.read(ids) for table, ids in pulls]

    def _stage(self, step: int, pushes: list[Gradient]) -> None:
        trainer = self._own_trainer()
        if step <= trainer.step:
            return  # A retry.
        if step != trainer.step + 1:
            raise ProtocolError(f"[push] expected step {trainer.step + 1}, got {step}")
        self._wait_for_trainers("push", self._shard.run.barrier.holding_push, trainer)
        trainer.staged = [
            Gradient(table, lr, table.locate(ids), values) for table, lr, ids, values in pushes
        ]
        self.keeps_payload = True

    def _commit(self, step: int) -> None:
        trainer = self._own_trainer()
        if self._shard.held_until:
            self._wait(self._held, _HOLD)
        self._shard.run.barrier.commit(trainer, step)
        self._shard.changed.notify_all()

    def _hold(self, message: Message, payload: Payload) -> Reply:
        barrier = self._shard.run.barrier
        if self._shard.folder is None:
            raise ValueError("[checkpoint] expected servers with a checkpoint_dir, got none")
        self._wait_for_trainers("checkpoint", barrier.holding_pull, self._own_trainer())
        self._wait(self._held, _HOLD)
        self._shard.held_until, self._holding = time.monotonic() + _HOLD, True
        return {"cut": barrier.cut()}, ()

    def _save(self, message: Message, payload: Payload) -> Reply:
        cut = field(message, "cut", list)
        if not self._holding or [*map(type, cut)] != [int] * self._shard.settings.trainers:
            raise ProtocolError("[checkpoint] expected a hold, and then a step for each trainer")
        self._release_hold()
        self._shard.save(cut)
        return {}, ()

    def _held(self) -> bool:
        return time.monotonic() < self._shard.held_until

    def _release_hold(self) -> None:
        if self._holding:
            self._shard.held_until, self._holding = 0.0, False
            self._shard.changed.notify_all()

    def _read_rows(self, entry: list[Any], payload: Payload) -> tuple[Storage, Array | None]:
        name, rows = entry[:2]
        if type(name) is not str or type(rows) is not int:
            raise ProtocolError(f"[pserver] expected a name and a count, got {describe(entry)}")
        table = self._shard.run.tables.get(name)
        if table is None:
            raise ValueError(f"[pserver] expected a table that is declared, got {describe(name)}")
        ids = None if rows == WHOLE else payload.ids(rows)
        table.check(ids)
        return table, ids

    def _read_push(self, entry: list[Any], payload: Payload) -> Gradient:
        """With ids in the place of places: finding those makes rows, so it comes last."""
        table, ids = self._read_rows(entry, payload)
        values = payload.floats(table.rows if ids is None else len(ids), table.spec.width)
        lr = entry[2]
        if type(lr) is not float or not 0 <= lr < math.inf:
            raise ProtocolError(f"[push] expected a learning rate, got {describe(lr)}")
        if not np.isfinite(_core.euclidean_norm(values)):
            raise non_finite(table.spec.name)
        return Gradient(table, lr, ids, values)

    def _check_reply_size(self, pulls: list[tuple[Storage, Array | None]]) -> None:
        size = sum([4 * t.spec.width * (t.rows if ids is None else len(ids)) for t, ids in pulls])
        if size > self._shard.settings.max_frame:
            raise ValueError(
                f"[pull] expected at most max_frame={self._shard.settings.max_frame:,} bytes "
                f"from one shard, got {size:,}"
            )

    def _own_trainer(self) -> Trainer:
        if self._trainer is None:
            raise ValueError("[pserver] expected a trainer, got a client with rank=None")
        return self._trainer

    def _check_current(self) -> None:
        run, trainer = self._shard.run, self._trainer
        replaced = trainer is not None and run.sessions.get(trainer.rank) is not self
        if self._shard.stopped or replaced or (self._run is not None and self._run is not run):
            raise DisconnectedError("this session is over")

    def _wait(self, blocked: Callable[[], object], seconds: float) -> bool:
        """Let other sessions work until `blocked()` ends. False if the time ends first."""
        deadline, run = time.monotonic() + seconds, self._shard.run
        while blocked():
            if (remaining := deadline - time.monotonic()) <= 0:
                return False
            self._shard.changed.wait(min(remaining, _GLANCE))
            self._check_current()
            if run is not self._shard.run or self._client_gone():
                raise DisconnectedError("this session is over")
        return True

    def _wait_for_trainers(
        self, operation: str, holding: Callable[[Trainer], list[Trainer]], trainer: Trainer
    ) -> None:
        if not holding(trainer):
            return
        grace = self._shard.settings.rejoin_timeout

        def blocked() -> bool:
            others, since = holding(trainer), time.monotonic() - grace
            if dead := [t for t in others if t.presence is Presence.LOST and t.lost_at <= since]:
                raise TimeoutError(
                    f"[{operation}] {_whereabouts(dead)}, and did not rejoin within {grace:g} s"
                )
            return bool(others)

        if not self._wait(blocked, self.timeout):
            raise TimeoutError(
                f"[{operation}] rank {trainer.rank} waited {self.timeout:g} s at step "
                f"{trainer.step}: {_whereabouts(holding(trainer))}"
            )


def _entries(message: Message, name: str, length: int) -> list[list[Any]]:
    entries = field(message, name, list) if name in message else []
    for entry in entries:
        if type(entry) is not list or len(entry) != length:
            raise ProtocolError(f"[{name}] expected {length} fields, got {describe(entry)}")
    return entries


def _whereabouts(trainers: list[Trainer]) -> str:
    phrases = {
        Presence.EXPECTED: "rank {rank} has not connected",
        Presence.CONNECTED: "rank {rank} is still at step {step}",
        Presence.LOST: "rank {rank} died or lost its connection at step {step}",
        Presence.LEFT: "rank {rank} has left",
    }
    told = [phrases[t.presence].format(rank=t.rank, step=t.step) for t in trainers[:16]]
    more = [f"and {len(trainers) - 16} more"] if len(trainers) > 16 else []
    return ", ".join(told + more) or "there is no other trainer"


_BEFORE_JOINING = {"hello": Session._hello, "status": Session._status, "join": Session._join}
_AFTER_JOINING = {
    "exchange": Session._exchange,
    "resume": Session._resume,
    "declare": Session._declare,
    "describe": Session._describe,
    "hold": Session._hold,
    "save": Session._save,
    "leave": Session._leave,
}
