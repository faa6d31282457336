"""A shard's side of changing the view. `_client/regrouping.py` describes the whole change."""

import threading
import time
from collections.abc import Callable
from typing import Any

from plait.pserver._errors import DisconnectedError, ProtocolError
from plait.pserver._server.barrier import Presence
from plait.pserver._server.replicas.transfer import Sender
from plait.pserver._server.requests import read_cut, read_order
from plait.pserver._server.shard import Place, Shard
from plait.pserver._server.sockets import NEVER
from plait.pserver._views import View
from plait.pserver._wire import Message, Reply, field

# All in seconds.
HEARTBEAT = 1.0
_LEASE = 2.0  # Whoever has locked the view loses it after this long without a request.
_POLL_INTERVAL = 0.1


class Replica:
    """What a shard knows of its job's copies. The shard's lock guards it.

    Attributes:
        view: The newest that it has heard of, in which it is shard `index`.
        promised: The highest number of a view for which it has been frozen.
        ended: For each partner that it saw end, by `boot`, what that one had promised.
        watched: For each partner, the `boot` of the process that it last heard from.
        problem: Why it could not catch up, the last time that it failed to.
    """

    def __init__(self, shard: Shard) -> None:
        self.shard, self.changed = shard, threading.Condition(shard.lock)
        self.view: View | None = None
        self.index = self.promised = 0
        self.ended: dict[str, int] = {}
        self.watched: dict[int, str] = {}
        self.problem = ""
        self.locked_by: object = None
        self.locked_until = 0.0
        self.vouched: dict[int, float] = {}  # When each rank last said that it knows no later view.

    @property
    def is_current(self) -> bool:
        view, run = self.view, self.shard.run
        return view is not None and run.view is view and not run.ended

    def state(self) -> Message:
        """It needs no lock, so that a busy shard is not taken for a silent one."""
        shard, view, run = self.shard, self.view, self.shard.run
        return {
            "boot": shard.boot,
            "settings": shard.shared_settings,
            "job": shard.job,
            "view": view and view.to_json(),
            "index": self.index,
            "run": None if run.ended else run.number,
            "installed": run.view.number if run.view and not run.frozen else None,
            "promised": self.promised,
        }

    def status(self) -> dict[str, Any]:
        view = self.view
        behind = view is not None and not self.is_current
        return {
            "replicas": 1 if view is None else view.replicas,
            "copies": 1 if view is None else self._fewest_copies(view),
            "catching_up": behind,
            "problem": "" if self.is_current else self.problem,
        }

    def _fewest_copies(self, view: View) -> int:
        """A partner's copy counts once it is watched: only then can this shard see it end."""
        unwatched = {s for s in view.partners(self.index) if self.watched.get(s) != view.members[s]}
        return min(len({*view.copies(part)} - unwatched) for part in range(len(view.holders)))

    def learn(self, view: View, index: int) -> None:
        """If a later view leaves this shard out, give up its rows, which may be stale."""
        shard = self.shard
        is_news = view.number > max(self.promised, self.view.number if self.view else 0)
        if is_news and view.members[index] != shard.boot and shard.job in ("", view.job):
            shard.switch_to(shard.load_run(0, "", view.job, Place(0, 1), [0]))
            self.view, self.index, shard.job = view, index, view.job
            self.changed.notify_all()

    def silences(self) -> list[tuple[int, float]]:
        """For each trainer that has been here, the seconds since it was known to be in reach."""
        run, now, found = self.shard.run, time.monotonic(), []
        for trainer in run.barrier.trainers:
            session = run.sessions.get(trainer.rank)
            if trainer.presence in (Presence.CONNECTED, Presence.LOST):
                heard = NEVER if session is None else session.silent_for()
                found.append(
                    (trainer.rank, min(heard, now - self.vouched.get(trainer.rank, -NEVER)))
                )
        return found


class Peer:
    """The requests of a connection that changes the view, watches this shard, or copies from it."""

    def __init__(self, replica: Replica, client_gone: Callable[[], bool]) -> None:
        self._replica, self._shard, self._client_gone = replica, replica.shard, client_gone
        self._sender: Sender | None = None

    def answer(self, name: str, message: Message) -> Reply:
        replica = self._replica
        if name in _NEED_THE_LOCK:
            if replica.locked_by is not self:
                raise DisconnectedError("another is changing the view")
            try:
                return _NEED_THE_LOCK[name](self, message), ()
            finally:
                replica.locked_until = time.monotonic() + _LEASE
        return _OTHERS[name](self, message)

    def end(self) -> None:
        self._unlock({})
        if self._sender is not None:
            self._sender.close()

    def _watch(self, message: Message) -> Reply:
        """Tell a partner of this shard's state when it changes, or else once a heartbeat."""
        replica, deadline = self._replica, time.monotonic() + HEARTBEAT
        if message.get("settings") == self._shard.shared_settings:
            replica.learn(View.from_json(message.get("view")), field(message, "index", int))
        else:
            replica.problem = f"its job has other settings: {message.get('settings')}"
        self._wait(lambda: replica.state() == message.get("seen") and time.monotonic() < deadline)
        return replica.state(), ()

    def _lock(self, message: Message) -> Reply:
        replica = self._replica
        self._wait(lambda: replica.locked_by and time.monotonic() < replica.locked_until)
        replica.locked_by, replica.locked_until = self, time.monotonic() + _LEASE
        if message.get("vouches") is not None and not self._client_gone():
            replica.vouched[field(message, "vouches", int)] = time.monotonic()
        return replica.state() | {
            "next": max(time.time_ns() // 1000, replica.promised + 1),
            "ended": [boot for boot, last in replica.ended.items() if last <= replica.promised],
            "silences": replica.silences(),
        }, ()

    def _hold(self, message: Message) -> Message:
        return {}

    def _unlock(self, message: Message) -> Message:
        if self._replica.locked_by is self:
            self._replica.locked_by = None
            self._replica.changed.notify_all()
        return {}

    def _freeze(self, message: Message) -> Message:
        self._replica.promised = field(message, "number", int)
        self._replica.changed.notify_all()
        self._shard.freeze()
        barrier = self._shard.run.barrier
        return {
            "cut": [stream.step for stream in barrier.streams],
            "position": barrier.position,
            "order": barrier.order_after(0),
            "left": barrier.left,
            "had_trainer": self._shard.run.had_trainer,
        }

    def _settle(self, message: Message) -> Message:
        """Do all that any current copy has done."""
        run, barrier = self._shard.run, self._shard.run.barrier
        for place, step in read_order(message, len(barrier.streams)):
            barrier.commit(barrier.streams[place], step)
        barrier.catch_up(read_cut(message, len(barrier.streams)))
        for trainer in barrier.trainers:
            if trainer.rank in field(message, "left", list) and trainer.rank not in barrier.left:
                run.sessions.pop(trainer.rank, None)
                barrier.leave(trainer)
        barrier.backlog.apply()
        return {"names": list(run.tables)}

    def _discard(self, message: Message) -> Message:
        """Forget tables whose declarations were cut short. No client has a handle of one."""
        for tables in self._shard.run.parts.values():
            for name in field(message, "names", list):
                tables.pop(name, None)
        return {}

    def _install(self, message: Message) -> Message:
        replica, shard = self._replica, self._shard
        view, index = View.from_json(message.get("view")), field(message, "index", int)
        if view.run == view.number:
            place = Place(index, len(view.members))
            shard.switch_to(
                shard.load_run(view.run, view.base, view.job, place, view.parts_of(index))
            )
        run = shard.run
        if not run.view or not run.leads:  # Only the leader has kept this up.
            run.checked_step = run.barrier.step
        run.view, run.frozen = view, False
        run.view_numbers.append(view.number)
        replica.view, replica.index, replica.promised = view, index, view.number
        replica.ended = {boot: n for boot, n in replica.ended.items() if boot in view.members}
        if message.get("trained"):
            run.had_trainer = True
            shard.note_trainer()
        replica.changed.notify_all()
        return {}

    def _follow(self, message: Message) -> Reply:
        if self._sender is not None or self._shard.run.number != message.get("run"):
            raise DisconnectedError("this shard is in another run")
        self._sender = Sender(self._shard.run, field(message, "part", int))
        return {}, ()

    def _current_sender(self) -> Sender:
        if self._sender is None:
            raise ProtocolError("[pserver] expected to be told which part to send")
        if self._sender.run.ended:
            raise DisconnectedError("this run is over")
        return self._sender

    def _wait(self, blocked: Callable[[], object]) -> None:
        while blocked():
            self._replica.changed.wait(_POLL_INTERVAL)
            if self._client_gone():
                raise DisconnectedError("this session is over")


_NEED_THE_LOCK = {
    "hold": Peer._hold,
    "freeze": Peer._freeze,
    "settle": Peer._settle,
    "discard": Peer._discard,
    "install": Peer._install,
}
_OTHERS: dict[str, Callable[[Peer, Message], Reply]] = {
    "watch": Peer._watch,
    "lock": Peer._lock,
    "unlock": lambda peer, message: (peer._unlock(message), ()),
    "follow": Peer._follow,
    "pass": lambda peer, _: (peer._current_sender().begin_pass(), ()),
    "piece": lambda peer, _: peer._current_sender().next_piece(),
    "rest": lambda peer, _: peer._current_sender().describe(),
}
PEER_REQUESTS = _NEED_THE_LOCK.keys() | _OTHERS.keys()
