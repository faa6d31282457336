"""Training a plait model whose weights live on the servers."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from plait import _core
from plait._base import Array, describe, real_number
from plait.engine import Gradients, Parameter, Tensor
from plait.engine.internal import from_entries
from plait.optim.internal import distinct as _distinct
from plait.pserver._client.client import Client, Ticket
from plait.pserver._client.tables import DenseTable, RowGradient, SparseTable, Table, as_ids
from plait.pserver._errors import RestoredError, non_finite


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
        distinct = np.unique(as_ids("Rows", ids))
        rows = super().__new__(cls, table.pull(distinct))
        rows.table, rows.ids = table, distinct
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

    It starts every trainer from rank 0's weights, or from the servers' if they have some.

    Args:
        client: This trainer's.
        model: A module, whose parameters become dense tables of the same names; or a list of them.
        optimizer: The rule, as for `Client.dense`, with its `settings`.
        clip: If given, this trainer's gradients are scaled down to this norm before they are sent.
        overlap: Let `step` return while its round is under way. The weights are then one step old.
        prefix: Goes before each table's name, to keep two models apart.

    Attributes:
        lr: The dense tables' learning rate, which can be set at any time.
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
        self._ticket: Ticket | None = None
        self._tables: dict[Parameter, DenseTable] = {}
        for name, parameter in _named(model):
            initial = parameter.numpy()
            if client.rank != 0 and isinstance(table := client.table(prefix + name), DenseTable):
                initial = table.pull() if table.shape == initial.shape else initial
            self._tables[parameter] = client.dense(prefix + name, initial, optimizer, **settings)
        self.parameters = tuple(self._tables)
        self.lr = self._tables[self.parameters[0]].lr
        self.pull()

    @property
    def steps(self) -> int:
        """The client's step."""
        return self._client.step

    def step(self, gradients: Gradients) -> None:
        """Push the gradients of the model and of any `Rows`, and take the new weights.

        If this raises `RestoredError`, the model has been given the restored weights.
        """
        push = self._push_of(gradients)
        gradients._release_graphs()
        pull = dict.fromkeys(self._tables.values())
        try:
            self._collect()
            if self._overlap:
                self._ticket = self._client.submit(push, pull)
            else:
                self._assign(self._client.exchange(push, pull))
        except RestoredError as error:
            self._recover(error)

    def pull(self) -> None:
        """Give the model the servers' weights. With `overlap`, call it after the last step."""
        self._collect()
        self._assign(self._client.exchange(pull=dict.fromkeys(self._tables.values())))

    def _recover(self, error: RestoredError) -> None:
        while True:
            try:
                self.pull()
            except RestoredError as again:
                error = again
            else:
                raise error

    def _collect(self) -> None:
        ticket, self._ticket = self._ticket, None
        if ticket is not None:
            self._assign(ticket.result())

    def _assign(self, pulled: Mapping[Table, Array]) -> None:
        _core.assign(self.parameters, [pulled[table] for table in self._tables.values()])

    def _push_of(self, gradients: Gradients) -> dict[Table, Any]:
        if not isinstance(gradients, Gradients):
            raise TypeError(f"[step] expected plait.grad(loss), got {describe(gradients)}")
        ours = {
            p: e for p, e in gradients._entries.items() if p in self._tables or isinstance(p, Rows)
        }
        if gradients and not ours:
            raise ValueError("[step] expected gradients of this optimizer's parameters, got others")
        for parameter, entry in ours.items():
            if not np.isfinite(entry.sum_squares):
                raise non_finite((self._tables.get(parameter) or parameter.table).name)
        gradients = from_entries(ours, scale=gradients._scale)
        if self.clip is not None:
            gradients = gradients.clip(self.clip)

        push: dict[Table, Any] = {}
        for parameter, table in self._tables.items():
            table.lr = self.lr
            if parameter not in ours:  # No rows, so that every table counts the same steps.
                push[table] = RowGradient(np.zeros(0, np.int64), np.zeros((0, *table.shape[1:])))
            elif ours[parameter].rows is None:
                push[table] = gradients[parameter]
            else:
                push[table] = RowGradient(*gradients.rows(parameter))
        fetched: dict[Table, list[tuple[Array, Array]]] = {}
        for rows in ours:
            if isinstance(rows, Rows):
                places, values = gradients.rows(rows)
                fetched.setdefault(rows.table, []).append((rows.ids[places], values))
        for sparse, pairs in fetched.items():
            push[sparse] = tuple(np.concatenate(column) for column in zip(*pairs, strict=True))
        return push


def _named(model: _Model | Iterable[Parameter]) -> list[tuple[str, Parameter]]:
    if not isinstance(model, _Model):
        return [(str(i), parameter) for i, parameter in enumerate(_distinct("Optimizer", model))]
    named = model.named_parameters()
    _distinct("Optimizer", [parameter for _, parameter in named])
    if len(dict(named)) != len(named):
        raise ValueError("[Optimizer] expected a distinct name for each of the model's parameters")
    return named
