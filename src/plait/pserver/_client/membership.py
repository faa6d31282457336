"""A client's place in a job: it joins again after any failure, and sends each push exactly once.

Joining ends the rank's earlier session on every shard, so the step that they then report settles
whether a commit arrived. If they cannot be reached when `step` is read, the push is *promised*: it
counts, and it is sent again, if need be, before anything else. A client that ends before it could
keep its promise raises. All this holds for edits too.

A signal handler may raise between any two instructions, or may itself use the client. Neither needs
a case of its own: the next call finds the connection still in use, and so makes a new one.
"""

import contextlib
import dataclasses
import functools
import math
import operator
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from plait.pserver._client.connection import Commit, Connection, Counts, Progress
from plait.pserver._client.links import Link
from plait.pserver._client.rounds import Handle, Pull, Push, listed, requests_for
from plait.pserver._errors import DisconnectedError, RestoredError, ServerError
from plait.pserver._wire import Message

_T = TypeVar("_T")
# It gets the new connection, the servers' learning rates if they were restored, and whether that
# lost any of this trainer's steps.
OnJoin: TypeAlias = Callable[[Connection, dict[str, float] | None, bool], None]

_LONGEST_PAUSE = 0.25
_BRIEF_TIMEOUT = 1.0  # For joining when the caller has only read `step`, or is leaving.
_ATTEMPTS_TO_LEAVE = 4  # With replicas, the view may be changing.
_REFUSALS = (ValueError, FloatingPointError)
_FAILURES = (OSError, ServerError, MemoryError, ValueError)


class Membership:
    """Hold the client's lock to call anything here but the properties and `abandon`."""

    def __init__(
        self,
        links: list[Link],
        rank: int | None,
        timeout: float,
        replicas: int | None,
        on_join: OnJoin,
    ) -> None:
        self.rank, self._timeout, self._on_join = rank, timeout, on_join
        self._replicas = replicas
        self._token = secrets.token_hex(8)  # It tells this client from a rival for its rank.
        self.connection = Connection(links, Progress())
        self._promised: Push | None = None
        self._unreported: Exception | None = None  # The next call raises it.
        self._abandoned = False

    @property
    def settings(self) -> dict[str, Any]:
        return self.connection.progress.settings

    @property
    def counts(self) -> Counts:
        push, counts = self._promised, list(self.connection.progress.counts)
        if push is not None:
            counts[push.edit] = max(counts[push.edit], push.promised_as or 0)
        return Counts(*counts)

    @property
    def in_doubt(self) -> bool:
        """Whether a push has neither arrived nor failed, and no other thread is seeing to it."""
        commit = self.connection.progress.commit
        push = commit.push if commit else self._promised
        return not self._abandoned and bool(push and push.thread in (None, threading.get_ident()))

    def settle(self, promise: bool = True) -> None:
        """Make `counts` true: ask the shards about the last push, or else promise it."""
        try:
            self._attempt(lambda connection: None, _BRIEF_TIMEOUT)
        except _FAILURES:
            commit = self.connection.progress.commit
            if promise and commit and not commit.settled and commit.push.is_finite():
                commit.push.promised_as, self._promised = commit.number, commit.push

    @property
    def owes_a_push(self) -> bool:
        return self._promised is not None and not self._abandoned

    def deliver(self) -> None:
        """Try to keep the promise, if there is one."""
        if self.owes_a_push:
            with contextlib.suppress(TimeoutError):  # Then `abandon` says what is lost.
                self.persist(lambda connection: None)

    def persist(self, action: Callable[[Connection], _T]) -> _T:
        """Do `action`, which must be safe to repeat, joining again as often as it takes."""

        def report_or_act(connection: Connection) -> _T:
            self._report()
            return action(connection)

        deadline, pause = None, 0.005
        while True:
            try:
                return self._attempt(report_or_act)
            except DisconnectedError as error:
                if self._abandoned:
                    raise
                deadline = deadline or time.monotonic() + self._timeout
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"{error}; gave up after {self._timeout:g} s") from None
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def exchange(self, push: Push | None, pulls: Sequence[Pull]) -> bool:
        """Gives whether a periodic checkpoint is due."""
        if push is not None:
            push.thread = threading.get_ident()
        try:
            return self.persist(lambda connection: _exchange(connection, push, pulls))
        except BaseException:
            if push is not None:
                push.thread = None
                if self.in_doubt:  # It may have to be sent again.
                    push.copy_arrays()
            raise

    def leave(self, rates: dict[Handle, float]) -> None:
        if self.rank is None:
            return
        self.deliver()
        # The first request finds a broken link, so that the second is sent on a sound one.
        messages: list[Message] = [{"op": "exchange"}, {"op": "leave", "rates": listed(rates)}]
        for message in messages:
            self.connection.progress.is_leaving = message["op"] == "leave"
            for _ in range(1 if self.connection.progress.view is None else _ATTEMPTS_TO_LEAVE):
                with contextlib.suppress(*_FAILURES):  # Servers that are gone need not be told.
                    call = functools.partial(Connection.call_all, message=message)
                    self._attempt(call, _BRIEF_TIMEOUT)
                    break
        self._report()

    def abandon(self) -> None:
        """Make the call that is under way fail, and try no more. Raises if a promise is broken."""
        owed, self._abandoned = self._promised if self.owes_a_push else None, True
        self.connection.interrupt()
        if isinstance(self._unreported, _REFUSALS):
            self._report()
        if owed is not None and not owed.taken:
            raise TimeoutError(
                f"[pserver] {'edit' if owed.edit else 'step'} {owed.promised_as} of rank "
                f"{self.rank} may be lost: the client counted it, and the servers have not "
                "answered since. Connect again, and go on from the new client's count"
            )

    def become_reader(self) -> None:
        """In the child of a fork. The connections and the rank stay the parent's."""
        old, known = self.connection, self.connection.progress
        for link in old.all_links:
            link.forget()
        progress = Progress(known.settings, known.run, known.view)
        self.connection = Connection([link.unopened() for link in old.all_links], progress)
        self.rank = self._promised = self._unreported = None
        self._token = secrets.token_hex(8)

    def disconnect(self) -> None:
        if not self.connection.in_use:  # Or else a signal handler is calling, and its user will.
            self.connection.close()

    def raise_next(self, error: Exception) -> None:
        """The next call raises it, before it does anything."""
        self._unreported = self._unreported or error

    def _report(self) -> None:
        error, self._unreported = self._unreported, None
        if error is not None:
            self.connection.refusal = error
            raise error

    def _attempt(self, action: Callable[[Connection], _T], brief: float | None = None) -> _T:
        connection = self._claim_connection()
        try:
            if not connection.joined or self._promised is not None:
                self._recover(connection, brief)
            result = action(connection)
        except BaseException as error:
            if error is not connection.refusal or not connection.joined:
                connection.close()
            connection.refusal, connection.in_use = None, False
            raise
        connection.in_use = False
        return result

    def _claim_connection(self) -> Connection:
        old = self.connection
        was_in_use, old.in_use = old.in_use, True
        if old.joined and not was_in_use:
            return old
        if was_in_use:
            old.interrupt()  # A call that a signal has suspended may still be inside it.
        else:
            old.close()
        links = [link.unopened() for link in old.all_links]
        new = Connection(links, dataclasses.replace(old.progress))
        new.in_use = True
        replaced, self.connection = self.connection, new
        replaced.interrupt()  # It is not `old` if a signal handler has just used the client.
        if self._abandoned:
            raise DisconnectedError("[pserver] the client was abandoned")
        return new

    def _recover(self, connection: Connection, brief: float | None) -> None:
        for link in connection.all_links:
            link.limit_waits(brief)
        if not connection.joined:
            self._join(connection)
        try:
            if (push := self._promised) is not None and not push.taken:
                _exchange(connection, push, ())
        except _REFUSALS as error:  # No later attempt could succeed.
            self._unreported = error
        finally:
            for link in connection.all_links:
                link.limit_waits(None)
        self._promised = None

    def _join(self, connection: Connection) -> None:
        progress, rates = connection.progress, {}
        run, counts, own = connection.join(self.rank, self._token, self._timeout, self._replicas)
        commit, restored = progress.commit, progress.run not in (None, run)
        if self.rank is not None:
            # A commit that reached only some shards is staged on the rest. This completes it.
            resume = {"op": "resume", "restored": restored, **counts._asdict()}
            rates = connection.call_in_order(resume)[0].get("rates", {})
        expected = [progress.counts]
        if commit is not None:
            name = Counts._fields[commit.push.edit]
            expected.append(progress.counts._replace(**{name: commit.number}))
        went_back = any(map(operator.lt, counts, progress.counts))
        lost = (restored or went_back) and counts not in expected
        self._on_join(connection, rates if restored else None, lost)
        if lost:
            self._unreported, self._promised = RestoredError(counts.step), None
        if commit is not None:
            commit.settle(counts if restored else own)
        progress.run, progress.counts, progress.commit = run, counts, None
        connection.joined = True


def _exchange(connection: Connection, push: Push | None, pulls: Sequence[Pull]) -> bool:
    progress, shares = connection.progress, connection.shares
    if push is None or push.taken:
        requests = requests_for({}, (), pulls, shares)
        connection.check_sizes(requests)
        replies = connection.ask(requests)
    else:
        replies = _push_and_pull(connection, push, pulls)
    progress.left = replies[0].get("left", [] if "step" in replies[0] else progress.left)
    if len(shares) > 1 and _complete_pushes_of_the_dead(connection, replies) and pulls:
        connection.call(requests_for({}, (), pulls, shares))
    else:
        connection.check(replies)
    return "checkpoint" in replies[0]


def _push_and_pull(connection: Connection, push: Push, pulls: Sequence[Pull]) -> list[Message]:
    progress, shares = connection.progress, connection.shares
    commit = Commit(push, progress.counts[push.edit] + 1)
    stage: Message = {"stage": commit.number}
    order: Message = {"commit": commit.number}
    if push.edit:
        stage["edit"] = order["edit"] = True
    if push.rates:
        stage["rates"] = listed(push.rates)
    if push.clip is not None and _stage_and_clip(connection, push, stage):
        requests = requests_for(order, (), pulls, shares)
        connection.check_sizes(requests)
    elif len(shares) == 1:  # A lone shard needs nobody's agreement, so one request does it all.
        requests = requests_for(stage | order, push.changes, pulls, shares)
        connection.check_sizes(requests)
    else:
        staging = requests_for(stage, push.changes, (), shares)
        requests = requests_for(order, (), pulls, shares)
        connection.check_sizes(staging)
        connection.check_sizes(requests)
        connection.call(staging)
    progress.commit = commit
    in_order = connection.in_order and (push.edit or progress.settings["mode"] == "async")
    replies = connection.ask_in_order(requests) if in_order else connection.ask(requests)
    (step, edits), *others = {(reply.get("step"), reply.get("edits", 0)) for reply in replies}
    if step is None or others or len(replies) < len(shares):
        connection.joined = False  # Joining again will bring all the shards to one step.
    else:
        commit.settle(counts := Counts(step, edits))
        progress.counts, progress.commit = counts, None
    return replies


def _stage_and_clip(connection: Connection, push: Push, stage: Message) -> bool:
    """Learn the norm of the whole round. Gives True if the push can stay as it was staged."""
    staging = requests_for(stage | {"measure": True}, push.changes, (), connection.shares)
    connection.check_sizes(staging)
    replies = connection.call(staging)
    norm = math.sqrt(sum(reply.get("squares", 0) for reply in replies))
    assert push.clip is not None
    own = push.clip / norm if norm > push.clip else 1.0
    if (factor := next((reply["factor"] for reply in replies if "factor" in reply), own)) != 1:
        push.scale(factor)
    push.clip = None
    return factor == 1


def _complete_pushes_of_the_dead(connection: Connection, replies: list[Message]) -> bool:
    """If a dead trainer's commit reached only some shards, tell the rest, and give True."""
    reported = {(stream, number) for reply in replies for stream, number in reply.get("lost", ())}
    if len(reported) == len(dict(reported)) or not connection.joined:
        return False
    cut = [0] * 2 * connection.progress.settings["num_gradient_servers"]
    for stream, number in reported:
        cut[stream] = max(cut[stream], number)
    connection.call_in_order({"op": "complete", "cut": cut})
    return True
