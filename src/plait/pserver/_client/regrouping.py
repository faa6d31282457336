"""Finding out which replicas are current, and going on with just those.

Any client changes the view when it cannot reach a member, and so does a shard that has caught up:

1. It *locks* every shard that answers, in their order, so that changes take turns.
2. It checks that those have a current copy of each part, and that no later view can exist.
3. It *freezes* them, which ends all their sessions.
4. It *settles* them: each commits what any has. A push is staged on all before any commits it.
5. It *installs* the new view, and clients join again.

A push returns only when every member has it, and each request goes to every member. So a shard that
was left out can neither lose a push nor answer a pull. If a change is cut short, the shards stay
frozen, and the next client to come does it again.

Step 2 is plain if the copies of some part are all in reach or have been seen to end. Otherwise, as
with two servers, the trainers break the tie. Only one that both sides know of may leave a side out,
and only while all the others are in touch with its own. It never again vouches for the old view, so
the side that it left out can never do the same.
"""

import dataclasses
import math
import secrets
import time
from collections.abc import Iterable
from typing import Any, Protocol

from plait.pserver._client.links import Link, Request
from plait.pserver._errors import DisconnectedError, NobodyListensError, ServerError
from plait.pserver._views import View, place_copies
from plait.pserver._wire import Message


class Joiner(Protocol):
    """A shard that has all but caught up."""

    index: int

    def finish(self, survey: "Survey") -> None: ...


class Survey:
    """What the shards say of themselves. It opens the links of those that it asks.

    Attributes:
        view: The newest that anybody knows of. A job without replicas has none.
        states, errors: By shard, its answer, or why it gave none.
    """

    def __init__(self, links: list[Link], view: View | None) -> None:
        self._links, self.view = links, view
        self.states: dict[int, Message] = {}
        self.errors: dict[int, OSError] = {}
        for link in links:
            if link.silent:  # This holds for one survey only, since the shard may come back.
                link.silent = False
                self.errors[link.index] = TimeoutError(f"[pserver] {link.name} did not answer")

    @property
    def current(self) -> list[int]:
        """The members that have answered, and still have their copies."""
        view = self.view
        return [
            shard
            for shard, state in sorted(self.states.items())
            if view and (state["boot"], state["run"]) == (view.members[shard], view.run)
        ]

    @property
    def job(self) -> str:
        """The name that the job has, or else a new one."""
        names = [self.view and self.view.job, *(state["job"] for state in self.states.values())]
        return next(filter(None, names), None) or secrets.token_hex(8)

    def greet(self, also: Iterable[int] = ()) -> None:
        """Ask the members of the newest view, or every shard if there is none."""
        while unasked := (
            {*also, *(self.view.shards if self.view else range(len(self._links)))}
            - self.states.keys()
            - self.errors.keys()
        ):
            self._greet(self._links[min(unasked)])

    def settings(self, shards: Iterable[int]) -> dict[str, Any]:
        """Those that these shards share."""
        (first, settings), *others = ((s, self.states[s]["settings"]) for s in shards)
        for shard, own in others:
            for name in (name for name in settings if own[name] != settings[name]):
                raise ValueError(
                    f"[connect] expected the same {name} on every server, got {settings[name]} on "
                    f"{self._links[first].name} and {own[name]} on {self._links[shard].name}"
                )
        return dict(settings)

    def everyone(self) -> list[Message]:
        """The state of every shard, or else the error of the first that gave none."""
        self.greet(also=range(len(self._links)))
        for error in self.errors.values():
            raise DisconnectedError(str(error)) if isinstance(error, TimeoutError) else error
        return [self.states[shard] for shard in range(len(self._links))]

    def check_copies(self) -> None:
        if lost := self._without_copies():
            names = " and ".join(self._links[shard].name for shard in lost)
            raise DisconnectedError(
                f"[pserver] some rows have no current copy left: they were on {names}. Restart "
                "the servers that are down, to go back to the last checkpoint"
            )

    def regroup(
        self,
        replicas: int = 1,
        rank: int | None = None,
        since: float = math.inf,
        joiner: Joiner | None = None,
    ) -> View:
        """A view whose members have all answered, and are ready to be joined.

        Args:
            replicas: For a job that has no view yet.
            rank: Of a trainer that every member knows of, since it has joined this run.
            since: When the caller began to miss a member, by `time.monotonic`.
        """
        if joiner is None and self._is_sound():
            assert self.view is not None
            return self.view
        if self.view is None or self._without_copies():
            self._check_can_begin(joiner)
        asked, asked_at = self.view, time.monotonic()
        for shard in sorted(self.states):
            self._lock(self._links[shard], rank)
        if self.view != asked:
            raise DisconnectedError("[pserver] the replicas keep changing")
        if self.view is None or self._without_copies():
            self._check_can_begin(joiner)
            self._check_can_restore()
            self.view = self._begin(replicas)
        elif joiner is not None or not self._is_sound():
            self._check_no_later_view(since, asked_at, rank)
            self.view = self._change(self.view, joiner)
        self._tell(self.states, {"op": "unlock"})
        return self.view

    def hold(self) -> None:
        """Keep the locks during a long change."""
        self._tell(self.states, {"op": "hold"})

    def _lock(self, link: Link, rank: int | None) -> None:
        link.watch()
        vouches = rank is not None and link.index in self.current
        try:
            self._note(link.index, link.ask({"op": "lock", "vouches": rank}))
        finally:
            link.vouched_at = time.monotonic() if vouches else link.vouched_at

    def _greet(self, link: Link) -> None:
        for _ in range(2):  # One broken connection is no reason to give up a copy.
            try:
                self._note(link.index, link.greet())
            except OSError as error:
                link.close()
                self.errors[link.index] = error
                if isinstance(error, DisconnectedError):
                    continue
            else:
                self.errors.pop(link.index, None)
            return

    def _note(self, shard: int, state: Message) -> None:
        link = self._links[shard]
        if any(other != shard and s["boot"] == state["boot"] for other, s in self.states.items()):
            raise ValueError(f"[connect] expected each shard once, got {link.address} again")
        self.states[shard] = state
        if state["view"] is None:
            return
        view = View.from_json(state["view"])
        if (state["index"], len(view.members)) != (shard, len(self._links)):
            raise ValueError(
                f"[connect] expected the addresses in the order that the first client gave, where "
                f"{link.address} is shard {state['index']} of {len(view.members)}, "
                f"got it as shard {shard} of {len(self._links)}"
            )
        if self.view is None or view.number > self.view.number:
            self.view = view

    def _is_sound(self) -> bool:
        view = self.view
        return (
            view is not None
            and self.current == view.shards
            and all(self.states[shard]["installed"] == view.number for shard in view.shards)
        )

    def _without_copies(self) -> list[int]:
        """The holders of a part that has no current copy in reach, if there is one."""
        current = set(self.current)
        return next((h for h in (self.view.holders if self.view else ()) if not current & {*h}), [])

    def _check_can_begin(self, joiner: Joiner | None) -> None:
        """Only when every shard answers is it sure that no copy is left."""
        self.greet(also=range(len(self._links)))
        lost = self._without_copies()
        if self.view is not None and not lost:
            raise DisconnectedError("[pserver] the replicas keep changing")
        if joiner is not None or self.errors.keys() & lost:
            self.check_copies()

    def _check_can_restore(self) -> None:
        """Call it under the locks. Answers from before another client's first view look empty."""
        lost, trained = self._without_copies(), any(state["job"] for state in self.states.values())
        if self.view is None and trained and all(s["run"] for s in self.states.values()):
            raise ValueError("[connect] expected replicas=1, as the first trainer gave, got more")
        if trained and self.settings(self.states)["checkpoint_dir"] is None:
            names = " and ".join(self._links[shard].name for shard in lost) or "a restarted server"
            raise ServerError(
                f"[pserver] every copy of some rows is lost: they were on {names}. With "
                "checkpoint_dir= the servers would have restored them"
            )

    def _check_no_later_view(self, since: float, asked_at: float, own_rank: int | None) -> None:
        """The shards that are missing must not have gone on by themselves, with other trainers."""
        assert self.view is not None
        current, members = self.current, self.view.members
        ended = {boot for shard in current for boot in self.states[shard]["ended"]}
        # Any view needs a copy of every part, so it is enough to account for all the copies of one.
        for part in range(len(members)):
            if all(s in current or members[s] in ended for s in self.view.copies(part)):
                return
        silences: dict[int, float] = {}
        for rank, seconds in (pair for shard in current for pair in self.states[shard]["silences"]):
            silences[rank] = min(seconds, silences.get(rank, math.inf))
        missing = [shard for shard in self.view.shards if shard not in current]
        # Two trainers that each vouched for the other's side must not both count on that.
        since = max([since, *(self._links[shard].vouched_at for shard in missing)])
        in_touch = {r for r, seconds in silences.items() if asked_at - seconds >= since}
        # Shards that are dead can go on no more, so they need no trainer to know of this change.
        are_dead = all(
            s in self.states or isinstance(self.errors[s], NobodyListensError) for s in missing
        )
        has_everyone = len(in_touch) == self.settings(current)["num_gradient_servers"]
        may_decide = own_rank in in_touch or (are_dead and has_everyone)
        if len(in_touch) < len(silences) or not may_decide:
            names = " and ".join(self._links[shard].name for shard in missing)
            raise DisconnectedError(
                f"[pserver] the copies in reach may be stale, since trainers may go on with just "
                f"{names}. Only a trainer that has reached both can leave that out, while the "
                "others are in reach. Reconnect it, or restart every server to go back to the "
                "last checkpoint; a third server would settle such doubts"
            )

    def _begin(self, replicas: int) -> View:
        """The first view of a run, which starts from the last checkpoint, if there is one."""
        states, shards = self.everyone(), range(len(self._links))
        self.settings(shards)
        if self.view is None:
            servers = [state["boot"].partition("-")[0] for state in states]
            holders = place_copies([link.host for link in self._links], servers, replicas)
        else:
            holders = self.view.holders
        self._tell(shards, {"op": "prepare"})
        (latest,) = self._tell([0], {"op": "prepare"})
        number = max(self._next_number(), latest["next"])
        addresses, boots = [link.address for link in self._links], [s["boot"] for s in states]
        return self._install(
            View(number, number, latest["base"], self.job, addresses, holders, boots), False
        )

    def _change(self, view: View, joiner: Joiner | None) -> View:
        current, number = self.current, self._next_number()
        if joiner is not None and any(isinstance(e, TimeoutError) for e in self.errors.values()):
            raise DisconnectedError("[pserver] only a client may leave out a shard that is silent")
        frozen = self._tell(current, {"op": "freeze", "number": number})
        done = {
            "cut": [max(steps) for steps in zip(*(each["cut"] for each in frozen), strict=True)],
            "order": max(frozen, key=lambda each: each["position"])["order"],
            "left": sorted({rank for each in frozen for rank in each["left"]}),
        }
        names = [set(each["names"]) for each in self._tell(current, {"op": "settle", **done})]
        if unfinished := set.union(*names) - set.intersection(*names):
            self._tell(current, {"op": "discard", "names": sorted(unfinished)})
        if joiner is not None:
            joiner.finish(self)
            current.append(joiner.index)
        members = [self.states[s]["boot"] if s in current else "" for s in range(len(self._links))]
        had_trainer = any(each["had_trainer"] for each in frozen)
        return self._install(dataclasses.replace(view, number=number, members=members), had_trainer)

    def _next_number(self) -> int:
        after = self.view.number + 1 if self.view else 0
        return int(max(after, *(state["next"] for state in self.states.values())))

    def _install(self, view: View, had_trainer: bool) -> View:
        self._tell(view.shards, {"op": "install", "view": view.to_json(), "trained": had_trainer})
        return view

    def _tell(self, shards: Iterable[int], message: Message) -> list[Message]:
        links = [self._links[shard] for shard in shards]
        for link in links:
            link.send(Request(message | {"index": link.index}))
        return [link.reply() for link in links]
