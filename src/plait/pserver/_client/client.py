"""A trainer's side of the parameter server."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np

from plait import _core
from plait._base import Array, as_array, describe, whole_number
from plait.pserver._client.links import Request, make_links
from plait.pserver._client.membership import Membership
from plait.pserver._client.tables import DenseTable, Part, Pull, SparseTable, Table
from plait.pserver._errors import RestoredError, ServerError
from plait.pserver._keys import PathLike
from plait.pserver._server.barrier import widest
from plait.pserver._spec import Spec, check_name
from plait.pserver._wire import Message

_T = TypeVar("_T")
_Table = TypeVar("_Table", bound=Table)


class _Round(NamedTuple):
    pushes: list[tuple[str, float, list[Part]]]  # With each table's name and learning rate.
    pulls: dict[Table, Pull]


class Ticket:
    """An exchange that runs in the background. `Client.submit` makes one."""

    def __init__(self, future: futures.Future[dict[Table, Array]]) -> None:
        self._future, self._collected = future, False

    def done(self) -> bool:
        """Whether `result` would return, or raise, at once."""
        return self._future.done()

    def result(self) -> dict[Table, Array]:
        """Wait for what was pulled. The client's timeout holds for the exchange itself."""
        futures.wait([self._future])
        self._collected = True
        return self._future.result()


class Client:
    """One trainer's connections to all the shards. `connect` makes one.

    Threads may share it, and then take turns. A `with` block that ends normally closes it. One
    that ends in an exception abandons it, so the other trainers do not go on without it.
    """

    def __init__(
        self, addresses: str | Iterable[str], rank: int | None, key: PathLike | None, timeout: float
    ) -> None:
        links = make_links(addresses, key, timeout)
        rank = None if rank is None else whole_number("connect", "a rank", rank, 0)
        self._membership = Membership(links, rank, float(timeout), self._declare_again)
        self._shards = len(links)
        self._tables: dict[str, Table] = {}
        self._declarations: dict[str, list[Request]] = {}
        self._turn = threading.RLock()
        self._background = futures.ThreadPoolExecutor(1, "plait.pserver")
        self._ticket: Ticket | None = None
        self._closed = False
        self._membership.persist(lambda: None)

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
        """The number of this rank's last push. A trainer that rejoins goes on from here."""
        return self._membership.step

    def dense(self, name: str, initial: Any, optimizer: str = "sgd", **settings: Any) -> DenseTable:
        """Declare a table of the shape of `initial`. If it exists already, its values stay.

        `optimizer` names a class of `plait.optim` in lower case, and `settings` are its arguments.
        """
        values = as_array("dense", initial, np.float32)
        if not np.isfinite(_core.euclidean_norm(values)):
            raise ValueError(f"[dense] expected finite values for {name!r}, got NaN or infinity")
        table = DenseTable(self, Spec(name, False, values.shape, optimizer, settings), self._shards)
        self._declare(table, [[block] for block in table._cut(values)])
        return self._register(table)

    def sparse(
        self,
        name: str,
        width: int,
        optimizer: str = "sgd",
        *,
        init_scale: float = 0.05,
        seed: int = 0,
        **settings: Any,
    ) -> SparseTable:
        """Declare a table of rows. A new row is uniform in ±`init_scale`, by seed, name and id."""
        spec = Spec(name, True, (width,), optimizer, settings, init_scale, seed)
        table = SparseTable(self, spec, self._shards)
        self._declare(table, [[]] * self._shards)
        return self._register(table)

    def table(self, name: str) -> DenseTable | SparseTable:
        """A table that another trainer declares. Waits for that, up to the timeout."""
        check_name("table", name)
        replies = self._perform(lambda: self._membership.call_all({"op": "describe", "name": name}))
        spec = Spec(**replies[0]["spec"])
        if spec.sparse:
            return self._register(SparseTable(self, spec, self._shards))
        return self._register(DenseTable(self, spec, self._shards))

    def exchange(
        self, push: Mapping[Any, Any] | None = None, pull: Mapping[Any, Any] | None = None
    ) -> dict[Table, Array]:
        """One round for any number of tables: a push, applied whole or not at all, then a pull.

        Args:
            push: For each dense table its gradient, and for each sparse one `(ids, gradients)`.
            pull: For each dense table `None`, and for each sparse one its ids.
        """
        prepared = self._prepare(push, pull)
        with self._turn:
            self._settle()
            return self._run(prepared)

    def submit(
        self, push: Mapping[Any, Any] | None = None, pull: Mapping[Any, Any] | None = None
    ) -> Ticket:
        """`exchange` in the background, on copies of the arrays.

        The client's next call waits for it, and raises its error if `result` has not done so.
        """
        prepared = self._prepare(push, pull)
        lists = [parts for _, _, parts in prepared.pushes]
        for parts in lists + [pull.parts for pull in prepared.pulls.values()]:
            parts[:] = [Part(rows, [array.copy() for array in arrays]) for rows, arrays in parts]
        with self._turn:
            self._settle()
            self._ticket = Ticket(self._background.submit(self._run, prepared))
            return self._ticket

    def checkpoint(self) -> None:
        """Save every shard now, with all of this trainer's pushes, and wait until it is on disk."""
        self._perform(self._checkpoint)

    def close(self) -> None:
        """Leave the job: from now on, rounds neither wait for this rank nor count it."""
        with self._turn:
            if self._closed:
                return
            try:
                self._settle()
                with contextlib.suppress(OSError):  # Servers that are gone need no goodbye.
                    self._membership.leave()
            finally:
                self.abandon()

    def abandon(self) -> None:
        """Disconnect at once without leaving. To the other trainers, this rank has died."""
        self._closed = True
        self._membership.abandon()
        self._background.shutdown()
        with self._turn:
            self._membership.disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abandon()

    def __repr__(self) -> str:
        return f"<Client of rank {self.rank} at step {self.step}, on {self._shards} shards>"

    def _settle(self) -> None:
        if self._closed:
            raise ValueError("[pserver] expected an open client, got one that is closed")
        if self._ticket is not None:
            futures.wait([self._ticket._future])
            ticket, self._ticket = self._ticket, None
            if not ticket._collected:
                ticket.result()

    def _perform(self, action: Callable[[], _T]) -> _T:
        with self._turn:
            self._settle()
            return self._membership.persist(action)

    def _register(self, table: _Table) -> _Table:
        return cast(_Table, self._tables.setdefault(table.name, table))

    def _declare(self, table: Table, arrays: list[list[Array]]) -> None:
        message = {"op": "declare", "spec": table._spec.to_json()}
        self._perform(lambda: self._send_declaration([Request(message, part) for part in arrays]))
        if self._membership.settings["checkpoint_dir"] is not None:
            # The servers may go back to a checkpoint from before this table was declared.
            copies = [Request(message, [array.copy() for array in part]) for part in arrays]
            self._declarations.setdefault(table.name, copies)

    def _send_declaration(self, requests: list[Request]) -> None:
        # Shard 0 decides whose initial values count, so that the blocks all come from one trainer.
        (reply,) = self._membership.call(requests[:1])
        second = {"second": reply["second"]}
        self._membership.call([Request(r.message | second, r.arrays) for r in requests[1:]], 1)

    def _declare_again(self) -> None:
        for requests in self._declarations.values():
            self._send_declaration(requests)

    def _prepare(self, push: Mapping[Any, Any] | None, pull: Mapping[Any, Any] | None) -> _Round:
        if push is not None and self.rank is None:
            raise ValueError("[push] expected a trainer, got a client with rank=None")
        return _Round(
            [(table.name, table.lr, table._split(value)) for table, value in self._items(push)],
            {table: table._plan(wanted) for table, wanted in self._items(pull)},
        )

    def _items(self, given: Mapping[Any, Any] | None) -> Iterable[tuple[Table, Any]]:
        if given is None:
            return ()
        if type(given) is not dict and not isinstance(given, Mapping):
            raise TypeError(f"[exchange] expected a dict by table, got {describe(given)}")
        for table in given:
            if not isinstance(table, Table) or table._client is not self:
                raise TypeError(f"[exchange] expected this client's tables, got {describe(table)}")
        return given.items()

    def _run(self, prepared: _Round) -> dict[Table, Array]:
        membership = self._membership
        membership.pushing = membership.step + 1 if prepared.pushes else None
        try:
            replies = membership.persist(functools.partial(self._attempt, prepared))
        finally:
            membership.pushing = None
        if "checkpoint" in replies[0]:
            self._checkpoint_or_warn()
        return {table: pull.result() for table, pull in prepared.pulls.items()}

    def _attempt(self, prepared: _Round) -> list[Message]:
        step, pushes, shards = self._membership.pushing, prepared.pushes, range(self._shards)
        orders: Message = {"op": "exchange"}
        if step is None or step <= self.step:  # It arrived before the connection broke.
            pushes = []
        elif self._shards == 1:
            orders |= {"stage": step, "commit": step}
        else:
            staging = orders | {"stage": step}
            self._membership.call([_request(staging, shard, pushes, {}) for shard in shards])
            orders, pushes = orders | {"commit": step}, []
        return self._membership.call([_request(orders, s, pushes, prepared.pulls) for s in shards])

    def _checkpoint(self) -> None:
        # Shard 0 first, so that two trainers who save at once take turns.
        held = self._membership.call([Request({"op": "hold"})])
        held += self._membership.call_all({"op": "hold"}, first=1)
        self._membership.call_all({"op": "save", "cut": widest([reply["cut"] for reply in held])})

    def _checkpoint_or_warn(self) -> None:
        """The push that made it due has succeeded, so a full disk should not undo that call."""
        try:
            self._membership.persist(self._checkpoint)
        except RestoredError:
            raise
        except (ServerError, TimeoutError) as error:
            warnings.warn(f"{error}; training goes on unsaved", RuntimeWarning, stacklevel=5)


def _request(
    orders: Message,
    shard: int,
    pushes: list[tuple[str, float, list[Part]]],
    pulls: dict[Table, Pull],
) -> Request:
    message: Message = orders | {"push": [], "pull": []}
    arrays: list[Array] = []
    for name, lr, parts in pushes:
        message["push"].append((name, parts[shard].rows, lr))
        arrays += parts[shard].arrays
    for table, pull in pulls.items():
        message["pull"].append((table.name, pull.parts[shard].rows))
        arrays += pull.parts[shard].arrays
    return Request(message, arrays, [pull.targets[shard] for pull in pulls.values()])


def connect(
    addresses: str | Iterable[str],
    rank: int | None = 0,
    *,
    key: PathLike | None = None,
    timeout: float = 60.0,
) -> Client:
    """Join a job as one of its trainers. Waits for servers that have not started yet.

    Args:
        addresses: Every shard of every server, in the same order for all trainers.
        rank: From 0 to `num_gradient_servers - 1`. With `None`, the client can pull but not push,
            and nobody waits for it.
        key: The servers' key file.
        timeout: The most seconds that any wait lasts, for a trainer or for a shard.
    """
    return Client(addresses, rank, key, timeout)
