"""A client's links to all the shards, from one joining until something breaks."""

import dataclasses
import hashlib
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from plait.pserver._client.links import Link, Request
from plait.pserver._client.regrouping import Survey
from plait.pserver._client.rounds import Push, Share
from plait.pserver._errors import DisconnectedError, ServerError
from plait.pserver._views import View
from plait.pserver._wire import Message, payload_size


class Counts(NamedTuple):
    """The numbers of a rank's last push and last edit. `push.edit` is the index of its own."""

    step: int = 0
    edits: int = 0

    @classmethod
    def furthest(cls, replies: Sequence[Message]) -> "Counts":
        return cls(*(max(reply.get(name, 0) for reply in replies) for name in cls._fields))


@dataclasses.dataclass
class Commit:
    """An order to commit a push or an edit as `number`, which may or may not have arrived."""

    push: Push
    number: int
    settled: bool = False

    def settle(self, counts: Counts) -> None:
        """Learn its fate from the shards' counts. Later numbers may belong to other pushes."""
        if not self.settled:
            taken = self.push.taken or counts[self.push.edit] >= self.number
            self.push.taken, self.settled = taken, True


@dataclasses.dataclass
class Progress:
    """What the client knows of the job. Each connection starts with a copy of the last one's."""

    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # Shared by all servers.
    run: int | None = None
    view: View | None = None  # The newest that it has heard of, if the job has replicas.
    missing_since: float | None = None  # When it began its attempts to join.
    counts: Counts = Counts()  # As the shards last confirmed them.  # noqa: RUF009
    left: list[int] = dataclasses.field(default_factory=list)  # The ranks that have left.
    commit: Commit | None = None  # Until it is settled.
    is_leaving: bool = False  # Then some shards may have forgotten it.


class Joined(NamedTuple):
    run: int
    counts: Counts  # The rank's.
    own: Counts  # Of this client's last commits in the run. Another may have had the rank since.


class Connection:
    """It is used again only after a call has ended cleanly, so no frame is ever half sent or read.

    Attributes:
        links, shares: For each shard that takes part, its link, and what it holds.
        in_order: Whether commits that join no round must go to the leader first.
        in_use: Set during a call, and left set if an interrupt skipped the cleaning up.
        refusal: The last error that a shard sent in a whole reply, which leaves the links usable.
    """

    def __init__(self, links: list[Link], progress: Progress) -> None:
        self.all_links, self.links, self.progress = links, links, progress
        self.shares = [Share([link.index], [link.index]) for link in links]
        self.in_order, self._position = False, 0
        self.joined = self.in_use = self._interrupted = False
        self.refusal: Exception | None = None

    def call(self, requests: Sequence[Request], first: int = 0) -> list[Message]:
        return self.check(self.ask(requests, first), first)

    def call_all(self, message: Message) -> list[Message]:
        return self.call([Request(message)] * len(self.links))

    def ask(self, requests: Sequence[Request], first: int = 0) -> list[Message]:
        """Send a request to each shard from `first` on, and only then read their replies."""
        if self._interrupted:
            raise DisconnectedError("[pserver] the client gave up this connection")
        asked = list(zip(self.links[first:], requests, strict=False))
        for link, request in asked:
            link.send(request)
        return [link.receive(request.targets) for link, request in asked]

    def ask_in_order(
        self, requests: Sequence[Request], passed_on: Sequence[str] = ()
    ) -> list[Message]:
        """Ask the first shard, and unless it refuses, ask the rest and tell them what it decided.

        Args:
            passed_on: The fields of its reply that go with the other requests.
        """
        (message, arrays, targets), *rest = requests
        if self.in_order:
            message, passed_on = message | {"lead": self._position}, [*passed_on, "order"]
        (first,) = self.ask([Request(message, arrays, targets)])
        if "error" in first:
            return [first]
        decided = {name: first[name] for name in passed_on if name in first}
        replies = self.ask([Request(r.message | decided, r.arrays, r.targets) for r in rest], 1)
        if not any("error" in reply for reply in replies):
            self._position = first.get("position", 0)
        return [first, *replies]

    def call_in_order(self, message: Message) -> list[Message]:
        return self.check(self.ask_in_order([Request(message)] * len(self.links)))

    def check(self, replies: list[Message], first: int = 0) -> list[Message]:
        for link, reply in zip(self.links[first:], replies, strict=False):
            if "error" in reply:
                error = link.error_in(reply)
                # A shard that closes the connection does not report the trainer's step.
                self.refusal = error if "step" in reply else None
                raise error
        return replies

    def check_sizes(self, requests: Sequence[Request]) -> None:
        limit = self.progress.settings["max_frame"]
        for link, (_, arrays, targets) in zip(self.links, requests, strict=True):
            size = payload_size(arrays)
            # One shard must not refuse a pull while the others commit.
            if targets and len(requests) > 1:
                size = max(size, payload_size(targets))
            if size > limit:
                self.refusal = ValueError(
                    f"[pserver] expected at most max_frame={limit:,} bytes to or from {link.name}, "
                    f"got {size:,}"
                )
                raise self.refusal

    def join(self, rank: int | None, token: str, timeout: float, replicas: int | None) -> Joined:
        progress = self.progress
        progress.missing_since = progress.missing_since or time.monotonic()
        request = {
            "op": "join",
            "rank": rank,
            "token": token,
            "timeout": timeout,
            "count": len(self.all_links),
            "left": progress.left,
        }
        survey = Survey(self.all_links, progress.view)
        try:
            survey.greet()
            if survey.view is None and replicas in (None, 1):
                request |= self._use_every_shard(survey)
            else:
                request |= self._use_replicas(survey, rank, replicas)
        finally:
            progress.view = survey.view
        # The first shard goes first: it settles who has the rank, and which checkpoint to load.
        requests = [Request(request | {"index": link.index}) for link in self.links]
        (first,) = self.call(requests[:1])
        restarted = progress.run not in (None, first["run"])
        if restarted and progress.settings["checkpoint_dir"] is None:
            raise ServerError(
                f"[pserver] {self.links[0].name} was restarted, and has lost its tables; "
                "with checkpoint_dir= it would have restored them"
            )
        chosen = {name: first[name] for name in ("run", "base", "job")}
        replies = [first, *self.call([Request(r.message | chosen) for r in requests[1:]], 1)]
        progress.missing_since = None
        own = Counts(*map(max, zip(*(reply["own"] for reply in replies), strict=True)))
        return Joined(first["run"], Counts.furthest(replies), own)

    def interrupt(self) -> None:
        """Make the call that is under way fail. Any thread or signal handler may do this."""
        self.joined, self._interrupted = False, True
        for link in self.all_links:
            link.interrupt()

    def close(self) -> None:
        self.joined, self._interrupted = False, True
        for link in self.all_links:
            link.close()

    def _use_every_shard(self, survey: Survey) -> Message:
        boots = " ".join(state["boot"] for state in survey.everyone())
        self.progress.settings = survey.settings(survey.states)
        if self.progress.settings["checkpoint_dir"] is not None:
            self.call_all({"op": "prepare"})
        digest = hashlib.blake2b(boots.encode(), digest_size=8).hexdigest()
        return {"servers": digest, "job": survey.job}

    def _use_replicas(self, survey: Survey, rank: int | None, replicas: int | None) -> Message:
        progress, view = self.progress, survey.view
        if view is not None and replicas not in (None, view.replicas):
            raise ValueError(
                f"[connect] expected replicas={view.replicas}, as the first client gave, "
                f"got {replicas}"
            )
        assert progress.missing_since is not None
        is_known = view is not None and progress.run == view.run and not progress.is_leaving
        view = survey.regroup(replicas or 1, rank if is_known else None, progress.missing_since)
        progress.settings = settings = survey.settings(view.shards)
        for link in self.all_links:
            link.watch() if view.members[link.index] else link.close()
        self.links = [self.all_links[shard] for shard in view.shards]
        self.shares = [Share(view.parts_of(s), view.served_by(s)) for s in view.shards]
        self.in_order = settings["num_gradient_servers"] > 1 and len(self.links) > 1
        return {"view": view.number}
