import functools
import threading
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from plait._base import describe
from plait.cluster._training import servers
from plait.cluster._training.embedding import RemoteRows, WholeTable
from plait.cluster._training.outsiders import rank_and_size
from plait.cluster._training.replicas import OptimizerReplica, Replica, TrainerReplica, check_alike
from plait.cluster._training.served import ServerReplica
from plait.cluster._training.world import Operation, World, current_world
from plait.engine import Gradients
from plait.optim import Optimizer

if TYPE_CHECKING:
    from plait.dynet import Trainer

_Rule = TypeVar("_Rule", bound="Optimizer | Trainer")


def distribute(
    optimizer: _Rule,
    *,
    reduce: Literal["mean", "sum"] = "mean",
    via: Literal["mpi", "pserver"] | None = None,
) -> _Rule:
    """Make an optimizer, or a DyNet trainer, step with all ranks' gradients, and return it.

    Every rank must call this, and then has rank 0's optimizer state and weights, those outside the
    optimizer too. Outside a job it does nothing.

    Args:
        reduce: "mean" equals one process on the mean of the ranks' losses, and "sum" on their sum.
        via: "mpi" reduces gradients between the ranks. "pserver" sends them to the servers of
            `plait run --servers`. The default is "pserver" if the job was given any `--server-`
            option, such as `--server-checkpoints`, and otherwise "mpi".
    """
    world = current_world()
    if via is None:
        via = "pserver" if servers.given_options() else "mpi"
    if world is None:
        rank_and_size("distribute")  # This refuses the tasks of another launcher.
        _check(optimizer, reduce, via)
        return optimizer

    def join() -> Replica[Any]:
        _check(optimizer, reduce, via)
        check_alike(world.comm, optimizer, [f"{reduce=}", f"{via=}"])
        return _replica(world, optimizer, reduce == "mean", via)

    replica = world.collective(Operation.DISTRIBUTE, join)
    world.training_thread = threading.get_ident()
    world.replicas.append(replica)
    if isinstance(replica, ServerReplica) and replica.asynchronous:
        optimizer._step_in_job = replica.step_alone
    else:
        optimizer._step_in_job = functools.partial(_step, world, replica)
    return optimizer


def require_servers_in_use(world: World) -> None:
    """The `--server-` options would do nothing otherwise."""
    if (options := servers.given_options()) and ServerReplica not in map(type, world.replicas):
        raise RuntimeError(
            f"[run] expected an optimizer on the servers for {options}, got none; call "
            "plait.distribute(optimizer, via='pserver') before the first step, or leave that out"
        )


def _step(world: World, replica: Replica[Any], gradients: Gradients) -> None:
    require_servers_in_use(world)
    world.step(replica, gradients)


def _replica(world: World, optimizer: "Optimizer | Trainer", mean: bool, via: str) -> Replica[Any]:
    if not isinstance(optimizer, Optimizer):
        return TrainerReplica(world.comm, world.weights, optimizer, mean)
    if optimizer._on_servers:
        raise ValueError("[distribute] expected a new optimizer, got one that is on the servers")
    if via == "pserver":
        return ServerReplica(world, optimizer, mean)
    if any(isinstance(parameter, RemoteRows | WholeTable) for parameter in optimizer.parameters):
        raise ValueError("[distribute] expected via='pserver' for an Embedding on the servers")
    return OptimizerReplica(world.comm, world.weights, optimizer, mean)


def _check(optimizer: object, reduce: str, via: str) -> None:
    if reduce not in ("mean", "sum"):
        raise ValueError(f"[distribute] expected reduce 'mean' or 'sum', got {reduce!r}")
    if via not in ("mpi", "pserver"):
        raise ValueError(f"[distribute] expected via 'mpi' or 'pserver', got {via!r}")
    if isinstance(optimizer, Optimizer):
        return
    from plait.dynet import Trainer

    if not isinstance(optimizer, Trainer):
        raise TypeError(
            "[distribute] expected an optimizer of plait.optim or a DyNet trainer, "
            f"got {describe(optimizer)}"
        )
    if via == "pserver":
        raise ValueError("[distribute] expected via='mpi', since the servers lack DyNet's rules")
