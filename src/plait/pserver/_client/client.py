"""A trainer's side of the parameter server."""

import atexit
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np

from plait import _core
from plait._base import Array, Lock, as_array, describe, whole_number
from plait.pserver._client.connection import Connection, Counts
from plait.pserver._client.importing import load_tables
from plait.pserver._client.links import Request, make_links
from plait.pserver._client.membership import Membership
from plait.pserver._client.rounds import Change, Pull, Push, copied
from plait.pserver._client.tables import DenseTable, SparseTable, Table
from plait.pserver._client.tickets import Pulled, Task, Ticket
from plait.pserver._errors import RestoredError, ServerError, non_finite_weights
from plait.pserver._keys import PathLike
from plait.pserver._spec import Spec, check_name
from plait.pserver._wire import ASSIGN, Message

_T = TypeVar("_T")
_Table = TypeVar("_Table", bound=Table)


class Round(NamedTuple):
    push: Push | None
    pulls: dict[Table, Pull]


class Client:
    """One trainer's connections to all the shards. `connect` makes one.

    Threads may share it, and then take turns. A signal handler may use it too. A `with` block that
    ends normally closes it. One that ends in an exception abandons it, so the other trainers do not
    go on without it.
    """

    def __init__(
        self,
        addresses: str | Iterable[str],
        rank: int | None,
        key: PathLike | None,
        timeout: float,
        shared_memory: bool = True,
    ) -> None:
        links = make_links(addresses, key, timeout, shared_memory)
        rank = None if rank is None else whole_number("connect", "a rank", rank, 0)
        self._membership = Membership(links, rank, float(timeout), self._after_joining)
        self._shards = len(links)
        self._tables: dict[str, Table] = {}
        self._declarations: dict[str, list[Request]] = {}
        self._lock = Lock()
        self._ticket: Ticket | None = None
        self._closed = self._waits_at_exit = False
        self._pid = os.getpid()
        self._membership.persist(lambda connection: None)

    @property
    def rank(self) -> int | None:
        """This trainer's number, or `None` for a client that only pulls."""
        return self._membership.rank

    @property
    def trainers(self) -> int:
        """The servers' `num_gradient_servers`."""
        return int(self._membership.settings["num_gradient_servers"])

    @property
    def step(self) -> int:
        """The number of this rank's last push. A trainer that rejoins goes on from here.

        After a push has raised, this says whether it counts. It may take a second to find out.
        """
        return self._counts().step

    @property
    def edits(self) -> int:
        """How many times this rank has assigned rows, deleted rows or dropped a table.

        After one of those has raised, this says whether it counts, as `step` does for a push.
        """
        return self._counts().edits

    def dense(self, name: str, initial: Any, optimizer: str = "sgd", **settings: Any) -> DenseTable:
        """Declare a table of the shape of `initial`. If it exists already, its values stay.

        `optimizer` names a class of `plait.optim` in lower case, and `settings` are its arguments.
        """
        values = as_array("dense", initial, np.float32)
        if not np.isfinite(_core.euclidean_norm(values)):
            raise non_finite_weights("dense", name)
        table = DenseTable(self, Spec(name, False, values.shape, optimizer, settings), self._shards)
        return self._declare(table, [[block] for block in table._cut(values)])

    def sparse(
        self,
        name: str,
        width: int,
        optimizer: str = "sgd",
        *,
        init_scale: float = 0.05,
        seed: int = 0,
        max_rows: int | None = None,
        **settings: Any,
    ) -> SparseTable:
        """Declare a table of rows. A new row is uniform in ±`init_scale`, by seed, name and id.

        With `max_rows`, the least recently pushed rows beyond that many are deleted.
        """
        spec = Spec(name, True, (width,), optimizer, settings, init_scale, seed, max_rows)
        if spec.max_rows is not None and spec.max_rows < self._shards:
            raise ValueError(
                f"[sparse] expected max_rows to allow a row on each of {self._shards} shards, "
                f"got {spec.max_rows}"
            )
        return self._declare(SparseTable(self, spec, self._shards), [[]] * self._shards)

    def table(self, name: str) -> DenseTable | SparseTable:
        """A table that another trainer declares. Waits for that, up to the timeout."""
        check_name("table", name)
        message = {"op": "describe", "name": name}
        reply = self._perform(lambda connection: connection.call_all(message))[0]
        return self._register(self._handle(Spec(**reply["spec"])), reply)

    def load(self, path: PathLike) -> dict[str, DenseTable | SparseTable]:
        """Import every table of a file from `plait.pserver.export`, and give them by name.

        A table that does not exist yet is declared as it was when it was exported.
        """
        return load_tables(self, path)

    def exchange(
        self, push: Mapping[Any, Any] | None = None, pull: Mapping[Any, Any] | None = None
    ) -> dict[Table, Array]:
        """One round for any number of tables: a push, applied whole or not at all, then a pull.

        Args:
            push: For each dense table its gradient, and for each sparse one `(ids, gradients)`.
            pull: For each dense table `None`, and for each sparse one its ids.
        """
        return self._run(self._prepare(push, pull))

    def submit(
        self, push: Mapping[Any, Any] | None = None, pull: Mapping[Any, Any] | None = None
    ) -> Ticket:
        """`exchange` in the background, on copies of the arrays.

        The client's next call waits for it, and raises its error if `result` has not done so.
        """
        return self._start(self._prepare(push, pull))

    def checkpoint(self) -> None:
        """Save every shard now, with all of this trainer's pushes, and wait until it is on disk."""
        self._perform(self._checkpoint)

    def close(self) -> None:
        """Leave the job: from now on, rounds neither wait for this rank nor count it."""
        with self._lock:
            if self._closed:
                return
            try:
                self._wait_for_ticket()
                self._membership.leave(self._new_rates())
            finally:
                self.abandon()

    def abandon(self) -> None:
        """Disconnect at once without leaving. To the other trainers, this rank has died."""
        self._closed = True
        self._membership.abandon()
        atexit.unregister(self._finish_at_exit)
        with self._lock:
            self._membership.disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is None:
                self.close()
            else:
                _ = self.step  # This is the last chance to learn whether a push arrived.
        finally:
            self.abandon()

    def __repr__(self) -> str:
        step = self._membership.counts.step
        return f"<Client of rank {self.rank} at step {step}, on {self._shards} shards>"

    def _counts(self) -> Counts:
        if self._membership.in_doubt:
            with self._lock:
                self._membership.settle()
        return self._membership.counts

    def _edit(self, change: Change) -> None:
        if self.rank is None:
            raise ValueError(f"[{change.action}] expected a trainer, got a client with rank=None")
        self._run(Round(Push([change], {}, edit=True), {}))

    def _prepare(
        self,
        push: Mapping[Any, Any] | None,
        pull: Mapping[Any, Any] | None,
        new_weights: Mapping[DenseTable, Array] | None = None,
    ) -> Round:
        """With `new_weights`, which go in before the gradients, even an empty push is a step."""
        if push is not None and self.rank is None:
            raise ValueError("[push] expected a trainer, got a client with rank=None")
        changes = [Change(t.name, t.lr, t._split(value)) for t, value in self._items(push)]
        if new_weights:
            changes += [Change(t.name, ASSIGN, t._split(value)) for t, value in new_weights.items()]
        pulls = {table: table._plan(wanted) for table, wanted in self._items(pull)}
        is_step = changes or new_weights is not None
        return Round(Push(changes, self._new_rates()) if is_step else None, pulls)

    def _items(self, given: Mapping[Any, Any] | None) -> Iterable[tuple[Table, Any]]:
        if given is None:
            return ()
        if type(given) is not dict and not isinstance(given, Mapping):
            raise TypeError(f"[exchange] expected a dict by table, got {describe(given)}")
        for table in given:
            if not isinstance(table, Table) or table._client is not self:
                raise TypeError(f"[exchange] expected this client's tables, got {describe(table)}")
        return given.items()

    def _new_rates(self) -> dict[str, float]:
        return {t.name: t.lr for t in list(self._tables.values()) if t._lr != t._servers_lr}

    def _run(self, prepared: Round) -> Pulled:
        with self._lock:
            self._wait_for_ticket()
            return self._exchange(prepared)

    def _start(self, prepared: Round) -> Ticket:
        if prepared.push is not None:
            prepared.push.copy_arrays()
        for pull in prepared.pulls.values():
            pull.parts[:] = copied(pull.parts)
        task = Task(functools.partial(self._exchange, prepared), self._lock)
        with self._lock:
            self._wait_for_ticket()
            if not self._waits_at_exit:
                atexit.register(self._finish_at_exit)
                self._waits_at_exit = True
            ticket = self._ticket = Ticket(task)
            task.start()
        return ticket

    def _exchange(self, prepared: Round) -> Pulled:
        push, pulls = prepared
        checkpoint_due = self._membership.exchange(push, list(pulls.values()))
        for name, lr in push.rates.items() if push else ():
            self._tables[name]._servers_lr = lr
        if checkpoint_due:
            self._checkpoint_or_warn()
        return {table: pull.result() for table, pull in pulls.items()}

    def _perform(self, action: Callable[[Connection], _T]) -> _T:
        with self._lock:
            self._wait_for_ticket()
            return self._membership.persist(action)

    def _wait_for_ticket(self) -> None:
        if self._closed:
            raise ValueError("[pserver] expected an open client, got one that is closed")
        while (ticket := self._ticket) is not None:
            if ticket._collected:
                self._ticket = None
            else:
                ticket.result()

    def _finish_at_exit(self) -> None:
        if self._ticket is not None and os.getpid() == self._pid:
            self._ticket._task.finish()

    def _handle(self, spec: Spec) -> DenseTable | SparseTable:
        return (SparseTable if spec.sparse else DenseTable)(self, spec, self._shards)

    def _register(self, table: _Table, reply: Message) -> _Table:
        """A table has one handle, but one that was dropped and declared again is another table."""
        table._lr = table._servers_lr = reply["lr"]
        table._drops = reply["drops"]
        if self._tables.setdefault(table.name, table)._drops != table._drops:
            self._tables[table.name]._replaced = True
            self._tables[table.name] = table
            self._declarations.pop(table.name, None)
        return cast(_Table, self._tables[table.name])

    def _declare(self, table: _Table, arrays: list[list[Array]]) -> _Table:
        message = {"op": "declare", "spec": table._spec.to_json()}
        requests = [Request(message, part) for part in arrays]
        reply = self._perform(functools.partial(_send_declaration, requests=requests))
        table = self._register(table, reply)
        # The servers forget it if they go back to an earlier checkpoint, and a reader's own table
        # lasts only as long as its connection.
        private = self.rank is None and not reply["exists"]
        if private or self._membership.settings["checkpoint_dir"] is not None:
            again = message | {"again": True, "drops": reply["drops"]}
            copies = [Request(again, [array.copy() for array in part]) for part in arrays]
            self._declarations.setdefault(table.name, copies)
        return table

    def _after_joining(
        self, connection: Connection, restored_rates: dict[str, float] | None, steps_lost: bool
    ) -> None:
        if restored_rates is None and self.rank is not None:
            return
        for requests in list(self._declarations.values()):
            _send_declaration(connection, requests)
        for table in list(self._tables.values()):
            table._servers_lr = (restored_rates or {}).get(table.name, table._spec.rule.lr)
            if steps_lost:
                table._lr = table._servers_lr

    def _checkpoint(self, connection: Connection) -> None:
        # Shard 0 is paused first, so that two trainers who save at once take turns.
        pause = {"op": "pause", "rates": (rates := self._new_rates())}
        replies = connection.call([Request(pause)]) + connection.call_all(pause, first=1)
        for name, lr in rates.items():
            self._tables[name]._servers_lr = lr
        # The checkpoint holds every push that any shard has applied.
        cut = [max(steps) for steps in zip(*(reply["cut"] for reply in replies), strict=True)]
        connection.call_all({"op": "save", "cut": cut})

    def _checkpoint_or_warn(self) -> None:
        """The push that made it due has succeeded, so a full disk should not fail that call."""
        try:
            self._membership.persist(self._checkpoint)
        except RestoredError:
            raise
        except (ServerError, TimeoutError, MemoryError) as error:
            warnings.warn(f"{error}; training goes on unsaved", RuntimeWarning, stacklevel=6)


def _send_declaration(connection: Connection, requests: list[Request]) -> Message:
    # Shard 0 decides whose initial values count, so that the blocks all come from one trainer.
    connection.check_sizes(requests)
    (reply,) = connection.call(requests[:1])
    found = {name: reply[name] for name in ("exists", "drops") if name in reply}
    connection.call([Request(each.message | found, each.arrays) for each in requests[1:]], 1)
    return reply


def connect(
    addresses: str | Iterable[str],
    rank: int | None = 0,
    *,
    key: PathLike | None = None,
    timeout: float = 60.0,
    shared_memory: bool = True,
) -> Client:
    """Join a job as one of its trainers. Waits for servers that have not started yet.

    Args:
        addresses: Every shard of every server, in the same order for all trainers.
        rank: From 0 to `num_gradient_servers - 1`. With `None`, the client is a reader: it
            can pull, but it changes nothing, and nobody waits for it.
        key: The servers' key file.
        timeout: The most seconds that any wait lasts, for a trainer or for a shard.
        shared_memory: Use it, in place of the socket, for the arrays of shards on this host.
    """
    return Client(addresses, rank, key, timeout, shared_memory)
