"""A client's links to all the shards, from one joining until something breaks."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from plait.pserver._client.links import Link, Request
from plait.pserver._client.rounds import Push
from plait.pserver._errors import DisconnectedError, ServerError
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
    counts: Counts = Counts()  # As the shards last confirmed them.  # noqa: RUF009
    left: list[int] = dataclasses.field(default_factory=list)  # The ranks that have left.
    commit: Commit | None = None  # Until it is settled.


class Joined(NamedTuple):
    run: int
    counts: Counts  # The rank's.
    own: Counts  # Of this client's last commits in the run. Another may have had the rank since.


class Connection:
    """It is used again only after a call has ended cleanly, so no frame is ever half sent or read.

    Attributes:
        in_use: Set during a call, and left set if an interrupt skipped the cleaning up.
        refusal: The last error that a shard sent in a whole reply, which leaves the links usable.
    """

    def __init__(self, links: list[Link], progress: Progress) -> None:
        self.links, self.progress = links, progress
        self.joined = self.in_use = self._interrupted = False
        self.refusal: Exception | None = None

    def call(self, requests: Sequence[Request], first: int = 0) -> list[Message]:
        return self.check(self.ask(requests, first), first)

    def call_all(self, message: Message, first: int = 0) -> list[Message]:
        return self.call([Request(message)] * len(self.links), first)

    def ask(self, requests: Sequence[Request], first: int = 0) -> list[Message]:
        """Send a request to each shard from `first` on, and only then read their replies."""
        if self._interrupted:
            raise DisconnectedError("[pserver] the client gave up this connection")
        links, replies = self.links[first:], []
        for link, request in zip(links, requests, strict=False):
            link.send(request)
        for link, request in zip(links, requests, strict=False):
            replies.append(link.receive(request.targets))
        return replies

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
        for link, request in zip(self.links, requests, strict=True):
            size = payload_size(request.arrays)
            if len(requests) > 1:  # One shard must not refuse a pull while the others commit.
                size = max(size, payload_size(request.targets))
            if size > limit:
                self.refusal = ValueError(
                    f"[pserver] expected at most max_frame={limit:,} bytes to or from {link.name}, "
                    f"got {size:,}"
                )
                raise self.refusal

    def join(self, rank: int | None, token: str, timeout: float) -> Joined:
        request = {
            "op": "join",
            "rank": rank,
            "token": token,
            "timeout": timeout,
            "servers": self._greet(),
            "count": len(self.links),
            "left": self.progress.left,
        }
        # Shard 0 goes first: it settles who has the rank, and which checkpoint to start from.
        (first,) = self.call([Request(request | {"index": 0})])
        restarted = self.progress.run not in (None, first["run"])
        if restarted and self.progress.settings["checkpoint_dir"] is None:
            raise ServerError(
                f"[pserver] {self.links[0].name} was restarted, and has lost its tables; "
                "with checkpoint_dir= it would have restored them"
            )
        request |= {"run": first["run"], "base": first["base"]}
        others = [Request(request | {"index": index}) for index in range(1, len(self.links))]
        replies = [first, *self.call(others, first=1)]
        own = Counts(*map(max, zip(*(reply["own"] for reply in replies), strict=True)))
        return Joined(first["run"], Counts.furthest(replies), own)

    def interrupt(self) -> None:
        """Make the call that is under way fail. Any thread or signal handler may do this."""
        self.joined, self._interrupted = False, True
        for link in self.links:
            link.interrupt()

    def close(self) -> None:
        self.joined, self._interrupted = False, True
        for link in self.links:
            link.close()

    def _greet(self) -> str:
        """Open the links, and return a digest that stands for this set of server processes."""
        boots: dict[str, Link] = {}
        settings: dict[str, Any] = {}
        for index, link in enumerate(self.links):
            link.open()
            (hello,) = self.call([Request({"op": "hello"})], index)
            if boots.setdefault(hello["boot"], link) is not link:
                raise ValueError(f"[connect] expected each shard once, got {link.address} again")
            settings = settings or hello["settings"]
            for name, value in settings.items():
                if hello["settings"][name] != value:
                    raise ValueError(
                        f"[connect] expected the same {name} on every server, got {value} on "
                        f"{self.links[0].name} and {hello['settings'][name]} on {link.name}"
                    )
        self.progress.settings = settings
        return hashlib.blake2b(" ".join(boots).encode(), digest_size=8).hexdigest()
