"""Training a plait model whose weights live on the servers."""

import hashlib
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from plait import _core
from plait._base import Array, commit, describe, real_number
from plait.engine import Gradients, Parameter, Tensor
from plait.engine.internal import NarrowParameter, from_entries
from plait.optim.internal import distinct, update_rule
from plait.pserver._client.client import Client
from plait.pserver._client.rounds import Push
from plait.pserver._client.tables import DenseTable, RowGradient, SparseTable, Table, as_ids
from plait.pserver._client.tickets import Ticket
from plait.pserver._errors import RestoredError, non_finite
from plait.pserver._spec import COUNTER

_NOTHING = np.zeros(0, np.float32)
_NO_DENSE_TABLES = (
    "[Optimizer] expected dense parameters for its settings, but the model has none; "
    "a sparse table has its own, from client.sparse(...) and table.lr"
)


@runtime_checkable
class _Model(Protocol):
    def named_parameters(self) -> list[tuple[str, Parameter]]: ...


class Rows(Parameter):
    """The rows of a sparse table that one batch needs, fetched in one request.

    Call it with ids, as you would an `nn.Embedding`. `Optimizer.step` pushes its gradient.
    """

    table: SparseTable
    ids: Array

    def __new__(cls, table: SparseTable, ids: Any) -> Self:
        if not isinstance(table, SparseTable):
            raise TypeError(f"[Rows] expected a sparse table, got {describe(table)}")
        unique = np.unique(as_ids("Rows", ids))
        rows = super().__new__(cls, table.pull(unique))
        rows.table, rows.ids = table, unique
        return rows

    def __call__(self, ids: Any) -> Tensor:
        """The rows of these ids, which must be among those fetched."""
        wanted = as_ids("Rows", ids)
        places = np.searchsorted(self.ids, wanted)
        if (places == len(self.ids)).any() or (self.ids[places] != wanted).any():
            missing = np.setdiff1d(wanted, self.ids)[0]
            raise IndexError(f"[Rows] expected ids that were fetched, got {missing}")
        return self[places]


class Optimizer:
    """Like the optimizers of `plait.optim`, but a step is one round with the servers.

    It starts every trainer from rank 0's weights, or from the servers' if they have some. Weights
    that you load into the model later replace the servers' at the next step.

    Args:
        client: This trainer's.
        model: A module, whose parameters become dense tables of the same names; or a list of them.
            It needs none if all its weights are in sparse tables. Narrow ones stay as they are.
        optimizer: The rule, as for `Client.dense`, with its `settings`.
        clip: The largest norm of a step's gradient, which in sync mode is that of all trainers'
            gradients together. Give every trainer the same.
        overlap: Let `step` return while its round is under way. The weights are then one step old.
        prefix: Goes before each table's name, to keep two models apart. Without one, a second
            model whose parameters have the same names is refused.
    """

    def __init__(
        self,
        client: Client,
        model: _Model | Iterable[Parameter],
        optimizer: str = "sgd",
        *,
        clip: float | None = None,
        overlap: bool = False,
        prefix: str = "",
        **settings: Any,
    ) -> None:
        if not isinstance(client, Client):
            raise TypeError(f"[Optimizer] expected connect(...), got {describe(client)}")
        self.clip = None if clip is None else real_number("Optimizer", "clip", clip)
        self._client, self._overlap = client, overlap
        self._shares_rounds = client.mode == "sync" and client.trainers > 1
        self._ticket: Ticket | None = None
        self._prefix, self._rule, self._settings = prefix, optimizer, settings
        self._lr_without_tables = update_rule("Optimizer", optimizer, settings).lr
        self._tables: dict[Parameter, DenseTable] = {}
        self._given = 0  # How many parameters, so that a list's later ones get the next names.
        # A parameter whose weights are not among these has been loaded by the user.
        self._from_servers: dict[Parameter, list[Array]] = {}
        self._uploading: tuple[Push, dict[Parameter, Array]] | None = None
        named = _named(model, 0)
        if settings and not named:
            raise ValueError(_NO_DENSE_TABLES)
        self._add(named)
        self._counter = _Counter(client, prefix + (named[0][0] if named else ""))

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """Those that are on the servers."""
        return tuple(self._tables)

    @property
    def tables(self) -> Mapping[Parameter, DenseTable]:
        """Each parameter's table, on which you can set its own `lr` and `weight_decay`."""
        return types.MappingProxyType(self._tables)

    @property
    def lr(self) -> float:
        """The dense tables' learning rate. You can set it, and a checkpoint restores it."""
        return next(iter(self._tables.values())).lr if self._tables else self._lr_without_tables

    @lr.setter
    def lr(self, value: float) -> None:
        value = real_number("Optimizer", "lr", value)
        if not self._tables and value != self.lr:
            raise ValueError(_NO_DENSE_TABLES)
        for table in self._tables.values():
            table.lr = value

    @property
    def steps(self) -> int:
        """How many steps it has taken, in async mode on this rank. A checkpoint restores it."""
        return self._counter.steps()

    def add(self, parameters: _Model | Iterable[Parameter]) -> None:
        """Train more parameters, with the first settings. Every trainer must add the same ones."""
        self._add(_named(parameters, self._given))

    def step(self, gradients: Gradients) -> None:
        """Push the gradients of the model and of any `Rows`, and take the new weights.

        If this raises `RestoredError`, the model has been given the restored weights.
        """
        push = self._push_of(gradients)
        gradients._release_graphs()
        try:
            pulled = self._collect()
            loaded = self._loaded_weights()
            if pulled is not None:
                self._assign(pulled, keep=loaded)
            push[self._counter.table()] = _NOTHING
            new_weights = {self._tables[parameter]: array for parameter, array in loaded.items()}
            prepared = self._client._prepare(
                push, dict.fromkeys(self._tables.values()), new_weights
            )
            self._uploading = (prepared.push, loaded) if prepared.push and loaded else None
            if prepared.push and self._shares_rounds and self.clip is not None:
                prepared.push.clip = real_number("Optimizer", "clip", self.clip)
            self._counter.expect(prepared.push)
            if self._overlap:
                self._ticket = self._client._start(prepared)
            else:
                self._assign(self._client._run(prepared))
        except RestoredError as error:
            self._recover(error)

    def pull(self) -> None:
        """Give the model the servers' weights.

        Call it after the last step with `overlap`, and before saving a model whose step raised.
        """
        self._collect()
        self._assign(self._client.exchange(pull=dict.fromkeys(self._tables.values())))

    def _add(self, named: list[tuple[str, Parameter]]) -> None:
        client = self._client
        new = {self._prefix + name: p for name, p in named if not isinstance(p, NarrowParameter)}
        for name, parameter in new.items():
            owner = getattr(client._tables.get(name), "_parameter", None)
            if owner is not None and owner is not parameter and client.rank is not None:
                raise ValueError(
                    f"[Optimizer] expected a table for each parameter, but {name!r} belongs to "
                    "another model; give each model's Optimizer its own prefix="
                )
        tables = {}
        for name, parameter in new.items():
            if parameter in self._tables:
                raise ValueError(f"[add] expected new parameters, got {name!r} again")
            initial = parameter.numpy()
            if client.rank != 0 and isinstance(table := client.table(name), DenseTable):
                initial = table.pull() if table.shape == initial.shape else initial
            tables[parameter] = client.dense(name, initial, self._rule, **self._settings)
            tables[parameter]._parameter = parameter
        self._collect()
        loaded = self._loaded_weights()
        self._from_servers |= {parameter: [] for parameter in tables}
        self._tables |= tables
        self._given += len(named)
        self._assign(client.exchange(pull=dict.fromkeys(self._tables.values())), keep=loaded)

    def _pull_but_keep_loaded(self) -> None:
        """As `pull`, but weights that the user has loaded stay, for the next step to send."""
        self._collect()
        loaded = self._loaded_weights()
        self._assign(self._client.exchange(pull=dict.fromkeys(self._tables.values())), keep=loaded)

    def _recover(self, error: RestoredError) -> None:
        while True:
            try:
                self.pull()
            except RestoredError as again:
                error = again
            else:
                raise error

    def _collect(self) -> Mapping[Table, Array] | None:
        ticket, self._ticket = self._ticket, None
        return None if ticket is None else ticket.result()

    def _assign(self, pulled: Mapping[Table, Array], keep: Collection[Parameter] = ()) -> None:
        parameters = [parameter for parameter in self._tables if parameter not in keep]
        arrays = [pulled[self._tables[parameter]] for parameter in parameters]
        for parameter, array in zip(parameters, arrays, strict=True):
            self._from_servers[parameter].append(array)  # First, in case of an interrupt.
        commit([(_core.assign, parameters, arrays)])
        for parameter, array in zip(parameters, _core.read_together(parameters), strict=True):
            self._from_servers[parameter] = [array]

    def _loaded_weights(self) -> dict[Parameter, Array]:
        """The weights that the user has changed, and that the servers do not have yet."""
        if self._uploading is not None:
            push, uploaded = self._uploading
            _ = self._client.step  # This settles a push that an error left in doubt.
            for parameter in uploaded if push.taken or push.promised_as else ():
                self._from_servers[parameter].append(uploaded[parameter])
        current = zip(self._tables, _core.read_together(self.parameters), strict=True)
        return {
            parameter: array
            for parameter, array in current
            if not any(_same(array, known) for known in self._from_servers[parameter])
        }

    def _push_of(self, gradients: Gradients) -> dict[Table, Any]:
        if not isinstance(gradients, Gradients):
            raise TypeError(f"[step] expected plait.grad(loss), got {describe(gradients)}")
        ours = {
            p: e for p, e in gradients._entries.items() if p in self._tables or isinstance(p, Rows)
        }
        if gradients and not ours:
            raise ValueError("[step] expected gradients of this optimizer's parameters, got others")
        ours = {parameter: entry for parameter, entry in ours.items() if parameter.requires_grad}
        for parameter, entry in ours.items():
            if not np.isfinite(entry.sum_squares):
                raise non_finite((self._tables.get(parameter) or parameter.table).name)
        gradients = from_entries(ours, scale=gradients._scale)
        if self.clip is not None and not self._shares_rounds:
            gradients = gradients.clip(self.clip)

        push: dict[Table, Any] = {}
        for parameter, table in self._tables.items():
            if parameter not in ours:  # Then Adam does not count this step for it.
                continue
            if ours[parameter].rows is None:
                push[table] = gradients[parameter]
            else:
                push[table] = RowGradient(*gradients.rows(parameter))
        fetched: dict[Table, list[tuple[Array, Array]]] = {}
        for rows in ours:
            if isinstance(rows, Rows):
                places, values = gradients.rows(rows)
                fetched.setdefault(rows.table, []).append((rows.ids[places], values))
        for sparse, pairs in fetched.items():
            columns = zip(*pairs, strict=True)
            push[sparse] = pairs[0] if len(pairs) == 1 else tuple(map(np.concatenate, columns))
        return push


class _Counter:
    """An optimizer's own count of steps. The servers keep it as the updates of an empty table."""

    def __init__(self, client: Client, name: str) -> None:
        owner = f"{name} {client.rank if client.mode == 'async' else ''}"
        self._client, self._name = client, COUNTER + hashlib.sha1(owner.encode()).hexdigest()
        self._table = None if client.rank is None else client.dense(self._name, _NOTHING)
        # The run in which it was counted, the count, and the push that may have come since.
        self._known: tuple[int | None, int, Push | None] = (None, 0, None)
        self.steps()

    def table(self) -> DenseTable:
        self._client._check_trainer("step")
        assert self._table is not None
        return self._table

    def expect(self, push: Push | None) -> None:
        with self._client._lock:  # An interrupt may have left the last one under way.
            self._client._wait_for_ticket()
        steps = self.steps()
        self._known = self._known[0], steps, push

    def steps(self) -> int:
        client, (run, steps, push) = self._client, self._known
        _ = client.step  # This settles a push that an error left in doubt.
        if client.rank is not None and run != client._membership.connection.progress.run:
            steps = client._describe(self._name)["updates"]
            self._known = client._membership.connection.progress.run, steps, None
            return int(steps)
        return steps + bool(push and (push.taken or push.promised_as))


def _same(first: Array, second: Array) -> bool:
    """A parameter's arrays never change while they are held, so one address means one value."""
    return np.may_share_memory(first, second) or np.array_equal(first, second, equal_nan=True)


def _named(model: _Model | Iterable[Parameter], first: int) -> list[tuple[str, Parameter]]:
    if not isinstance(model, _Model):
        is_empty = isinstance(model, list | tuple) and not model
        parameters = () if is_empty else distinct("Optimizer", model)
        return [(str(index), parameter) for index, parameter in enumerate(parameters, first)]
    if named := model.named_parameters():
        distinct("Optimizer", [parameter for _, parameter in named])
    if len(dict(named)) != len(named):
        raise ValueError("[Optimizer] expected a distinct name for each of the model's parameters")
    return named
