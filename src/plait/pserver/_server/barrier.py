"""Each trainer's step, and when its push is due to be applied. Nothing here waits or locks.

This is a two-phase commit. A push is *staged* on every shard before it is *committed* on any. So
if one shard has committed it, every other still can, whatever has become of its trainer.

A *cut* gives, for each trainer, the step up to which its pushes are in the tables.
"""

import dataclasses
import enum
import time
from collections.abc import Sequence

from plait.pserver._server.updates import Backlog, Push
from plait.pserver._settings import Settings


class Presence(enum.StrEnum):
    EXPECTED = "expected"
    CONNECTED = "connected"
    LOST = "lost"
    LEFT = "left"


@dataclasses.dataclass
class Trainer:
    rank: int
    step: int  # The number of its last committed push.
    presence: Presence = Presence.EXPECTED
    lost_at: float = 0.0
    staged: Push | None = None  # Push number `step + 1`.
    pending: Push | None = None  # Push number `step`, until the others have joined its round.


class Barrier:
    def __init__(self, settings: Settings, steps: Sequence[int] = ()) -> None:
        self.sync = settings.mode == "sync"
        self.mean = settings.reduce == "mean"
        self._max_lead = 1 if self.sync else settings.staleness
        self._round = max(steps, default=0)
        own_steps = {} if self.sync else dict(enumerate(steps))
        self.trainers = [
            Trainer(rank, own_steps.get(rank, self._round)) for rank in range(settings.trainers)
        ]
        self.left: list[int] = []
        self.lost: dict[int, Trainer] = {}
        self.backlog = Backlog()

    @property
    def step(self) -> int:
        """The number of rounds, or in async mode the sum of the trainers' steps."""
        return self._round if self.sync else sum(self.cut())

    @property
    def done(self) -> bool:
        return len(self.left) == len(self.trainers)

    def cut(self) -> list[int]:
        return [self._round if self.sync else trainer.step for trainer in self.trainers]

    def catch_up(self, cut: Sequence[int]) -> None:
        """Commit the pushes that other shards have applied."""
        for trainer, step in zip(self.trainers, cut, strict=True):
            self.commit(trainer, step)

    def pushes_in_flight(self) -> list[tuple[int, int, Push]]:
        """The rank, number and changes of each push that has arrived, but is not in the cut."""
        return [
            (trainer.rank, number, push)
            for trainer in self.trainers
            for number, push in [
                (trainer.step, trainer.pending),
                (trainer.step + 1, trainer.staged),
            ]
            if push is not None
        ]

    def join(self, trainer: Trainer) -> None:
        # After all have left, the first to come back starts a new job, which waits for the rest.
        for returning in self.trainers if self.done else [trainer]:
            if returning.presence is Presence.LEFT:
                self._readmit(returning)
        trainer.presence = Presence.CONNECTED
        self.lost.pop(trainer.rank, None)

    def leave(self, trainer: Trainer) -> None:
        trainer.presence, trainer.staged = Presence.LEFT, None
        self.left = [*self.left, trainer.rank]
        self._finish_rounds()

    def lose(self, trainer: Trainer) -> None:
        trainer.presence, trainer.lost_at = Presence.LOST, time.monotonic()
        self.lost[trainer.rank] = trainer

    def commit(self, trainer: Trainer, step: int) -> None:
        """Bring the trainer to `step`, once. With nothing staged, it skips those rounds."""
        if step <= trainer.step:
            return
        push, trainer.staged, trainer.step = trainer.staged, None, step
        if self.sync:
            trainer.pending = push
            self._finish_rounds()
        elif push is not None:
            self.backlog.add_round([push], mean=False)

    def blocking_push(self, trainer: Trainer) -> list[Trainer]:
        """The trainers that this one's next push must wait for."""
        if self._max_lead is None:
            return []
        return self._behind(trainer.step + 1 - self._max_lead)

    def blocking_pull(self, trainer: Trainer) -> list[Trainer]:
        """The trainers that have yet to join the round of this one's last push."""
        return self._behind(trainer.step) if self.sync and self._round < trainer.step else []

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
        while self.sync and not self._behind(self._round + 1):
            ahead = [trainer for trainer in self.trainers if trainer.step > self._round]
            if not ahead:
                return
            self._round = min(trainer.step for trainer in ahead)
            pushes = []
            for trainer in ahead:
                if trainer.step == self._round and trainer.pending is not None:
                    pushes.append(trainer.pending)
                    trainer.pending = None
            self.backlog.add_round(pushes, self.mean)
