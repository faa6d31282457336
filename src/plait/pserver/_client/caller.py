"""The core of a client, on which its tables are built: one call to the shards at a time."""

import atexit
import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar, cast

from plait._base import Array, Lock, whole_number
from plait.pserver._client.connection import Connection, Counts
from plait.pserver._client.links import Request, make_links
from plait.pserver._client.membership import Membership
from plait.pserver._client.rounds import Change, Handle, Pull, Push, copied, listed
from plait.pserver._client.tickets import Pulled, Task, Ticket
from plait.pserver._errors import RestoredError, ServerError
from plait.pserver._keys import PathLike
from plait.pserver._wire import Message

_T = TypeVar("_T")
_Handle = TypeVar("_Handle", bound=Handle)


class Round(NamedTuple):
    push: Push | None
    pulls: list[Pull]


class Declaration(NamedTuple):
    message: Message
    blocks: list[list[Array]]  # For each part, a dense table's initial values.


class Caller:
    """What `Client` is made of, apart from its public methods, which know of tables."""

    def __init__(
        self,
        addresses: str | Iterable[str],
        rank: int | None,
        key: PathLike | None,
        timeout: float,
        shared_memory: bool = True,
        replicas: int | None = None,
    ) -> None:
        links = make_links(addresses, key, timeout, shared_memory)
        rank = None if rank is None else whole_number("connect", "a rank", rank, 0)
        replicas = None if replicas is None else whole_number("connect", "replicas", replicas, 1)
        self._membership = Membership(links, rank, float(timeout), replicas, self._after_joining)
        self._shards, self._timeout = len(links), float(timeout)
        self._tables: dict[str, Handle] = {}
        self._retuned: set[Handle] = set()  # Those whose rates the servers may not have.
        self._declarations: dict[str, Declaration] = {}
        self._lock = Lock()
        self._ticket: Ticket | None = None
        self._closed = self._waits_at_exit = self._forked = False
        _callers.add(self)
        self._membership.persist(lambda connection: None)

    def _counts(self) -> Counts:
        if self._membership.in_doubt:
            with self._lock:
                self._finish_at_exit()
                self._membership.settle()
        return self._membership.counts

    def _check_trainer(self, operation: str) -> None:
        if self._membership.rank is None:
            why = ", as every client is in the child of a fork" if self._forked else ""
            raise ValueError(f"[{operation}] expected a trainer, got a client with rank=None{why}")

    def _step_of(self, changes: list[Change]) -> Push:
        self._check_trainer("push")
        return Push(changes, self._new_rates() if self._retuned else {})

    def _edit(self, change: Change) -> None:
        self._check_trainer(str(change.action))
        self._run(Round(Push([change], {}, edit=True), []))

    def _new_rates(self) -> dict[Handle, float]:
        return {table: table._lr for table in list(self._retuned)}

    def _note_rates(self, sent: dict[Handle, float]) -> None:
        for table, lr in sent.items():
            self._retuned.discard(table)
            if table._lr != lr:  # It has been set again since.
                self._retuned.add(table)

    def _run(self, prepared: Round) -> Pulled:
        with self._lock:
            self._wait_for_ticket()
            return self._exchange(prepared)

    def _start(self, prepared: Round) -> Ticket:
        if prepared.push is not None:
            prepared.push.copy_arrays()
        for pull in prepared.pulls:
            pull.parts[:] = copied(pull.parts)
        task = Task(functools.partial(self._exchange, prepared), self._lock)
        with self._lock:
            self._wait_for_ticket()
            self._finish_at_exit()
            ticket = self._ticket = Ticket(task)
            task.start()
        return ticket

    def _exchange(self, prepared: Round) -> Pulled:
        push, pulls = prepared
        checkpoint_due = self._membership.exchange(push, pulls)
        if push is not None and push.rates:
            self._note_rates(push.rates)
        if checkpoint_due:
            self._save_periodically()
        return {pull.table: pull.result for pull in pulls}

    def _perform(self, action: Callable[[Connection], _T]) -> _T:
        with self._lock:
            self._wait_for_ticket()
            return self._membership.persist(action)

    def _describe(self, name: str) -> Message:
        return self._perform(lambda c: c.call_all({"op": "describe", "name": name}))[0]

    def _wait_for_ticket(self) -> None:
        if self._closed:
            raise ValueError("[pserver] expected an open client, got one that is closed")
        while (ticket := self._ticket) is not None:
            if ticket._collected:
                self._ticket = None
            else:
                ticket.result()

    def _finish_at_exit(self) -> None:
        if not self._waits_at_exit:
            atexit.register(self._finish)
            self._waits_at_exit = True

    def _finish(self) -> None:
        """A program that never closes its client must not lose a push in silence either."""
        self._wait_for_ticket()
        with self._lock:
            self._membership.deliver()
        if self._membership.owes_a_push:
            self._membership.abandon()

    def _register(self, table: _Handle, reply: Message) -> _Handle:
        """A table has one handle, but one that was dropped and declared again is another table."""
        name, table._drops, table._lr = table._spec.name, reply["drops"], reply["lr"]
        if (known := self._tables.setdefault(name, table))._drops != table._drops:
            self._forget(known)
            self._tables[name] = table
        return cast(_Handle, self._tables[name])

    def _forget(self, table: Handle) -> None:
        """It has been dropped."""
        table._is_dropped, name = True, table._spec.name
        self._retuned.discard(table)
        if self._tables.get(name) is table:
            self._declarations.pop(name, None)
            del self._tables[name]

    def _declare(self, table: _Handle, blocks: list[list[Array]]) -> _Handle:
        declaration = Declaration({"op": "declare", "spec": table._spec.to_json()}, blocks)
        reply = self._perform(functools.partial(_send_declaration, declaration=declaration))
        table = self._register(table, reply)
        # The servers forget it if they go back to an earlier checkpoint, and a reader's own table
        # lasts only as long as its connection.
        private = self._membership.rank is None and not reply["exists"]
        needed = private or self._membership.settings["checkpoint_dir"] is not None
        if needed and table._spec.name not in self._declarations:
            again = declaration.message | {"again": True, "drops": reply["drops"]}
            copies = [[array.copy() for array in block] for block in blocks]
            self._declarations[table._spec.name] = Declaration(again, copies)
        return table

    def _after_joining(
        self, connection: Connection, restored_rates: dict[str, float] | None, steps_lost: bool
    ) -> None:
        if restored_rates is None and self._membership.rank is not None:
            return
        for declaration in list(self._declarations.values()):
            _send_declaration(connection, declaration)
        for name, table in list(self._tables.items()):
            if steps_lost:
                table._lr = (restored_rates or {}).get(name, table._spec.rule.lr)
            self._retuned.add(table)

    def _checkpoint(self, connection: Connection) -> None:
        rates = self._new_rates()
        cut = pause(connection, {"for": "checkpoint", "rates": listed(rates)})
        self._note_rates(rates)
        connection.call_all({"op": "save", "cut": cut})

    def _save_periodically(self) -> None:
        """The push that made it due has succeeded, so a failure is raised by the next call."""
        try:
            with contextlib.suppress(TimeoutError):  # A slow client may miss the shards' pause.
                return self._membership.persist(self._checkpoint)
            self._membership.persist(self._checkpoint)
        except RestoredError:
            raise
        except (ServerError, TimeoutError, MemoryError) as error:
            failure = ServerError(
                f"[checkpoint] expected to save at step {self._membership.counts.step}, but: "
                f"{error}. The servers still have every step; make room or mend the folder, and "
                "call client.checkpoint()"
            )
            self._membership.raise_next(failure)


def pause(connection: Connection, details: Message) -> list[int]:
    """Hold back all commits, and give the cut that has every push that any shard has applied."""
    # The first shard is paused first, so that two clients take turns.
    replies = connection.call_in_order({"op": "pause", **details})
    return [max(steps) for steps in zip(*(reply["cut"] for reply in replies), strict=True)]


def _send_declaration(connection: Connection, declaration: Declaration) -> Message:
    message, blocks = declaration
    requests = [
        Request(message, [array for part in share.held for array in blocks[part]])
        for share in connection.shares
    ]
    connection.check_sizes(requests)
    # The first shard decides whose initial values count, so that all come from one trainer.
    return connection.check(connection.ask_in_order(requests, ("exists", "drops")))[0]


def _become_readers() -> None:
    for caller in list(_callers):
        caller._ticket, caller._forked = None, True
        caller._membership.become_reader()


_callers: weakref.WeakSet[Caller] = weakref.WeakSet()
os.register_at_fork(after_in_child=_become_readers)
