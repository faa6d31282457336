"""An optimizer whose weights and state are on the job's parameter servers."""

import math
import warnings

from plait import optim, pserver
from plait._base import Lock
from plait.cluster._training import servers
from plait.cluster._training.embedding import RemoteRows
from plait.cluster._training.world import World
from plait.engine import Gradients
from plait.engine.internal import from_entries
from plait.optim.internal import NonFiniteGradientError

_RULES = (optim.SGD, optim.Adagrad, optim.RMSProp, optim.Adam, optim.AdamW)


class ServerReplica:
    """In sync mode, a rank that has run out of batches pushes an empty gradient for each step."""

    def __init__(self, world: World, optimizer: optim.Optimizer, mean: bool) -> None:
        earlier = [replica for replica in world.replicas if isinstance(replica, ServerReplica)]
        self._remote = [p for p in optimizer.parameters if isinstance(p, RemoteRows)]
        _check(optimizer, [rows for replica in [*earlier, self] for rows in replica._remote])
        self._comm, self._optimizer, self._mean = world.comm, optimizer, mean
        self._client: pserver.Client = earlier[0]._client if earlier else servers.connect()
        self._restored_steps: int = earlier[0]._restored_steps if earlier else self._client.step
        self._lock = Lock()
        self.asynchronous = self._client._membership.settings["mode"] == "async"

        rule, settings = type(optimizer).__name__, optimizer._settings()
        settings["lr"] = optimizer.lr = self._comm.broadcast(optimizer.lr)
        self._declared = _declaration(optimizer)
        trains = self._comm.broadcast([p.requires_grad for p in optimizer.parameters])
        for parameter, own in zip(optimizer.parameters, trains, strict=True):
            parameter.requires_grad = own
        for rows in self._remote:
            name, width, scale = rows.spec.name, rows.spec.width, rows.spec.init_scale
            rows.table = self._client.sparse(name, width, rule, init_scale=scale, **settings)
        dense = [p for p in optimizer.parameters if not isinstance(p, RemoteRows)]
        self._served = pserver.Optimizer(
            self._client, dense, rule, prefix=f"{len(earlier)}.", **(settings if dense else {})
        )
        # This is the rate that was declared, unless the servers have restored a later one.
        optimizer.lr = self._comm.broadcast((self._served if dense else self._remote[0].table).lr)
        self._comm.barrier()  # Or one rank could step before another has pulled.
        optimizer._on_servers, optimizer._stepper.steps = True, self._restored_steps

    @property
    def rate(self) -> float:
        return self._optimizer.lr

    def step_together(self, gradients: Gradients, rate: float, contributors: list[int]) -> None:
        own = self._own(gradients)
        if self._comm.count(not math.isfinite(own.norm())):
            raise NonFiniteGradientError(
                "[step] expected finite gradients on every rank, got NaN or infinity; "
                "no weight has changed"
            )
        self._optimizer.lr = rate
        self._push(own / len(contributors) if self._mean else own)

    def step_alone(self, gradients: Gradients) -> None:
        with self._lock:
            self._push(self._own(gradients))

    def catch_up(self) -> None:
        if self.asynchronous:
            self._served._pull_but_keep_loaded()
            self._comm.barrier()

    def close(self) -> None:
        self._client.close()

    def _own(self, gradients: Gradients) -> Gradients:
        entries = {p: gradients._entries[p] for p in self._served.parameters if p in gradients}
        entries |= {rows: rows.collect(gradients) for rows in self._remote if rows in gradients}
        own = from_entries(entries, gradients._graphs, gradients._scale)
        return own if self._optimizer.clip is None else own.clip(self._optimizer.clip)

    def _push(self, gradients: Gradients) -> None:
        if _declaration(self._optimizer) != self._declared:
            warnings.warn(
                "[step] the servers follow only lr, clip and freezing, and not this change to the "
                "optimizer's parameters, groups or weight_decay; use via='mpi' for that",
                RuntimeWarning,
                stacklevel=1,
            )
        if self._served.parameters:
            self._served.lr = self._optimizer.lr
        for rows in self._remote:
            rows.table.lr = self._optimizer.lr
        steps, before = self._optimizer.steps, self._client.step
        try:
            self._served.step(gradients)
        finally:  # A step that raises may still have been taken.
            self._optimizer._stepper.steps = steps + self._client.step - before


def _declaration(optimizer: optim.Optimizer) -> list[object]:
    """What the servers are told once, and then keep."""
    each = [(id(p), g.lr_scale, g.weight_decay) for p, g in optimizer._group_of.items()]
    return [optimizer.weight_decay, *each]


def _check(optimizer: optim.Optimizer, remote: list[RemoteRows]) -> None:
    if type(optimizer) not in _RULES:
        raise TypeError(
            f"[distribute] expected one of {', '.join(rule.__name__ for rule in _RULES)} "
            f"for via='pserver', got {type(optimizer).__name__}"
        )
    if any(
        (g.lr, g.weight_decay) != (optimizer.lr, optimizer.weight_decay) for g in optimizer.groups
    ):
        raise ValueError("[distribute] expected via='mpi' for an optimizer with parameter groups")
    if optimizer.steps:
        raise ValueError(
            f"[distribute] expected a new optimizer for via='pserver', got one at step "
            f"{optimizer.steps}; servers resume from `plait run --server-checkpoints FOLDER`"
        )
    names = [rows.spec.name for rows in remote]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"[distribute] expected one Embedding named {repeated[0]!r}, got several")
