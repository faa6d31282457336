"""Data parallelism by all-reduce: every rank holds all the weights, and takes every step."""

import gc
import itertools
import pickle
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from plait import _core
from plait.cluster._training.all_reduce import all_reduce
from plait.cluster._training.communicator import Communicator
from plait.cluster._training.weights import SharedWeights
from plait.engine import Gradients, tensor
from plait.optim import Optimizer

if TYPE_CHECKING:
    from plait.dynet import Trainer

_Rule = TypeVar("_Rule", Optimizer, "Trainer")
_Settings = tuple[float, tuple[Any, ...]]  # The rate, and the others.


class Replica(Generic[_Rule]):
    """One rank's copy of a distributed optimizer. All ranks call its methods together.

    Each step uses the settings of the first rank that asked for it. That is because a rank that has
    run out of batches does not run the loop's body, which may freeze a layer or change a group's
    rate. The body may undo that after the step, so the ranks take that rank's settings once more
    when they next meet. If it has changed nothing, they take what rank 0 changed while it waited.
    """

    _rate_name: str  # The rule's attribute.

    def __init__(self, comm: Communicator, weights: SharedWeights, rule: _Rule, mean: bool) -> None:
        self._comm, self._weights, self._mean = comm, weights, mean
        self.rule: _Rule = rule
        self._known: list[_core.Handle] = []  # The parameters that the ranks have agreed on.
        self._leader: int | None = None  # The rank whose settings the others have had to take.
        self._agreed: _Settings | None = None  # Those of the last step.
        self._set_aside: _Settings | None = None  # Rank 0's, while it joins the others' steps.
        self._progress: tuple[object, ...] = ()  # The rule's, after the last step.
        gc.collect()  # Or one rank could still count weights that the others have freed.
        weights.pair(self.parameters)
        weights.pair_the_rest(even_if_used=True)
        weights.reconcile(None)
        self._copy_settings(0)
        self.adopt_new()

    @property
    def rate(self) -> float:
        return float(getattr(self.rule, self._rate_name))

    @rate.setter
    def rate(self, value: float) -> None:
        setattr(self.rule, self._rate_name, value)

    @property
    def parameters(self) -> Sequence[_core.Handle]:
        return _parameters_of(self.rule)

    def has_news(self) -> bool:
        """Whether the script has changed its parameters or its state. Each rank asks alone."""
        return self._has_other_parameters() or self._has_other_state()

    def pair_new(self, must_be_alike: bool) -> bool:
        """A program may add parameters at any time. Returns whether `adopt_new` should follow."""
        if not self._comm.count(self._has_other_parameters()):
            return False
        shapes = self._comm.gather([parameter._shape for parameter in self.parameters])
        if shapes.count(shapes[0]) < len(shapes):
            if must_be_alike:
                check_alike(self._comm, self.rule)
            return False
        self._weights.pair(self._new_parameters())
        return True

    def adopt_new(self) -> None:
        """Take on the new parameters, whose weights are now alike."""
        was_loaded = self._known and self._has_other_state()
        self._copy_state(self._new_parameters(), 0)
        self._known = list(self.parameters)
        if not was_loaded:
            self._note_progress()

    def share_loaded_state(self) -> None:
        """After a load or a restart on some ranks, give all the state of the first of those."""
        changes = self._comm.gather((self._has_other_state(), self._has_other_parameters()))
        loaded, extended = zip(*changes, strict=True)
        if any(loaded) and not any(extended):
            self._copy_state(self._known, loaded.index(True))
            self._copy_settings(loaded.index(True))
            self._note_progress()

    def step_together(self, gradients: Gradients, rate: float, contributors: list[int]) -> None:
        """`contributors` are the ranks that asked for this step, and `rate` is the first one's."""
        settings = self._settings()
        digests = self._comm.gather_rows(np.array([zlib.crc32(pickle.dumps(settings))]))
        differ = (digests != digests[0]).any()
        if differ or len(contributors) < self._comm.size or self._leader is not None:
            self._leader = contributors[0]
        own = self.rate, settings
        if differ:
            self._take_settings(settings := self._comm.broadcast(settings, contributors[0]))
        if 0 in contributors or (rate, settings) != self._agreed:
            self._set_aside = None
        elif own != self._agreed:
            self._set_aside = own
        self.rate, self._agreed = rate, (rate, settings)
        self._step(gradients, len(contributors) if self._mean else 1)
        self._note_progress()

    def catch_up(self, all_are_here: bool) -> None:
        """It is called when no rank is in a step.

        If some have run ahead, the leader has yet to make their changes, and so stays the leader.
        """
        leader = self._leader
        if all_are_here:
            self._leader = None
        if leader is not None and not self._comm.count(self._has_other_parameters()):
            self._copy_settings(leader)
            if all_are_here and leader and (self.rate, self._settings()) == self._agreed:
                self.rate, settings = self._comm.broadcast(self._set_aside or self._agreed)
                self._take_settings(settings)

    def close(self) -> None:
        """Called once every rank's script has ended."""

    def _step(self, gradients: Gradients, divisor: int) -> None:
        self.rule._step_alone(all_reduce(self._comm, self._known, gradients) / divisor)

    def _settings(self) -> tuple[Any, ...]:
        """All but the rate that a program can change, and that a step depends on."""
        raise NotImplementedError

    def _take_settings(self, settings: tuple[Any, ...]) -> None:
        raise NotImplementedError

    def _copy_settings(self, source: int) -> None:
        self.rate, settings = self._comm.broadcast((self.rate, self._settings()), source)
        self._take_settings(settings)

    def _new_parameters(self) -> list[_core.Handle]:
        known = set(self._known)
        return [parameter for parameter in self.parameters if parameter not in known]

    def _has_other_parameters(self) -> bool:
        return list(map(id, self._known)) != list(map(id, self.parameters))

    def _has_other_state(self) -> bool:
        """A load replaces the dict of states, and a trainer's `restart` empties it."""
        stepper, (states, *sizes) = self.rule._stepper, self._progress
        return states is not stepper.states or sizes != [len(stepper.states), stepper.steps]

    def _note_progress(self) -> None:
        stepper = self.rule._stepper
        self._progress = stepper.states, len(stepper.states), stepper.steps

    def _copy_state(self, parameters: Sequence[_core.Handle], source: int) -> None:
        comm, stepper = self._comm, self.rule._stepper
        started = [parameter in stepper.states for parameter in parameters]
        counts = [stepper.counts.get(parameter, 0) for parameter in parameters]
        stepper.steps, started, counts = comm.broadcast((stepper.steps, started, counts), source)
        stepper.counts.update(zip(parameters, counts, strict=True))
        for parameter, has_state in zip(parameters, started, strict=True):
            own = [array._read() for array in stepper.states.get(parameter, [])]
            if has_state:
                stepper.states[parameter] = list(map(tensor, comm.broadcast_arrays(own, source)))
            else:
                stepper.states.pop(parameter, None)


class OptimizerReplica(Replica[Optimizer]):
    _rate_name = "lr"

    def _settings(self) -> tuple[Any, ...]:
        members = self.rule._group_of.items()
        each = [(p.requires_grad, g.lr_scale, g.weight_decay) for p, g in members]
        return self.rule.weight_decay, self.rule.clip, each

    def _take_settings(self, settings: tuple[Any, ...]) -> None:
        self.rule.weight_decay, self.rule.clip, each = settings
        for (parameter, group), own in zip(self.rule._group_of.items(), each, strict=True):
            parameter.requires_grad, group.lr_scale, group.weight_decay = own

    def _copy_settings(self, source: int) -> None:
        super()._copy_settings(source)
        rule = self.rule._rule  # Only a load changes its settings, such as Adam's betas.
        self.rule._rule = type(rule)(**self._comm.broadcast(rule.settings, source))


class TrainerReplica(Replica["Trainer"]):
    _rate_name = "learning_rate"

    def _settings(self) -> tuple[Any, ...]:
        trainer, updated = self.rule, list(map(_core.is_updated, self.parameters))
        return trainer._max_norm, trainer._sparse, trainer._collection._weight_decay, updated

    def _take_settings(self, settings: tuple[Any, ...]) -> None:
        trainer = self.rule
        trainer._max_norm, trainer._sparse, trainer._collection._weight_decay, updated = settings
        for parameter, own in zip(self.parameters, updated, strict=True):
            _core.set_updated(parameter, own)


def _parameters_of(rule: "Optimizer | Trainer") -> Sequence[_core.Handle]:
    return rule.parameters if isinstance(rule, Optimizer) else rule._collection._members()


def check_alike(
    comm: Communicator, rule: "Optimizer | Trainer", options: Sequence[str] = ()
) -> None:
    """Raise on every rank unless all have the same options and rule, for the same shapes."""
    if isinstance(rule, Optimizer):
        settings = rule._settings() | {"clip": rule.clip}
        settings["groups"] = [(len(g.parameters), g.weight_decay) for g in rule.groups]
    else:
        settings = rule._fixed | {"clip": rule._max_norm}
    mine = [*options, type(rule).__name__, *(f"{name}={value}" for name, value in settings.items())]
    mine += [f"parameter {n} of shape {p._shape}" for n, p in enumerate(_parameters_of(rule))]
    by_rank = comm.gather(mine)
    for rank, theirs in enumerate(by_rank):
        for first, other in itertools.zip_longest(by_rank[0], theirs, fillvalue="nothing more"):
            if first != other:
                raise ValueError(
                    "[distribute] expected the same model and optimizer on every rank, "
                    f"but rank 0 has {first} and rank {rank} has {other}"
                )
