"""A client's place in a job: joining every shard, and joining again when a connection breaks."""

import hashlib
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from plait.pserver._client.links import Link, Request
from plait.pserver._errors import DisconnectedError, RestoredError, ServerError
from plait.pserver._wire import Message, payload_size

_T = TypeVar("_T")
_LONGEST_PAUSE = 0.25


class Membership:
    def __init__(
        self, links: list[Link], rank: int | None, timeout: float, on_restore: Callable[[], None]
    ) -> None:
        self.links, self.rank, self.timeout = links, rank, timeout
        self.step = 0
        self.settings: dict[str, Any] = {}  # Those that all the servers share.
        self.pushing: int | None = None  # The number of a push that may or may not have arrived.
        self._on_restore = on_restore
        self._token = secrets.token_hex(8)  # Tells a client that is back from a rival for its rank.
        self._run: int | None = None
        self._left: list[int] = []
        self._joined = self._abandoned = False

    def persist(self, action: Callable[[], _T]) -> _T:
        """Do `action`, which must be safe to repeat, joining again as often as it takes."""
        deadline, pause = None, 0.005
        while True:
            try:
                if not self._joined:
                    self._join()
                return action()
            except DisconnectedError as error:
                self.disconnect()
                if self._abandoned:
                    raise
                deadline = deadline or time.monotonic() + self.timeout
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"{error}; gave up after {self.timeout:g} s") from None
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def call(self, requests: Sequence[Request], first: int = 0) -> list[Message]:
        """Send a request to each shard from `first` on, and only then read their replies."""
        pairs = list(zip(self.links[first:], requests, strict=False))
        for link, request in pairs:
            if (size := payload_size(request.arrays)) > self.settings["max_frame"]:
                raise ValueError(
                    f"[pserver] expected at most max_frame={self.settings['max_frame']:,} bytes "
                    f"for {link.name}, got {size:,}"
                )
        try:
            for link, request in pairs:
                link.send(request)
            replies = [link.receive(request.targets) for link, request in pairs]
        except BaseException:
            self.disconnect()  # A frame may be half sent or half read.
            raise
        if replies and self._joined:
            self._note(replies[0])
        for (link, _), reply in zip(pairs, replies, strict=True):
            link.check(reply)
        return replies

    def call_all(self, message: Message, first: int = 0) -> list[Message]:
        return self.call([Request(message)] * len(self.links), first)

    def leave(self) -> None:
        if self._joined and self.rank is not None:
            self.call_all({"op": "leave"})

    def abandon(self) -> None:
        """From any thread: make the call that is under way fail, and try no more."""
        self._abandoned = True
        for link in self.links:
            link.interrupt()

    def disconnect(self) -> None:
        self._joined = False
        for link in self.links:
            link.close()

    def _note(self, reply: Message) -> None:
        self.step, self._left = reply.get("step", self.step), reply.get("left", self._left)

    def _join(self) -> None:
        try:
            run, step = self._join_shards(self._greet())
            if self.rank is not None:
                # A push that reached only some shards is staged on the rest. This completes it.
                self.call_all({"op": "resume", "step": step})
            restored = self._run not in (None, run)
            if restored:
                self._on_restore()
        except BaseException:
            self.disconnect()
            raise
        surprising = restored and step not in (self.step, self.pushing)
        self._run, self.step, self._joined = run, step, True
        if surprising:
            raise RestoredError(step)

    def _greet(self) -> str:
        """Connect, and return a name for this set of server processes."""
        boots: dict[str, Link] = {}
        settings = None
        for link in self.links:
            link.open()
            hello = link.ask({"op": "hello"})
            if boots.setdefault(hello["boot"], link) is not link:
                raise ValueError(f"[connect] expected each shard once, got {link.address} again")
            settings = settings or hello["settings"]
            for name, value in settings.items():
                if hello["settings"][name] != value:
                    raise ValueError(
                        f"[connect] expected the same {name} on every server, got {value} on "
                        f"{self.links[0].name} and {hello['settings'][name]} on {link.name}"
                    )
        assert settings is not None
        self.settings = settings
        return hashlib.blake2b(" ".join(boots).encode(), digest_size=8).hexdigest()

    def _join_shards(self, servers: str) -> tuple[int, int]:
        request = {
            "op": "join",
            "rank": self.rank,
            "token": self._token,
            "timeout": self.timeout,
            "servers": servers,
            "count": len(self.links),
            "left": self._left,
        }
        # Shard 0 goes first: it settles who has the rank, and which checkpoint to start from.
        (leader,) = self.call([Request(request | {"index": 0})])
        if self._run not in (None, leader["run"]) and self.settings["checkpoint_dir"] is None:
            raise ServerError(
                f"[pserver] {self.links[0].name} was restarted, and has lost its tables; "
                "with checkpoint_dir= it would have restored them"
            )
        request |= {"run": leader["run"], "base": leader["base"]}
        others = [Request(request | {"index": index}) for index in range(1, len(self.links))]
        replies = [leader, *self.call(others, first=1)]
        return leader["run"], max(reply.get("step", 0) for reply in replies)
