"""Data parallelism by all-reduce: every rank holds all the weights, and takes every step."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from plait import _core
from plait._base import Array
from plait.cluster._training.all_reduce import all_reduce
from plait.cluster._training.communicator import Communicator
from plait.engine import Gradients, tensor
from plait.optim import Optimizer

if TYPE_CHECKING:
    from plait.dynet import Trainer

_Rule = TypeVar("_Rule", Optimizer, "Trainer")


class _AllReduced(Generic[_Rule]):
    def __init__(self, comm: Communicator, rule: _Rule, mean: bool) -> None:
        self._comm, self._mean = comm, mean
        self.rule: _Rule = rule

    def catch_up(self) -> None:
        """There is nothing to fetch, since every rank has taken every step."""

    def close(self) -> None:
        """There is no connection to close."""

    def _reduce(
        self, parameters: Sequence[_core.Handle], gradients: Gradients, contributors: int
    ) -> Gradients:
        total = all_reduce(self._comm, parameters, gradients)
        return total / contributors if self._mean else total

    def _copy_from_rank_zero(self, parameters: Sequence[_core.Handle]) -> None:
        """Take rank 0's weights, and the rule's state for them."""
        comm, stepper = self._comm, self.rule._stepper
        started = [parameter in stepper.states for parameter in parameters]
        counts = [stepper.counts.get(parameter, 0) for parameter in parameters]
        stepper.steps, started, counts = comm.broadcast((stepper.steps, started, counts))
        stepper.counts.update(zip(parameters, counts, strict=True))
        for parameter, has_state in zip(parameters, started, strict=True):
            _core.assign([parameter], [self._broadcast(parameter)])
            if has_state:
                state = stepper.state_of(parameter)
                stepper.states[parameter] = [tensor(self._broadcast(array)) for array in state]
            else:
                stepper.states.pop(parameter, None)

    def _broadcast(self, values: _core.Handle) -> Array:
        array = np.array(values._read(), order="C")
        self._comm.broadcast_array(array)
        return array


class OptimizerReplica(_AllReduced[Optimizer]):
    def __init__(self, comm: Communicator, optimizer: Optimizer, mean: bool) -> None:
        super().__init__(comm, optimizer, mean)
        self._copy_from_rank_zero(optimizer.parameters)
        optimizer.lr = comm.broadcast(optimizer.lr)
        for group in optimizer.groups:
            group._settings.lr_scale = comm.broadcast(group._settings.lr_scale)

    @property
    def rate(self) -> float:
        return self.rule.lr

    def step_together(self, gradients: Gradients, rate: float, contributors: int) -> None:
        self.rule.lr = rate
        self.rule._step_alone(self._reduce(self.rule.parameters, gradients, contributors))


class TrainerReplica(_AllReduced["Trainer"]):
    """A DyNet program may make its trainer first, and add parameters afterwards."""

    def __init__(self, comm: Communicator, trainer: "Trainer", mean: bool) -> None:
        super().__init__(comm, trainer, mean)
        self._known: dict[_core.Handle, None] = {}
        self._adopt_new_parameters()
        trainer.learning_rate = comm.broadcast(trainer.learning_rate)

    @property
    def rate(self) -> float:
        return self.rule.learning_rate

    def step_together(self, gradients: Gradients, rate: float, contributors: int) -> None:
        if self._comm.count(len(self.rule._collection._members()) - len(self._known)):
            check_alike(self._comm, self.rule)
            self._adopt_new_parameters()
        self.rule.learning_rate = rate
        self.rule._step_alone(self._reduce(list(self._known), gradients, contributors))

    def _adopt_new_parameters(self) -> None:
        from plait.dynet.internal import release_weights

        new = [member for member in self.rule._collection._members() if member not in self._known]
        release_weights()
        self._copy_from_rank_zero(new)
        self._known |= dict.fromkeys(new)


def check_alike(
    comm: Communicator, rule: "Optimizer | Trainer", options: Sequence[str] = ()
) -> None:
    """Raise on every rank unless all have the same options and rule, for the same shapes."""
    parameters: Sequence[_core.Handle]
    if isinstance(rule, Optimizer):
        parameters, settings = rule.parameters, rule._settings() | {"clip": rule.clip}
        settings["groups"] = [(len(g.parameters), g.weight_decay) for g in rule.groups]
    else:
        parameters, settings = rule._collection._members(), rule._fixed | {"clip": rule._max_norm}
    mine = [*options, type(rule).__name__, *(f"{name}={value}" for name, value in settings.items())]
    mine += [f"parameter {index} of shape {p._shape}" for index, p in enumerate(parameters)]
    by_rank = comm.gather(mine)
    for rank, theirs in enumerate(by_rank):
        for first, other in itertools.zip_longest(by_rank[0], theirs, fillvalue="nothing more"):
            if first != other:
                raise ValueError(
                    "[distribute] expected the same model and optimizer on every rank, "
                    f"but rank 0 has {first} and rank {rank} has {other}"
                )
