"""What one client asks of one shard: a method for each kind of request."""

import os
import resource
import sys
import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

from plait._base import Array, describe
from plait.pserver._errors import DisconnectedError, ProtocolError
from plait.pserver._server.barrier import Presence, Stream, Trainer
from plait.pserver._server.requests import Selection, read_cut, read_pulls, read_push, read_rates
from plait.pserver._server.shard import Place, Run, Shard
from plait.pserver._server.storage import DenseStorage, SparseStorage, Storage, make_storage
from plait.pserver._server.updates import Push
from plait.pserver._settings import LONGEST_WAIT
from plait.pserver._spec import Spec
from plait.pserver._wire import DELETE, DROP, Message, Payload, field

# All in seconds.
TIMEOUT_BEFORE_JOINING = 10.0
_POLL_INTERVAL = 0.1  # How often a waiting session checks that its client is still there.
_RANK_WAIT = 2.0  # For a rank's last session to notice that its trainer has died.
_PAUSE_LIMIT = 5.0  # For a trainer that has paused the shards to tell them what to save.
_DECLARATION_WAIT = 5.0  # For the trainer that began to declare a table to finish.

Reply: TypeAlias = tuple[Message, Sequence[Array]]


class Session:
    """It lasts as long as one connection. A client that reconnects gets a new one.

    Attributes:
        timeout: The longest wait, which is the client's own once it has joined.
        keeps_payload: Whether the last request's arrays are still needed, by a push that waits.
        update_due: Whether the last request left an update for `after_reply`.
        outbox: The shared memory for the reply to this request, if any.
    """

    def __init__(self, shard: Shard, client_gone: Callable[[], bool]) -> None:
        self.timeout = TIMEOUT_BEFORE_JOINING
        self.keeps_payload = self.update_due = False
        self.outbox: Array | None = None
        self._shard, self._client_gone = shard, client_gone
        self._run: Run | None = None
        self._trainer: Trainer | None = None
        self._token = ""
        self._pausing = False
        # What a reader declared before any trainer did. Only that reader sees these.
        self._private_tables: dict[str, Storage] = {}

    @property
    def joined(self) -> bool:
        return self._run is not None

    def answer(self, message: Message, payload: Payload) -> Reply:
        name = field(message, "op", str)
        handler = (_AFTER_JOINING if self.joined else _BEFORE_JOINING).get(name)
        if handler is None:
            raise ProtocolError(f"[pserver] expected a request that is due, got {describe(name)}")
        with self._shard.lock:
            self._check_current()
            return handler(self, message, payload)

    def after_reply(self) -> None:
        """Apply the push that was just accepted, while its trainer goes on to send the next."""
        self.update_due = False
        with self._shard.lock:
            self._shard.apply_updates()

    def add_progress(self, reply: Message) -> None:
        """This goes with every reply, errors too, so that a client always knows where it stands."""
        if self._run is None:
            return
        barrier, trainer = self._run.barrier, self._trainer
        if trainer is not None:
            reply["step"] = trainer.step
            if trainer.edits.step:
                reply["edits"] = trainer.edits.step
            if barrier.left:
                reply["left"] = barrier.left
        if barrier.lost and self._run.place.shards > 1:
            with self._shard.lock:
                reply["lost"] = [(at, barrier.streams[at].step) for at in barrier.lost_streams()]

    def end(self) -> None:
        with self._shard.changed:
            self._end_pause()
            self._shard.readers.discard(self)
            if self._run and self._trainer and self._run.sessions.get(self._trainer.rank) is self:
                del self._run.sessions[self._trainer.rank]
                self._run.barrier.lose(self._trainer)
                self._shard.changed.notify_all()

    def _hello(self, message: Message, payload: Payload) -> Reply:
        # A client greets every shard before it joins any, and so before a checkpoint is chosen.
        self._shard.save_if_another_has_stopped()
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
        place = Place(field(message, "index", int), field(message, "count", int))
        timeout, left = field(message, "timeout", float), field(message, "left", list)
        if not (0 <= place.shard < place.shards and 0 < timeout <= LONGEST_WAIT):
            raise ProtocolError("[connect] expected a shard's index and a timeout within range")
        if rank is None and len(shard.readers) >= shard.max_readers:
            raise ConnectionRefusedError(
                f"[connect] expected at most {shard.max_readers} clients with rank=None, got one "
                "more; close some, or let threads share one"
            )
        if self._client_gone():  # It gave up, and this must not displace its next connection.
            raise DisconnectedError("this session is over")
        self._token = field(message, "token", str)
        chosen = (field(message, "run", int), field(message, "base", str)) if place.shard else None
        run = shard.enter_run(place, field(message, "servers", str), chosen)
        if run.ended:
            raise DisconnectedError("this run is over")
        if rank is None:
            shard.readers.add(self)
        else:
            self._take_rank(run, run.barrier.trainers[rank], left)
        self._run, self.timeout = run, timeout
        own = [run.last_commits.get((self._token, edit), 0) for edit in (False, True)]
        return {"run": run.number, "base": run.base, "own": own}, ()

    def _take_rank(self, run: Run, trainer: Trainer, left: list[int]) -> None:
        """From here on, no request of the rank's earlier session has any effect."""

        def taken() -> bool:
            holder = run.sessions.get(trainer.rank)
            return isinstance(holder, Session) and holder._token != self._token

        if not self._wait(taken, _RANK_WAIT):
            raise ValueError(f"[connect] expected a free rank, but rank {trainer.rank} is in use")
        self._shard.note_trainer()
        run.barrier.join(trainer)
        run.sessions[trainer.rank], self._trainer = self, trainer
        # A restore forgets who had left, but the trainers that lived through it remember.
        for other in run.barrier.trainers:
            if other.presence is Presence.EXPECTED and other.rank in left:
                run.barrier.leave(other)
        self._shard.apply_updates()

    def _resume(self, message: Message, payload: Payload) -> Reply:
        """Complete the trainer's last push or edit if any shard committed it, or else drop it."""
        trainer = self._own_trainer()
        self._commit(trainer, field(message, "step", int))
        self._commit(trainer.edits, field(message, "edits", int))
        trainer.unstage()
        self._shard.apply_updates()
        tables = self._shard.run.tables
        return {"rates": {name: table.rate_of(trainer.rank) for name, table in tables.items()}}, ()

    def _complete(self, message: Message, payload: Payload) -> Reply:
        """Commit what other shards got from trainers which have since died."""
        barrier = self._shard.run.barrier
        cut = read_cut(message, len(barrier.streams))
        for place in barrier.lost_streams():
            self._commit(barrier.streams[place], cut[place])
        self._shard.apply_updates()
        return {}, ()

    def _leave(self, message: Message, payload: Payload) -> Reply:
        trainer = self._own_trainer()
        self._set_rates(self._rates_in(message))
        self._shard.run.barrier.leave(trainer)
        del self._shard.run.sessions[trainer.rank]
        self._run = self._trainer = None
        self._shard.apply_updates()
        return {}, ()

    def _declare(self, message: Message, payload: Payload) -> Reply:
        try:
            spec = Spec(**field(message, "spec", dict))
        except (TypeError, OverflowError) as error:
            raise ProtocolError(f"[pserver] expected a table's declaration: {error}") from None
        tables, place = self._shard.run.tables, self._shard.run.place
        block = spec.block(*place)
        initial = payload.floats(0 if spec.sparse else block.stop - block.start, spec.width)
        payload.finish()
        if "drops" in message:  # As shard 0 counted them, when it got this declaration.
            drops = field(message, "drops", int)
            self._catch_up_drops(spec.name, drops)
            if drops < tables.drops[spec.name] or (message.get("again") and spec.name in tables):
                return {"exists": True}, ()
        if message.get("exists"):  # On shard 0, so that trainer's values should count here too.
            self._wait(lambda: spec.name not in tables, min(_DECLARATION_WAIT, self.timeout))
        if exists := spec.name in tables:
            table = tables[spec.name]
            # A reader applies no rule, so only the shape has to agree.
            (table.spec.check_same if self._trainer else table.spec.check_same_shape)(spec)
        else:
            table = make_storage(spec, *place)
            if isinstance(table, DenseStorage):
                table.assign(None, initial)
            (tables if self._trainer else self._private_tables).setdefault(spec.name, table)
            self._shard.changed.notify_all()
        return {"exists": exists, **self._about(table)}, ()

    def _catch_up_drops(self, name: str, drops: int) -> None:
        """Commit a drop that shard 0 has applied, so that it cannot hit the table's successor."""
        run = self._shard.run
        for edits in [trainer.edits for trainer in run.barrier.trainers]:
            staged = [(change.table.spec.name, change.action) for change in edits.staged or ()]
            if run.tables.drops[name] < drops and (name, DROP) in staged:
                self._commit(edits, edits.step + 1)
                self._shard.apply_updates()

    def _describe(self, message: Message, payload: Payload) -> Reply:
        name, run = field(message, "name", str), self._shard.run
        if not self._wait(lambda: name not in run.tables | self._private_tables, self.timeout):
            others = [trainer for trainer in run.barrier.trainers if trainer is not self._trainer]
            raise TimeoutError(
                f"[table] waited {self.timeout:g} s for a trainer to declare {name!r}; "
                + _describe_trainers(others)
            )
        table = self._table(name)
        return {"spec": table.spec.to_json(), **self._about(table)}, ()

    def _list(self, message: Message, payload: Payload) -> Reply:
        """Each table's declaration, and for a sparse one the number of slots to scan."""
        self._wait_for_own_round()
        listed = [
            (table.spec.to_json(), table.slots if isinstance(table, SparseStorage) else 0)
            for table in (self._private_tables | self._shard.run.tables).values()
        ]
        return {"tables": listed}, ()

    def _scan(self, message: Message, payload: Payload) -> Reply:
        self._wait_for_own_round()
        table = self._table(field(message, "name", str))
        first, count = field(message, "first", int), field(message, "count", int)
        fits = 0 <= first < 1 << 32 and 0 <= 8 * count <= self._reply_limit()
        if not (fits and isinstance(table, SparseStorage)):
            raise ProtocolError("[ids] expected a sparse table, and slots within range")
        ids, found = table.scan(first, count)
        return {"found": found}, [ids]

    def _exchange(self, message: Message, payload: Payload) -> Reply:
        """Any of: stage a push or edit, commit it, pull. All is checked before anything changes."""
        shard, trainer, reply = self._shard, self._trainer, {}
        barrier, edit = shard.run.barrier, "edit" in message
        summed = shard.settings.trainers if barrier.sync and not barrier.mean else 1
        push = read_push(message, payload, self._table, summed)
        pulls = read_pulls(message, payload, self._table, self._reply_limit())
        rates = self._rates_in(message) if "rates" in message else []
        payload.finish()
        if "stage" in message:
            self._stage(field(message, "stage", int), edit, push, rates)
        if "commit" in message:
            trainer = self._own_trainer()
            self._commit(trainer.edits if edit else trainer, field(message, "commit", int))
            shard.run.last_commits[self._token, edit] = message["commit"]
            if pulls or edit:
                shard.apply_updates()
            else:
                self.update_due = True
        weights = self._read(pulls) if pulls else []
        if "commit" in message and trainer and not barrier.blocking_pull(trainer):
            if shard.claim_checkpoint():
                reply["checkpoint"] = True
            if trainer.staged is None and trainer.edits.staged is None and not barrier.backlog:
                self.keeps_payload = False
        return reply, weights

    def _read(self, pulls: list[Selection]) -> list[Array]:
        self._wait_for_own_round()
        room, weights = None if self.outbox is None else Payload(self.outbox), []
        for table, ids, rows in pulls:
            if self._shard.run.tables.drops:  # One may have been dropped during the wait.
                self._check_not_dropped(table)
            out = None if room is None else room.floats(rows, table.spec.width)
            weights.append(table.read(ids, store=self._trainer is not None, out=out))
        return weights

    def _stage(self, step: int, edit: bool, push: Push, rates: list[tuple[Storage, float]]) -> None:
        trainer, barrier = self._own_trainer(), self._shard.run.barrier
        stream = trainer.edits if edit else trainer
        if step <= stream.step:
            return  # It has been committed already.
        if step != stream.step + 1:
            raise ProtocolError(f"[push] expected number {stream.step + 1}, got {step}")
        if edit:  # So it falls between the same two rounds on every shard.
            self._wait_for_trainers("edit", barrier.blocking_pull, trainer)
        else:
            self._wait_for_trainers("push", barrier.blocking_push, trainer)
        barrier.backlog.apply()
        if rates:
            self._set_rates(rates)
        for change in push:
            table = change.table
            if change.ids is not None and isinstance(table, SparseStorage):
                self._check_not_dropped(table)
                table.reserve(0 if change.action == DELETE else len(change.ids))
            if type(change.action) is float:
                table.rates[trainer.rank] = change.action
        trainer.unstage()
        stream.staged, trainer.pushed_at, self.keeps_payload = push, time.monotonic(), True

    def _commit(self, stream: Stream, step: int) -> None:
        if self._shard.paused_until and step > stream.step:
            self._wait(self._paused, _PAUSE_LIMIT)
        self._shard.run.barrier.commit(stream, step)

    def _pause(self, message: Message, payload: Payload) -> Reply:
        """The first half of a checkpoint: hold back commits, and report this shard's cut."""
        barrier = self._shard.run.barrier
        if self._shard.folder is None:
            raise ValueError("[checkpoint] expected servers with a checkpoint_dir, got none")
        self._set_rates(self._rates_in(message))
        self._wait_for_trainers("checkpoint", barrier.blocking_pull, self._own_trainer())
        self._wait(self._paused, _PAUSE_LIMIT)
        self._shard.paused_until, self._pausing = time.monotonic() + _PAUSE_LIMIT, True
        return {"cut": barrier.cut()}, ()

    def _save(self, message: Message, payload: Payload) -> Reply:
        cut = read_cut(message, len(self._shard.run.barrier.streams))
        if not self._pausing:
            raise ProtocolError("[checkpoint] expected a pause before the order to save")
        self._end_pause()
        self._shard.save(cut)
        return {}, ()

    def _paused(self) -> bool:
        return time.monotonic() < self._shard.paused_until

    def _end_pause(self) -> None:
        if self._pausing:
            self._shard.paused_until, self._pausing = 0.0, False
            self._shard.changed.notify_all()

    def _table(self, name: str) -> Storage:
        table = self._shard.run.tables.get(name)
        if table is not None and not self._private_tables:
            return table
        private = self._private_tables.get(name)
        if table is not None and private is not None:
            table.spec.check_same_shape(private.spec)
        if (found := table or private) is None:
            if name in self._shard.run.tables.drops:
                raise _dropped(name)
            raise ValueError(f"[pserver] expected a table that is declared, got {describe(name)}")
        return found

    def _check_not_dropped(self, table: Storage) -> None:
        if not self._shard.run.tables.has(table) and table not in self._private_tables.values():
            raise _dropped(table.spec.name)

    def _reply_limit(self) -> int:
        limit = self._shard.settings.max_frame
        return limit if self.outbox is None else min(limit, len(self.outbox))

    def _own_trainer(self) -> Trainer:
        if self._trainer is None:
            raise ValueError("[pserver] expected a trainer, got a client with rank=None")
        return self._trainer

    def _about(self, table: Storage) -> Message:
        lr = table.rate_of(None if self._trainer is None else self._trainer.rank)
        return {"lr": lr, "drops": self._shard.run.tables.drops[table.spec.name]}

    def _rates_in(self, message: Message) -> list[tuple[Storage, float]]:
        tables = self._shard.run.tables
        return read_rates(message, self._table, tables.drops.keys() - tables.keys())

    def _set_rates(self, rates: list[tuple[Storage, float]]) -> None:
        rank = self._own_trainer().rank
        for table, lr in rates:
            table.rates[rank] = lr

    def _check_current(self) -> None:
        run, trainer = self._run, self._trainer
        replaced = run and trainer and run.sessions.get(trainer.rank) is not self
        if self._shard.stopped or replaced or (run and run.ended):
            raise DisconnectedError("this session is over")

    def _wait(self, blocked: Callable[[], object], seconds: float) -> bool:
        """Let other sessions work until `blocked()` is false. Gives False if time runs out."""
        deadline, run = time.monotonic() + seconds, self._shard.run
        while blocked():
            if (remaining := deadline - time.monotonic()) <= 0:
                return False
            self._shard.changed.wait(min(remaining, _POLL_INTERVAL))
            self._check_current()
            if run.ended or self._client_gone():
                raise DisconnectedError("this session is over")
        return True

    def _wait_for_own_round(self) -> None:
        barrier = self._shard.run.barrier
        if self._trainer is not None:
            self._wait_for_trainers("pull", barrier.blocking_pull, self._trainer)
        barrier.backlog.apply()

    def _wait_for_trainers(
        self, operation: str, blocking: Callable[[Trainer], list[Trainer]], trainer: Trainer
    ) -> None:
        if not (others := blocking(trainer)):
            return
        grace, start = self._shard.settings.rejoin_timeout, time.monotonic()

        def blocked() -> bool:
            nonlocal others
            now = time.monotonic()
            for other in others:
                other.count_wait(start, now)
            others, since = blocking(trainer), now - grace
            if dead := [t for t in others if t.presence is Presence.LOST and t.lost_at <= since]:
                raise TimeoutError(
                    f"[{operation}] {_describe_trainers(dead)}, "
                    f"and did not rejoin within {grace:g} s"
                )
            return bool(others)

        if not self._wait(blocked, self.timeout):
            raise TimeoutError(
                f"[{operation}] rank {trainer.rank} waited {self.timeout:g} s at step "
                f"{trainer.step}: {_describe_trainers(blocking(trainer))}"
            )


def _dropped(name: str) -> ValueError:
    return ValueError(f"[pserver] expected a table that exists, but {name!r} has been dropped")


def _describe_trainers(trainers: list[Trainer]) -> str:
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
    "complete": Session._complete,
    "declare": Session._declare,
    "describe": Session._describe,
    "list": Session._list,
    "scan": Session._scan,
    "pause": Session._pause,
    "save": Session._save,
    "leave": Session._leave,
}
