"""A trainer's side of the parameter server."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from plait import _core
from plait._base import Array, as_array, describe
from plait.io.internal import open_arrays
from plait.pserver._client.caller import Caller, Round
from plait.pserver._client.importing import check_file, specs_in
from plait.pserver._client.rounds import Change
from plait.pserver._client.snapshots import declared
from plait.pserver._client.tables import DenseTable, SparseTable, Table
from plait.pserver._client.tickets import Ticket
from plait.pserver._errors import non_finite_weights
from plait.pserver._keys import PathLike
from plait.pserver._spec import Spec, check_name
from plait.pserver._wire import ASSIGN


class Client(Caller):
    """One trainer's connections to all the shards. `connect` makes one.

    Threads may share it, and then take turns. A signal handler may use it too. A `with` block that
    ends normally closes it. One that ends in an exception abandons it, so the other trainers do not
    go on without it. In the child of a fork it is a reader, with connections of its own.
    """

    @property
    def rank(self) -> int | None:
        """This trainer's number, or `None` for a client that only pulls."""
        return self._membership.rank

    @property
    def trainers(self) -> int:
        """The servers' `num_gradient_servers`."""
        return int(self._membership.settings["num_gradient_servers"])

    @property
    def mode(self) -> str:
        """The servers' mode, "sync" or "async"."""
        return str(self._membership.settings["mode"])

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

        Pulls store nothing in such a table, and keep no row alive. Each shard holds an equal share
        of the cap, so with several shards eviction may begin a little before the table is full.
        """
        return self._sparse(
            Spec(name, True, (width,), optimizer, settings, init_scale, seed, max_rows)
        )

    def table(self, name: str) -> DenseTable | SparseTable:
        """A table that another trainer declares. Waits for that, up to the timeout."""
        check_name("table", name)
        message = {"op": "describe", "name": name}
        reply = self._perform(lambda connection: connection.call_all(message))[0]
        spec = Spec(**reply["spec"])
        if spec.sparse:
            return self._register(SparseTable(self, spec, self._shards), reply)
        return self._register(DenseTable(self, spec, self._shards), reply)

    def load(self, path: PathLike) -> dict[str, DenseTable | SparseTable]:
        """Import every table of a file from `plait.pserver.export`, and give them by name.

        A table that does not exist yet is declared as it was when it was exported.

        Rows that would overflow any shard's share of `max_rows` are refused, so declare a larger
        cap before you move a full table to other shards.
        """
        with open_arrays(path) as file:
            specs, existing = specs_in(file), declared(self)
            for spec in specs:
                check_file(file, spec.name, self, existing.get(spec.name, spec))
            tables: dict[str, DenseTable | SparseTable] = {}
            for spec in specs:
                name = spec.name
                if name in existing or spec.sparse:
                    tables[name] = self.table(name) if name in existing else self._sparse(spec)
                    tables[name]._load(file, name)
                else:
                    tables[name] = self.dense(
                        name, file.read(name), spec.optimizer, **spec.settings
                    )
            return tables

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
        self._check_trainer("checkpoint")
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
        """Disconnect at once without leaving. To the other trainers, this rank has died.

        Raises `TimeoutError` if `step` has counted a push that the servers may not have.
        """
        self._abandon()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is None:
                self.close()
            elif self._membership.in_doubt:
                with self._lock:  # This is the last chance to learn whether a push arrived.
                    self._membership.settle(promise=False)
        finally:
            self.abandon()

    def __repr__(self) -> str:
        step = self._membership.counts.step
        return f"<Client of rank {self.rank} at step {step}, on {self._shards} shards>"

    def _sparse(self, spec: Spec) -> SparseTable:
        if spec.max_rows is not None and spec.max_rows < self._shards:
            raise ValueError(
                f"[sparse] expected max_rows to allow a row on each of {self._shards} shards, "
                f"got {spec.max_rows}"
            )
        return self._declare(SparseTable(self, spec, self._shards), [[]] * self._shards)

    def _prepare(
        self,
        push: Mapping[Any, Any] | None,
        pull: Mapping[Any, Any] | None,
        new_weights: Mapping[DenseTable, Array] | None = None,
    ) -> Round:
        """`new_weights` go in before the gradients."""
        if push is not None:
            self._check_trainer("push")
        changes = [table._gradient(value) for table, value in self._items(push)]
        if new_weights:
            changes += [Change(t, ASSIGN, t._split(value)) for t, value in new_weights.items()]
        pulls = [table._plan(wanted) for table, wanted in self._items(pull)]
        return Round(self._step_of(changes) if changes else None, pulls)

    def _items(self, given: Mapping[Any, Any] | None) -> Iterable[tuple[Table, Any]]:
        if given is None:
            return ()
        if type(given) is not dict and not isinstance(given, Mapping):
            raise TypeError(f"[exchange] expected a dict by table, got {describe(given)}")
        for table in given:
            if not isinstance(table, Table) or table._client is not self:
                raise TypeError(f"[exchange] expected this client's tables, got {describe(table)}")
        return given.items()


def connect(
    addresses: str | Iterable[str],
    rank: int | None = 0,
    *,
    key: PathLike | None = None,
    timeout: float = 60.0,
    shared_memory: bool = True,
    replicas: int | None = None,
) -> Client:
    """Join a job as one of its trainers. Waits for servers that have not started yet.

    A reader that pulls an unknown id gets the row's initial values, and stores no row. If it
    declares a table before any trainer has, it gets a private one until a trainer does.

    Shared memory carries arrays of 16 KiB or more. The socket carries them instead if the server
    belongs to another user, runs in another container, or is short of memory or file descriptors,
    and on a Python that lacks `os.memfd_create`.

    Args:
        addresses: Every shard of every server, in the same order for all trainers.
        rank: From 0 to `num_gradient_servers - 1`. With `None`, the client is a reader: it
            can pull, but it changes nothing, and nobody waits for it.
        key: The servers' key file.
        timeout: The most seconds that any wait lasts, for a trainer or for a shard.
        shared_memory: Use it, in place of the socket, for the arrays of shards on this host.
        replicas: How many servers keep each row. With 2, training outlives any one of them. The
            first client decides, so by default it is what the job has, or else 1.
    """
    return Client(addresses, rank, key, timeout, shared_memory, replicas)
