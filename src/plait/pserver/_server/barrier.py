"""Each trainer's step, and when its push is due to be applied. Nothing here waits or locks.

This is a two-phase commit. A push is *staged* on every shard before it is *committed* on any. So
if one shard has committed it, every other still can, whatever has become of its trainer.

An *edit* assigns rows, deletes them or drops a table. It is committed in the same way, but it is
numbered apart from the trainer's pushes, and it joins no round. So a trainer has two *streams*.

A *cut* gives, for each stream, the number up to which it is in the tables: first every trainer's
step, and then every trainer's count of edits.

Rounds are the same on every shard, but edits and async pushes are applied as they come. Copies of a
part must agree on their *order*, so the leader commits each first, and the others follow its order.
"""

import dataclasses
import enum
import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any

from plait.pserver._server.storage import Parts
from plait.pserver._server.updates import Backlog, Push
from plait.pserver._settings import Settings


class Presence(enum.StrEnum):
    EXPECTED = "expected"
    CONNECTED = "connected"
    LOST = "lost"
    LEFT = "left"


@dataclasses.dataclass
class Stream:
    step: int  # The number of its last committed push or edit.
    place: int  # In `Barrier.streams`.
    staged: Push | None = None  # Number `step + 1`.
    author: tuple[str, bool] = ("", False)  # Who staged it, as a key of `Barrier.last_commits`.


@dataclasses.dataclass(kw_only=True)
class Trainer(Stream):
    rank: int
    edits: Stream
    presence: Presence = Presence.EXPECTED
    lost_at: float = 0.0
    pending: Push | None = None  # Push number `step`, until the others have joined its round.
    pushed_at: float = 0.0  # When its last push was staged.
    kept_waiting: float = 0.0  # The seconds for which any other trainer has waited for this one.
    _counted_until: float = 0.0

    def count_wait(self, start: float, end: float) -> None:
        """Another trainer waited for this one. A time at which several did is counted once."""
        self.kept_waiting += max(end - max(start, self._counted_until), 0)
        self._counted_until = max(end, self._counted_until)

    def unstage(self) -> None:
        self.staged = self.edits.staged = None


class Barrier:
    def __init__(
        self,
        settings: Settings,
        parts: Parts,
        steps: Sequence[int] = (),
        edits: Sequence[int] = (),
    ) -> None:
        self.sync = settings.mode == "sync"
        self.mean = settings.reduce == "mean"
        self._max_lead = 1 if self.sync else settings.staleness
        self._round = max(steps, default=0)
        own_steps = {} if self.sync else dict(enumerate(steps))
        own_edits = dict(enumerate(edits))
        self.trainers = [
            Trainer(
                own_steps.get(rank, self._round),
                rank,
                rank=rank,
                edits=Stream(own_edits.get(rank, 0), settings.trainers + rank),
            )
            for rank in range(settings.trainers)
        ]
        self.streams: list[Stream] = [*self.trainers, *(trainer.edits for trainer in self.trainers)]
        self.left: list[int] = []
        self.lost: dict[int, Trainer] = {}
        self.backlog = Backlog(parts)
        # By a client's token, and by whether it was an edit.
        self.last_commits: dict[tuple[str, bool], int] = {}
        self.position = 0  # How many commits the order has.
        # By place in `streams`, the position and number of its last commit, the earliest first.
        self._order: dict[int, tuple[int, int]] = {}

    @property
    def step(self) -> int:
        """The number of rounds, or in async mode the sum of the trainers' steps."""
        return self._round if self.sync else sum(self.steps())

    @property
    def done(self) -> bool:
        return len(self.left) == len(self.trainers)

    def steps(self) -> list[int]:
        return [self._round if self.sync else trainer.step for trainer in self.trainers]

    def edits(self) -> list[int]:
        return [trainer.edits.step for trainer in self.trainers]

    def cut(self) -> list[int]:
        return self.steps() + self.edits()

    def catch_up(self, cut: Sequence[int]) -> None:
        """Commit what other shards have applied."""
        for stream, step in zip(self.streams, cut, strict=True):
            self.commit(stream, step)

    def order_after(self, position: int) -> list[tuple[int, int]]:
        """The place and number of each stream's last commit, if it came after `position`.

        That is all that a copy can lack: a client finishes one commit before it stages the next.
        """
        later = itertools.takewhile(lambda e: e[1][0] > position, reversed(self._order.items()))
        return [(place, step) for place, (_, step) in later][::-1]

    def to_json(self) -> dict[str, Any]:
        """What a new copy needs, apart from the pushes that wait for their round."""
        return {
            "round": self._round,
            "steps": [stream.step for stream in self.streams],
            "presence": [trainer.presence for trainer in self.trainers],
            "last_commits": [(*author, step) for author, step in self.last_commits.items()],
            "position": self.position,
            "order": [(place, *last) for place, last in self._order.items()],
        }

    def imitate(self, state: dict[str, Any], pending: Mapping[int, Push]) -> None:
        """Become the barrier that gave this `to_json`, and has these pushes waiting, by rank."""
        self._round, self.position = state["round"], state["position"]
        self.last_commits = {(token, edit): step for token, edit, step in state["last_commits"]}
        self._order = {place: (position, step) for place, position, step in state["order"]}
        for stream, step in zip(self.streams, state["steps"], strict=True):
            stream.step = step
        for trainer, presence in zip(self.trainers, state["presence"], strict=True):
            trainer.presence, trainer.pushed_at = Presence(presence), time.monotonic()
            trainer.pending = pending.get(trainer.rank)
            if trainer.presence is Presence.LOST:
                self.lose(trainer)
        self.left = [t.rank for t in self.trainers if t.presence is Presence.LEFT]

    def readmit_pushes(self, waiting: Mapping[int, Push]) -> None:
        """Take back the pushes, by rank, whose round was unfinished when the servers stopped."""
        step = max(self.steps()) + 1
        if self.sync and all(rank < len(self.trainers) for rank in waiting):
            for rank, push in waiting.items():
                self.trainers[rank].staged, self.trainers[rank].pushed_at = push, time.monotonic()
                self.commit(self.trainers[rank], step)
        else:  # The job has changed, and nobody could finish that round.
            self.backlog.add_round(list(waiting.values()), self.mean)
            self._round = step
            for trainer in self.trainers:
                trainer.step = step if self.sync or trainer.rank in waiting else trainer.step

    def lost_streams(self) -> list[int]:
        """The places in `streams` of the lost trainers' pushes and edits."""
        return [first + rank for first in (0, len(self.trainers)) for rank in self.lost]

    def in_flight(self) -> list[tuple[int, int, Push]]:
        """The place in `streams`, number and changes of all that is here but not in the cut."""
        found = [(t.rank, t.step, t.pending) for t in self.trainers]
        found += [(place, each.step + 1, each.staged) for place, each in enumerate(self.streams)]
        return [(place, number, push) for place, number, push in found if push is not None]

    def join(self, trainer: Trainer) -> None:
        # After all have left, the first to come back starts a new job, which waits for the rest.
        for returning in self.trainers if self.done else [trainer]:
            if returning.presence is Presence.LEFT:
                self._readmit(returning)
        trainer.presence = Presence.CONNECTED
        self.lost.pop(trainer.rank, None)

    def leave(self, trainer: Trainer) -> None:
        trainer.presence = Presence.LEFT
        trainer.unstage()
        self.lost.pop(trainer.rank, None)
        self.left = [*self.left, trainer.rank]
        self._finish_rounds()

    def lose(self, trainer: Trainer) -> None:
        trainer.presence, trainer.lost_at = Presence.LOST, time.monotonic()
        self.lost[trainer.rank] = trainer

    def commit(self, stream: Stream, step: int) -> None:
        """Bring the stream to `step`, once. With nothing staged, a trainer skips those rounds."""
        if step <= stream.step:
            return
        push, stream.staged, stream.step = stream.staged, None, step
        if push is not None:
            self.last_commits[stream.author] = step
        if self.sync and isinstance(stream, Trainer):
            stream.pending = push
            self._finish_rounds()
        elif push is not None:
            arrival = stream.pushed_at if isinstance(stream, Trainer) else None
            self.backlog.add_round([push], False, arrival)
            self.position += 1
            self._order.pop(stream.place, None)
            self._order[stream.place] = self.position, step

    def blocking_push(self, trainer: Trainer) -> list[Trainer]:
        """The trainers that this one's next push must wait for."""
        if self.sync:
            return self.blocking_pull(trainer)
        if self._max_lead is None:
            return []
        return self._behind(trainer.step + 1 - self._max_lead)

    def blocking_pull(self, trainer: Trainer) -> list[Trainer]:
        """The trainers that have yet to join the round of this one's last push."""
        return self._behind(trainer.step) if self.sync and self._round < trainer.step else []

    def blocking_measure(self, trainer: Trainer) -> list[Trainer]:
        """The trainers that have not even staged a push for this one's next round."""
        return [
            other
            for other in self._behind(trainer.step + 1)
            if other.staged is None or other.step < trainer.step or other.rank in self.lost
        ]

    def next_round(self) -> list[Push]:
        """The pushes that are here for it, committed or not."""
        pushes = (t.pending if t.step > self._round else t.staged for t in self.trainers)
        return [push for push in pushes if push is not None]

    def _behind(self, step: int) -> list[Trainer]:
        return [t for t in self.trainers if t.step < step and t.presence is not Presence.LEFT]

    def _readmit(self, trainer: Trainer) -> None:
        """It starts level with the slowest, or the others would wait for the steps it missed."""
        if self.sync:
            trainer.step = max(trainer.step, self._round)
        elif self._max_lead is not None and not self.done:
            slowest = min(t.step for t in self.trainers if t.presence is not Presence.LEFT)
            trainer.step = max(trainer.step, slowest)
        trainer.presence = Presence.EXPECTED
        self.left = [rank for rank in self.left if rank != trainer.rank]

    def _finish_rounds(self) -> None:
        while self.sync:
            ahead: list[Trainer] = []  # Those in the earliest round that has yet to finish.
            for trainer in self.trainers:
                if trainer.step <= self._round:
                    if trainer.presence is not Presence.LEFT:
                        return
                elif not ahead or trainer.step < ahead[0].step:
                    ahead = [trainer]
                elif trainer.step == ahead[0].step:
                    ahead.append(trainer)
            if not ahead:
                return
            self._round = ahead[0].step
            pushes, arrival = [], None
            for trainer in ahead:
                if trainer.pending is not None:
                    pushes.append(trainer.pending)
                    trainer.pending = None
                    if arrival is None or trainer.pushed_at < arrival:
                        arrival = trainer.pushed_at
            self.backlog.add_round(pushes, self.mean, arrival)
