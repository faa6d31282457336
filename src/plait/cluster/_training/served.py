"""An optimizer whose weights and state are on the job's parameter servers."""

import math
from typing import Any

import numpy as np

from plait import optim, pserver
from plait._base import Array, Lock
from plait.cluster._training import servers
from plait.cluster._training.all_reduce import all_reduce
from plait.cluster._training.embedding import RemoteRows, WholeTable
from plait.cluster._training.replicas import OptimizerReplica
from plait.cluster._training.world import World
from plait.engine import Gradients, Parameter, tensor
from plait.engine.internal import Entry, from_entries
from plait.optim.internal import NonFiniteGradientError
from plait.pserver.internal import COUNTER

_RULES = (optim.SGD, optim.Adagrad, optim.RMSProp, optim.Adam, optim.AdamW)


class ServerReplica(OptimizerReplica):
    """In sync mode, a rank that has run out of batches pushes an empty gradient for each step."""

    def __init__(self, world: World, optimizer: optim.Optimizer, mean: bool) -> None:
        _check(optimizer)
        self._world, self._lock = world, Lock()
        earlier = [replica for replica in world.replicas if isinstance(replica, ServerReplica)]
        self._client: pserver.Client = earlier[0]._client if earlier else servers.connect()
        self._prefix = f"{len(earlier)}."
        self.asynchronous = self._client.mode == "async"
        self._remote: list[RemoteRows] = []
        self._served: pserver.Optimizer
        self._declared: dict[str, Any]  # The rule's settings, with which every table is declared.
        super().__init__(world.comm, world.weights, optimizer, mean)
        self._record = _SettingsRecord(self._client, self._prefix + "settings")
        optimizer._on_servers, optimizer._stepper.steps = True, self._served.steps
        if self._comm.broadcast(optimizer.steps):
            self._resume()
        self._comm.barrier()  # Or one rank could step before another has read its settings.

    def adopt_new(self) -> None:
        """Declare the tables of the new parameters."""
        new = [_stored_as(parameter) for parameter in self._new_parameters()]
        remote = [p for p in dict.fromkeys(new) if isinstance(p, RemoteRows)]
        remote = [rows for rows in remote if not any(rows is own for own in self._remote)]
        dense = [p for p in new if not isinstance(p, RemoteRows)]
        others = [each for each in self._world.replicas if isinstance(each, ServerReplica)]
        _check_tables(remote, [rows for replica in others for rows in replica._remote])
        rule = type(self.rule).__name__
        if not self._known:
            self._declared = self.rule._settings() | {"lr": self.rate}
            self._served = pserver.Optimizer(
                self._client, dense, rule, prefix=self._prefix, **(self._declared if dense else {})
            )
            self._served._settings = self._declared  # It takes none while it has no table.
        elif dense := [p for p in dense if p not in self._served.tables]:
            self._served.add(dense)
        for rows in remote:
            name, width, scale = rows.spec.name, rows.spec.width, rows.spec.init_scale
            rows.table = self._client.sparse(name, width, rule, init_scale=scale, **self._declared)
            rows.refresh()
        self._remote += remote
        self._known = list(self.parameters)
        if self.asynchronous:  # Each rank has the weights as they were at its own last step.
            self._weights.ignore(self._served.tables)
        self._weights.note_alike(dense)
        self._comm.barrier()  # Or one rank could step before another has pulled.

    def step_alone(self, gradients: Gradients) -> None:
        """A step in async mode."""
        with self._lock:
            if self._has_other_parameters() and self._new_parameters():
                raise RuntimeError(
                    "[step] expected cluster.barrier() on every rank after parameters are added to "
                    "an optimizer on async servers"
                )
            own = self._own(gradients)
            self._push(own if self.rule.clip is None else own.clip(self.rule.clip))

    def catch_up(self, all_are_here: bool) -> None:
        if not self.asynchronous:
            return super().catch_up(all_are_here)
        self._served._pull_but_keep_loaded()
        for rows in self._remote:
            rows.refresh()
        self._comm.barrier()

    def close(self) -> None:
        self._client.close()

    def _has_other_state(self) -> bool:
        return False

    def _step(self, gradients: Gradients, divisor: int) -> None:
        own, clip = self._own(gradients) / divisor, self.rule.clip
        # The norm of the sum is at most the sum of the norms.
        bound = self._comm.gather_rows(np.array([own.norm()])).sum()
        if not math.isfinite(bound):
            raise NonFiniteGradientError(
                "[step] expected finite gradients on every rank, got NaN or infinity; "
                "no weight has changed"
            )
        if clip is not None and bound > clip and (norm := self._norm_of_sum(own)) > clip:
            own *= clip / norm
        self._push(own)

    def _norm_of_sum(self, own: Gradients) -> float:
        """No server sees all of the sum before it applies its part, so the ranks form it too."""
        entries = dict(own._entries)
        for rows in self._remote:
            if rows in entries:
                entries[rows] = entries[rows]._replace(rows=tensor(rows.ids))
        parameters = [*self._served.tables, *self._remote]
        return all_reduce(self._comm, parameters, from_entries(entries, scale=own._scale)).norm()

    def _own(self, gradients: Gradients) -> Gradients:
        entries: dict[Parameter, Entry] = {}
        for parameter in map(_stored_as, self.rule.parameters):
            if not parameter.requires_grad:
                continue
            if isinstance(parameter, RemoteRows):
                if entry := parameter.collect(gradients):
                    entries[parameter] = entry
            elif parameter in gradients._entries:
                entries[parameter] = gradients._entries[parameter]
        return from_entries(entries, gradients._graphs, gradients._scale)

    def _push(self, gradients: Gradients) -> None:
        for group in self.rule.groups:
            for table in self._tables_of(group):
                table.lr, table.weight_decay = group.lr, group.weight_decay
        if self._comm.rank == 0:
            self._record.write(self.rule)
        try:
            self._served.step(gradients)
        finally:  # A step that raises may still have been taken.
            self.rule._stepper.steps = self._served.steps
        for rows in self._remote:
            rows.refresh()

    def _tables_of(
        self, group: optim.ParameterGroup
    ) -> list[pserver.DenseTable | pserver.SparseTable]:
        found = (
            stored.table if isinstance(stored, RemoteRows) else self._served.tables.get(stored)
            for stored in map(_stored_as, group.parameters)
        )
        return [table for table in found if table is not None]  # Quantized weights have none.

    def _resume(self) -> None:
        """Take the settings that the optimizer had at the servers' checkpoint."""
        self._record.read(self.rule)
        for group in self.rule.groups:
            if (scale := group._settings.lr_scale) and (tables := self._tables_of(group)):
                self.rate = tables[0].lr / scale
                break
        self._copy_settings(0)


class _SettingsRecord:
    """Keeps clipping, decays and the groups' rates in a table, so that a checkpoint has them.

    Row 0 is the optimizer's, and each group has one after that. A row is two float64 numbers, NaN
    for None, in eight pieces of 16 bits, which float32 holds exactly. Each piece has 1 added, so a
    row of zeros was never written. The table is named as a step counter is, which hides it.
    """

    def __init__(self, client: pserver.Client, name: str) -> None:
        self._table = client.sparse(COUNTER + name, 8, init_scale=0)
        self._written: list[tuple[float | None, float | None]] = []

    def write(self, optimizer: optim.Optimizer) -> None:
        rows: list[tuple[float | None, float | None]] = [(optimizer.weight_decay, optimizer.clip)]
        rows += [(g.lr_scale, g.weight_decay) for g in dict.fromkeys(optimizer._group_of.values())]
        if rows != self._written:
            self._table.assign(np.arange(len(rows)), np.array(rows, "<f8").view("<u2") + 1.0)
            self._written = rows

    def read(self, optimizer: optim.Optimizer) -> None:
        groups = dict.fromkeys(optimizer._group_of.values())
        pieces = self._table.pull(np.arange(1 + len(groups)))
        stored: Array = (pieces[pieces.all(1)] - 1).astype("<u2").view("<f8")
        rows = [[None if math.isnan(x) else x for x in row] for row in stored.tolist()]
        if rows:
            optimizer.weight_decay, optimizer.clip = rows[0][0] or 0.0, rows[0][1]
        for group, (scale, decay) in zip(groups, rows[1:], strict=False):
            group.lr_scale, group.weight_decay = scale or 0.0, decay


def _stored_as(parameter: Any) -> Parameter:
    return parameter.owner if isinstance(parameter, WholeTable) else parameter


def _check(optimizer: optim.Optimizer) -> None:
    if type(optimizer) not in _RULES:
        raise TypeError(
            f"[distribute] expected one of {', '.join(rule.__name__ for rule in _RULES)} "
            f"for via='pserver', got {type(optimizer).__name__}; via='mpi' takes any"
        )
    if optimizer.steps:
        raise ValueError(
            f"[distribute] expected a new optimizer for via='pserver', got one at step "
            f"{optimizer.steps}; servers resume from `plait run --server-checkpoints FOLDER`, "
            "and via='mpi' keeps an optimizer off them"
        )


def _check_tables(new: list[RemoteRows], taken: list[RemoteRows]) -> None:
    if again := [rows.spec.name for rows in new if any(rows is other for other in taken)]:
        raise ValueError(
            f"[distribute] expected one optimizer for the Embedding {again[0]!r}, whose rule is on "
            "the servers, got a second; keep the first optimizer, and change its settings"
        )
    names = [rows.spec.name for rows in new + taken]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"[distribute] expected one Embedding named {repeated[0]!r}, got several")
