"""What one client asks of one shard: a method for each kind of request."""

import os
import resource
import sys
import time
from collections.abc import Callable

from plait._base import Array, describe
from plait.pserver._errors import DisconnectedError, ProtocolError
from plait.pserver._server import sockets
from plait.pserver._server.barrier import Presence, Stream, Trainer
from plait.pserver._server.catalog import Catalog
from plait.pserver._server.replicas.member import PEER_REQUESTS, Peer, Replica
from plait.pserver._server.requests import (
    Selection,
    read_cut,
    read_order,
    read_pulls,
    read_push,
    read_rates,
    read_stores,
)
from plait.pserver._server.shard import Place, Run
from plait.pserver._server.snapshots import Snapshots
from plait.pserver._server.storage import SparseStorage, Storage
from plait.pserver._server.updates import Push, measure
from plait.pserver._settings import LONGEST_WAIT
from plait.pserver._spec import Spec
from plait.pserver._wire import DELETE, DROP, Channel, Message, Payload, Reply, field

# All in seconds.
TIMEOUT_BEFORE_JOINING = 10.0
_POLL_INTERVAL = 0.1  # How often a waiting session checks that its client is still there.
_RANK_WAIT = 2.0  # For a rank's last session to notice that its trainer has died.
_PAUSE_LIMIT = 5.0  # For a client that has paused the shards to tell them its cut.
_DECLARATION_WAIT = 5.0  # For the trainer that began to declare a table to finish.


class Session:
    """It lasts as long as one connection. A client that reconnects gets a new one.

    Attributes:
        timeout: The longest wait, which is the client's own once it has joined.
        keeps_payload: Whether the last request's arrays are still needed, by a push that waits.
        update_due: Whether the last request left an update for `after_reply`.
        outbox: The shared memory for the reply to this request, if any.
    """

    def __init__(self, replica: Replica, channel: Channel) -> None:
        self.timeout = TIMEOUT_BEFORE_JOINING
        self.keeps_payload = self.update_due = False
        self.outbox: Array | None = None
        self.token = ""  # It tells this client from a rival for its rank.
        self._replica, self._shard, self._channel = replica, replica.shard, channel
        # A client that waits for its reply sends nothing, so anything to read is the end.
        self._client_gone = channel.readable
        self._peer, self._snapshots = Peer(replica, self._client_gone), Snapshots()
        self._run: Run | None = None
        self._trainer: Trainer | None = None
        self._era = 0
        self._pause_end = 0.0  # Of the pause that this session began, if any.
        self._catalog = Catalog(self._shard.run, None)

    @property
    def joined(self) -> bool:
        return self._run is not None

    def answer(self, message: Message, payload: Payload) -> Reply:
        name = field(message, "op", str)
        if self._run is None:
            return self._answer_stranger(name, message)
        if (handler := _AFTER_JOINING.get(name)) is None:
            raise _not_due(name)
        with self._shard.lock:
            self._check_current()
            if "order" in message:
                self._follow_leader(message)
            reply, arrays = handler(self, message, payload)
            if "lead" in message:
                barrier = self._shard.run.barrier
                reply["order"] = barrier.order_after(field(message, "lead", int))
                reply["position"] = barrier.position
            return reply, arrays

    def silent_for(self) -> float:
        return sockets.silent_for(self._channel.socket)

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
            self._peer.end()
            self._snapshots.close()
            self._shard.readers.discard(self)
            if self._run and self._trainer and self._run.sessions.get(self._trainer.rank) is self:
                del self._run.sessions[self._trainer.rank]
                self._run.barrier.lose(self._trainer)
                self._shard.changed.notify_all()

    def _answer_stranger(self, name: str, message: Message) -> Reply:
        if name == "hello" and not self._shard.stopped:
            return self._replica.state(), ()
        with self._shard.lock:
            if name != "watch":  # A partner must see this server end, and not just hang up.
                self._check_current()
            if name in PEER_REQUESTS:
                return self._peer.answer(name, message)
            if name not in _BEFORE_JOINING:
                raise _not_due(name)
            return _BEFORE_JOINING[name](self, message), ()

    def _prepare(self, message: Message) -> Message:
        """Every shard gets this before a checkpoint is chosen to start from."""
        self._shard.save_if_another_has_stopped()
        number, base = self._shard.choose_run()
        return {"next": number, "base": base}

    def _status(self, message: Message) -> Message:
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        process = {"pid": os.getpid(), "peak_memory": peak}
        return self._shard.status() | self._replica.status() | process

    def _join(self, message: Message) -> Message:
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
        self.token = field(message, "token", str)
        run = self._enter_run(message, place)
        era = run.era
        if rank is None:
            shard.readers.add(self)
        else:
            self._take_rank(run, run.barrier.trainers[rank], left)
        self._run, self._era, self.timeout = run, era, timeout
        self._catalog = Catalog(run, rank)
        own = [run.barrier.last_commits.get((self.token, edit), 0) for edit in (False, True)]
        return {"run": run.number, "base": run.base, "job": run.job, "own": own}

    def _enter_run(self, message: Message, place: Place) -> Run:
        run, view = self._shard.run, self._replica.view
        if (view and view.number) != message.get("view"):
            raise DisconnectedError("the replicas have another view")
        if view is None:
            names = field(message, "servers", str), field(message, "job", str)
            first = place.shard == 0
            chosen = None if first else (field(message, "run", int), field(message, "base", str))
            run = self._shard.enter_run(place, *names, chosen)
        elif run.view is view:
            sockets.probe_often(self._channel.socket)
        if run.ended or run.frozen or run.view is not view:
            raise DisconnectedError("this run is over")
        return run

    def _take_rank(self, run: Run, trainer: Trainer, left: list[int]) -> None:
        """From here on, no request of the rank's earlier session has any effect."""

        def taken() -> bool:
            holder = run.sessions.get(trainer.rank)
            return holder is not None and holder.token != self.token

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
        run = self._shard.run
        del run.view_numbers[:-1]  # A trainer has joined every shard, so all have the last view.
        if not message.get("restored"):
            return {}, ()
        return {"rates": {name: t.rate_of(trainer.rank) for name, t in run.tables.items()}}, ()

    def _follow_leader(self, message: Message) -> None:
        streams = self._shard.run.barrier.streams
        for place, step in read_order(message, len(streams)):
            self._commit(streams[place], step)
        if "commit" not in message:
            self._shard.apply_updates()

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
        self._set_rates(read_rates(message, self._shard.run.parts))
        self._shard.run.barrier.leave(trainer)
        for edit in False, True:
            self._shard.run.barrier.last_commits.pop((self.token, edit), None)
        del self._shard.run.sessions[trainer.rank]
        self._run = self._trainer = None
        self._shard.apply_updates()
        return {}, ()

    def _declare(self, message: Message, payload: Payload) -> Reply:
        try:
            spec = Spec(**field(message, "spec", dict))
        except (TypeError, OverflowError) as error:
            raise ProtocolError(f"[pserver] expected a table's declaration: {error}") from None
        run, name = self._shard.run, spec.name
        tables, blocks = run.tables, [spec.block(part, run.place.shards) for part in run.parts]
        initial = [
            payload.floats(0 if spec.sparse else b.stop - b.start, spec.width) for b in blocks
        ]
        payload.finish()
        drops = tables.drops[name]
        if "drops" in message:  # As the first shard counted them, when it got this declaration.
            drops = field(message, "drops", int)
            self._catch_up_drops(name, drops)
            if drops < tables.drops[name] or (message.get("again") and name in tables):
                return {"exists": True}, ()
        if message.get("exists"):  # On the first shard, so that trainer's values should count here.
            arrived = self._wait(lambda: name not in tables, min(_DECLARATION_WAIT, self.timeout))
            if not arrived and run.view is not None and self._trainer is not None:
                self._shard.freeze()  # The copies could differ. A new view has none of them.
                raise DisconnectedError("a declaration was cut short")
        if exists := name in tables:
            table = tables[name]
            # A reader applies no rule, so only the shape has to agree.
            (table.spec.check_same if self._trainer else table.spec.check_same_shape)(spec)
        else:
            table = self._catalog.add(spec, drops, initial)
            self._shard.changed.notify_all()
        return {"exists": exists, **self._about(table)}, ()

    def _catch_up_drops(self, name: str, drops: int) -> None:
        """Commit a drop that the first shard has applied, before it can hit the successor."""
        run = self._shard.run
        for edits in [trainer.edits for trainer in run.barrier.trainers]:
            staged = [(change.table.spec.name, change.action) for change in edits.staged or ()]
            if run.tables.drops[name] < drops and (name, DROP) in staged:
                self._commit(edits, edits.step + 1)
                self._shard.apply_updates()

    def _describe(self, message: Message, payload: Payload) -> Reply:
        name, run = field(message, "name", str), self._shard.run
        if not self._wait(lambda: name not in self._catalog, self.timeout):
            others = [trainer for trainer in run.barrier.trainers if trainer is not self._trainer]
            raise TimeoutError(
                f"[table] waited {self.timeout:g} s for a trainer to declare {name!r}; "
                + _describe_trainers(others)
            )
        table = self._catalog.latest(name)
        return {"spec": table.spec.to_json(), **self._about(table)}, ()

    def _snapshot(self, message: Message, payload: Payload) -> Reply:
        """Keep tables as they are now, or at a cut, for `read`. It gives their declarations."""
        run, names = self._shard.run, message.get("names")
        if "cut" not in message:
            self._wait_for_own_round()
        elif not self._shard.reach(self._take_cut(message)):
            return {}, ()
        run.barrier.backlog.apply()
        if names is None:
            names = self._catalog.names()
        elif {*map(type, field(message, "names", list))} - {str}:
            raise ProtocolError(f"[export] expected the names of tables, got {describe(names)}")
        served, listed, kept = self._shard.served_parts(), [], []
        for name in dict.fromkeys(names):
            if name in self._catalog:
                parts = [self._catalog.latest(name, part) for part in served]
                spec, drops = self._catalog.latest(name).spec, run.tables.drops[name]
                listed.append((spec.to_json(), drops, [table.rows for table in parts]))
                kept += parts
        if "token" in message:
            self._snapshots.take(field(message, "token", str), kept)
        return {"tables": listed}, ()

    def _read_snapshot(self, message: Message, payload: Payload) -> Reply:
        return {}, [self._snapshots.read(message, self._reply_limit())]

    def _release(self, message: Message, payload: Payload) -> Reply:
        self._snapshots.release(field(message, "token", str))
        return {}, ()

    def _exchange(self, message: Message, payload: Payload) -> Reply:
        """Any of: stage a push or edit, commit it, pull. All is checked before anything changes."""
        shard, trainer, reply = self._shard, self._trainer, Message()
        barrier, edit = shard.run.barrier, "edit" in message
        find = self._catalog.find
        summed = shard.settings.trainers if barrier.sync and not barrier.mean else 1
        push = read_push(message, payload, find, summed) if "push" in message else []
        limit = self._reply_limit()
        pulls = read_pulls(message, payload, find, limit) if "pull" in message else []
        stores = read_stores(message, payload, find) if "store" in message else ()
        rates = read_rates(message, shard.run.parts) if "rates" in message else []
        payload.finish()
        if "stage" in message:
            self._stage(field(message, "stage", int), edit, push, rates)
        if "measure" in message:
            reply = self._measure_round()
        if "commit" in message:
            trainer = self._own_trainer()
            self._commit(trainer.edits if edit else trainer, field(message, "commit", int))
            if pulls or edit:
                shard.apply_updates()
            else:
                self.update_due = True
        weights = self._read(pulls) if pulls else []
        for table, ids, _ in stores:
            if trainer and ids is not None and isinstance(table, SparseStorage):
                self._catalog.check_not_dropped(table)
                table.touch(ids)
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
                self._catalog.check_not_dropped(table)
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
                self._catalog.check_not_dropped(table)
                table.reserve(0 if change.action == DELETE else len(change.ids))
            if type(change.action) is float:
                table.rates[trainer.rank] = change.action
        trainer.unstage()
        stream.staged, stream.author = push, (self.token, edit)
        trainer.pushed_at, self.keeps_payload = time.monotonic(), True

    def _measure_round(self) -> Message:
        """For clipping: wait until every trainer has staged its push, and measure their sum."""
        trainer, barrier = self._own_trainer(), self._shard.run.barrier
        self._shard.changed.notify_all()
        try:
            self._wait_for_trainers("push", barrier.blocking_measure, trainer)
        except TimeoutError:
            trainer.unstage()  # It may come back with another gradient.
            raise
        return measure(barrier.next_round(), barrier.mean, self._shard.served_parts())

    def _commit(self, stream: Stream, step: int) -> None:
        if self._shard.paused_until and step > stream.step:
            self._wait(self._paused, _PAUSE_LIMIT)
        self._shard.run.barrier.commit(stream, step)

    def _pause(self, message: Message, payload: Payload) -> Reply:
        """Before a checkpoint or a snapshot: hold back commits, and report this shard's cut."""
        barrier, purpose = self._shard.run.barrier, field(message, "for", str)
        if purpose == "checkpoint":
            if self._shard.folder is None:
                raise ValueError("[checkpoint] expected servers with a checkpoint_dir, got none")
            self._set_rates(read_rates(message, self._shard.run.parts))
        if self._trainer is not None:
            self._wait_for_trainers(purpose, barrier.blocking_pull, self._trainer)
        self._end_pause()
        self._wait(self._paused, _PAUSE_LIMIT)
        self._shard.paused_until = self._pause_end = time.monotonic() + _PAUSE_LIMIT
        return {"cut": barrier.cut()}, ()

    def _save(self, message: Message, payload: Payload) -> Reply:
        self._own_trainer()
        if self._shard.folder is None:
            raise ProtocolError("[checkpoint] expected servers with a checkpoint_dir")
        self._shard.save(self._take_cut(message))
        return {}, ()

    def _take_cut(self, message: Message) -> list[int]:
        cut = read_cut(message, len(self._shard.run.barrier.streams))
        if not self._pause_end:
            raise ProtocolError("[pserver] expected a pause before a cut")
        self._end_pause()
        return cut

    def _paused(self) -> bool:
        return time.monotonic() < self._shard.paused_until

    def _end_pause(self) -> None:
        if self._pause_end and self._pause_end == self._shard.paused_until:
            self._shard.paused_until = 0.0
            self._shard.changed.notify_all()
        self._pause_end = 0.0

    def _reply_limit(self) -> int:
        limit = self._shard.settings.max_frame
        return limit if self.outbox is None else min(limit, len(self.outbox))

    def _own_trainer(self) -> Trainer:
        if self._trainer is None:
            raise ValueError("[pserver] expected a trainer, got a client with rank=None")
        return self._trainer

    def _about(self, table: Storage) -> Message:
        trainer, drops = self._trainer, self._shard.run.tables.drops[table.spec.name]
        waiting = trainer and any(change.table is table for change in trainer.pending or ())
        lr = table.rate_of(None if trainer is None else trainer.rank)
        return {"lr": lr, "drops": drops, "updates": table.updates + bool(waiting)}

    def _set_rates(self, rates: list[tuple[Storage, float]]) -> None:
        rank = self._own_trainer().rank
        for table, lr in rates:
            table.rates[rank] = lr

    def _check_current(self) -> None:
        run, trainer = self._run, self._trainer
        replaced = run and trainer and run.sessions.get(trainer.rank) is not self
        if self._shard.stopped or replaced or (run and run.era != self._era):
            raise DisconnectedError("this session is over")

    def _wait(self, blocked: Callable[[], object], seconds: float) -> bool:
        """Let other sessions work until `blocked()` is false. Gives False if time runs out."""
        deadline, run = time.monotonic() + seconds, self._shard.run
        era = run.era
        while blocked():
            if (remaining := deadline - time.monotonic()) <= 0:
                return False
            self._shard.wait(min(remaining, _POLL_INTERVAL))
            self._check_current()
            if run.era != era or self._client_gone():
                raise DisconnectedError("this session is over")
        return True

    def _wait_for_own_round(self) -> None:
        barrier = self._shard.run.barrier
        if self._trainer is not None and barrier.blocking_pull(self._trainer):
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


def _not_due(name: str) -> ProtocolError:
    return ProtocolError(f"[pserver] expected a request that is due, got {describe(name)}")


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


_BEFORE_JOINING = {"prepare": Session._prepare, "status": Session._status, "join": Session._join}
_AFTER_JOINING = {
    "exchange": Session._exchange,
    "resume": Session._resume,
    "complete": Session._complete,
    "declare": Session._declare,
    "describe": Session._describe,
    "snapshot": Session._snapshot,
    "read": Session._read_snapshot,
    "release": Session._release,
    "pause": Session._pause,
    "save": Session._save,
    "leave": Session._leave,
}
