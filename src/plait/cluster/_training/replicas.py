"""Data parallelism by all-reduce: every rank holds all the weights, and takes every step."""

import itertools
import pickle
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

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
    """Each step uses the settings of the first rank that asked for it.

    That is because a rank that has run out of batches does not run the loop's body, which may
    freeze a layer or change a group's rate. The body may undo that after the step, so the ranks
    take that rank's settings once more when they next meet.
    """

    def __init__(self, comm: Communicator, rule: _Rule, mean: bool) -> None:
        self._comm, self._mean = comm, mean
        self.rule: _Rule = rule
        self._known: set[_core.Handle] = set()
        self._leader: int | None = None  # The rank whose settings the others have had to take.
        self._adopt_new_parameters()
        self.rate = comm.broadcast(self.rate)
        self._take_settings(comm.broadcast(self._settings()))

    @property
    def rate(self) -> float:
        raise NotImplementedError

    @rate.setter
    def rate(self, value: float) -> None:
        raise NotImplementedError

    def step_together(self, gradients: Gradients, rate: float, contributors: list[int]) -> None:
        parameters, settings = self._parameters(), self._settings()
        changed = self._known != set(parameters)
        summaries = self._comm.gather_rows(np.array([changed, zlib.crc32(pickle.dumps(settings))]))
        if summaries[:, 0].any():
            check_alike(self._comm, self.rule)
            self._adopt_new_parameters()
        if (summaries[:, 1] != summaries[0, 1]).any():
            self._leader = contributors[0]
            self._take_settings(self._comm.gather(settings)[self._leader])
        self.rate = rate
        total = all_reduce(self._comm, parameters, gradients)
        self.rule._step_alone(total / len(contributors) if self._mean else total)

    def catch_up(self) -> None:
        """There are no weights to fetch, since every rank has taken every step."""
        leader, self._leader = self._leader, None
        if leader is not None:
            self._take_settings(self._comm.gather(self._settings())[leader])

    def close(self) -> None:
        """There is no connection to close."""

    def _parameters(self) -> Sequence[_core.Handle]:
        raise NotImplementedError

    def _settings(self) -> tuple[Any, ...]:
        """All but the rate that a program can change, and that a step depends on."""
        raise NotImplementedError

    def _take_settings(self, settings: tuple[Any, ...]) -> None:
        raise NotImplementedError

    def _adopt_new_parameters(self) -> None:
        """A program may make its optimizer first, and add parameters afterwards."""
        self._copy_from_rank_zero([p for p in self._parameters() if p not in self._known])
        self._known = set(self._parameters())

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
    @property
    def rate(self) -> float:
        return self.rule.lr

    @rate.setter
    def rate(self, value: float) -> None:
        self.rule.lr = value

    def _parameters(self) -> Sequence[_core.Handle]:
        return self.rule.parameters

    def _settings(self) -> tuple[Any, ...]:
        members = self.rule._group_of.items()
        each = [(_core.requires_grad(p), g.lr_scale, g.weight_decay) for p, g in members]
        return self.rule.weight_decay, self.rule.clip, each

    def _take_settings(self, settings: tuple[Any, ...]) -> None:
        self.rule.weight_decay, self.rule.clip, each = settings
        for (parameter, group), own in zip(self.rule._group_of.items(), each, strict=True):
            parameter.requires_grad, group.lr_scale, group.weight_decay = own


class TrainerReplica(_AllReduced["Trainer"]):
    @property
    def rate(self) -> float:
        return self.rule.learning_rate

    @rate.setter
    def rate(self, value: float) -> None:
        self.rule.learning_rate = value

    def _parameters(self) -> Sequence[_core.Handle]:
        return self.rule._collection._members()

    def _settings(self) -> tuple[Any, ...]:
        trainer, updated = self.rule, list(map(_core.is_updated, self._parameters()))
        return trainer._max_norm, trainer._sparse, trainer._collection._weight_decay, updated

    def _take_settings(self, settings: tuple[Any, ...]) -> None:
        trainer = self.rule
        trainer._max_norm, trainer._sparse, trainer._collection._weight_decay, updated = settings
        for parameter, own in zip(self._parameters(), updated, strict=True):
            _core.set_updated(parameter, own)

    def _adopt_new_parameters(self) -> None:
        from plait.dynet.internal import release_weights

        release_weights()
        super()._adopt_new_parameters()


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
