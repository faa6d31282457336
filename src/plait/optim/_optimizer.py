import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from plait import _core
from plait._base import Array, between_commits, describe, real_number
from plait.engine import Gradients, Parameter
from plait.engine.internal import NarrowParameter
from plait.optim._groups import GroupSettings, ParameterGroup, Parameters, distinct, read_groups
from plait.optim._state import (
    Description,
    listed_parameters,
    match_parameters,
    read_description,
    read_progress,
    state_arrays,
)
from plait.optim._stepper import Stepper
from plait.optim._update_rules import UpdateRule
from plait.saving.internal import Checkpointed, LoadPlan, Source, load_state

_GROUP_DECAY = "a group's weight_decay"


class Optimizer(Checkpointed):
    """The base of the optimizers. Any number of threads may share one.

    Args:
        parameters: What to update. The list may also hold groups, each a dict with "params" and
            its own "lr" or "weight_decay".
        lr: The learning rate. The attribute of that name can be set at any time, and the groups'
            rates change in proportion.
        weight_decay: How much of each weight is added to its gradient.
        clip: If given, gradients with a larger norm than this are scaled down to it.
        hogwild: Write in place without taking turns, so other threads may see a part of a step.
    """

    # Each subclass sets these two.
    _rule_type: ClassVar[type[UpdateRule]]
    _rule: UpdateRule
    # `plait.distribute` sets these two.
    _step_in_job: Callable[[Gradients], None] | None = None
    _on_servers = False
    _first_settings: Mapping[str, object] = {}  # Older pickles have none.

    def __init__(
        self,
        parameters: Parameters,
        lr: float,
        *,
        weight_decay: float = 0.0,
        clip: float | None = None,
        hogwild: bool = False,
    ) -> None:
        self.lr = real_number(self._name, "lr", lr)
        self.weight_decay = real_number(self._name, "weight_decay", weight_decay)
        self.clip = None if clip is None else real_number(self._name, "clip", clip)
        self._group_of = read_groups(self._name, parameters, self.lr)
        self._names: dict[Parameter, str | None] = {}
        self._stepper = Stepper(self._rule.kernel, len(self._rule.state_names), bool(hogwild))
        self.parameters = tuple(self._group_of)
        self._first_settings = self._all_settings()

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """What it updates. If you set it, any new parameters get the optimizer's own settings."""
        return tuple(self._group_of)

    @parameters.setter
    def parameters(self, parameters: Iterable[Parameter]) -> None:
        given, new_group = distinct(self._name, parameters), GroupSettings()
        self._group_of = {p: self._group_of.get(p, new_group) for p in given}
        self._names = {p: self._names.get(p, p._name_in_module) for p in given}
        if self._stepper.hogwild:
            for parameter in given:
                parameter._hogwild = True

    @property
    def steps(self) -> int:
        """How many steps it has taken."""
        return self._stepper.steps

    @property
    def groups(self) -> list[ParameterGroup]:
        """Its parameter groups, in the order given. A plain list of parameters is one group."""
        members: dict[GroupSettings, list[Parameter]] = {}
        for parameter, group in self._group_of.items():
            members.setdefault(group, []).append(parameter)
        return [ParameterGroup(self, tuple(found), group) for group, found in members.items()]

    def step(self, gradients: Gradients) -> None:
        """Update the parameters that have a gradient; of an embedding, only the rows that have.

        The graph that the gradients came from keeps its values, but can use the weights no more.
        A gradient with NaN or infinity in it raises `FloatingPointError`, and nothing changes.

        A step that can only be a mistake raises `ValueError`: one whose gradients are all for other
        parameters, or one with no gradients because everything is frozen.
        """
        if not isinstance(gradients, Gradients):
            raise TypeError(f"[step] expected plait.grad(loss), got {describe(gradients)}")
        if gradients._entries.keys().isdisjoint(self._group_of):
            self._check_idle_step(gradients)
        (self._step_in_job or self._step_alone)(gradients)

    def _check_idle_step(self, gradients: Gradients) -> None:
        """A step that will move nothing is a mistake, unless freezing explains it."""
        trainable = [parameter.requires_grad for parameter in self.parameters]
        if gradients and any(trainable):
            raise ValueError(
                "[step] expected gradients of this optimizer's parameters, got others; freeze the "
                "parameters, or skip the step, if that is meant"
            )
        if not gradients and not any(trainable):
            raise ValueError(
                "[step] expected a parameter to train, got only frozen ones; call unfreeze()"
            )
        if not gradients and not all(trainable):
            warnings.warn(
                "[step] nothing is trained: each of this optimizer's parameters is frozen or has "
                "no gradient",
                RuntimeWarning,
                stacklevel=3,
            )

    def _step_alone(self, gradients: Gradients) -> None:
        having = gradients._entries
        used = [p for p in self._group_of if p in having and _core.requires_grad(p)]
        self._stepper.step(gradients, used, self._coefficients, self.clip, name_of=self._names.get)

    def _coefficients(self, parameters: Sequence[Parameter]) -> list[_core.Coefficients]:
        lr, counts = real_number(self._rule.name, "lr", self.lr), self._stepper.counts
        found = []
        last_group = last_count = None
        for parameter in parameters:
            group, count = self._group_of[parameter], counts.get(parameter, 0)
            if group is not last_group or count != last_count:  # Most are like the one before.
                decay = self.weight_decay if group.weight_decay is None else group.weight_decay
                coefficients = self._rule.coefficients(count + 1, lr * group.lr_scale, decay)
                last_group, last_count = group, count
            found.append(coefficients)
        return found

    def _settings(self) -> dict[str, Any]:
        """The arguments of its rule, but for the learning rate."""
        settings = self._rule.settings | {"weight_decay": self.weight_decay}
        del settings["lr"]
        return settings

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_group_of" not in state:  # The first release kept each setting as an attribute.
            names = [field.name for field in dataclasses.fields(self._rule_type)]
            settings = {name: vars(self).pop(f"_{name}") for name in names if f"_{name}" in state}
            self._rule = self._rule_type(**settings)
            self._group_of, self._names = {}, {}
            self.parameters = vars(self).pop("parameters")

    def state_dict(self) -> dict[str, Array]:
        """The step counts, the settings and each parameter's running state, by name."""
        self._require_local_state()

        def read() -> dict[str, Array]:
            names, own = self._rule.state_names, self._description()
            state = state_arrays(self._stepper, names, self.parameters, own)
            return state | {"lr": np.array(self.lr, float)}

        return between_commits(read)

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Take the state and the settings of an optimizer of the same kind.

        It raises if this one was given another setting than that one was, but for a learning rate.

        Args:
            strict: `False` keeps this optimizer's own settings, but for the learning rates.
        """
        load_state(self, state, strict)

    def _trained_parameters(self) -> tuple[Parameter, ...]:
        return self.parameters

    def _description(self) -> Description:
        numbers = {group: n for n, group in enumerate(dict.fromkeys(self._group_of.values()))}
        first = self._first_settings
        return Description(
            rule=self._rule.name,
            settings=self._settings() | {"clip": self.clip},
            groups=[(group.lr_scale, group.weight_decay) for group in numbers],
            group_numbers=[numbers[group] for group in self._group_of.values()],
            names=list(self._names.values()),
            changed=[n for n, now in self._all_settings().items() if first.get(n, now) != now],
        )

    def _all_settings(self) -> dict[str, object]:
        decays = {group.weight_decay for group in self._group_of.values()} - {None}
        return self._settings() | {"clip": self.clip, _GROUP_DECAY: decays}

    def _plan_load(self, state: Source, plan: LoadPlan) -> None:
        self._require_local_state()
        saved = read_description(state)
        in_saved_order = listed_parameters(saved, self.parameters)
        if saved is not None:
            if saved.rule != self._rule.name and plan.strict:
                raise ValueError(
                    f"[load] expected the state of {self._rule.name}, got that of {saved.rule} in "
                    f"{state.origin}"
                )
            names = {parameter: self._names[parameter] for parameter in in_saved_order}
            in_saved_order = match_parameters(state, saved, names, plan)
        progress = read_progress(state, self._rule.state_names, in_saved_order)
        lr = real_number("load", "lr", state.read("lr").item())
        plan.calls += [(vars(self._stepper).update, progress), (setattr, self, "lr", lr)]
        plan.locks.append(self._stepper.lock)
        if saved is not None:
            self._plan_groups(saved, in_saved_order, plan)
            if plan.strict:
                _plan_freezing(state, plan, in_saved_order)
                self._plan_settings(saved, plan)

    def _plan_groups(
        self, saved: Description, in_saved_order: Sequence[Parameter], plan: LoadPlan
    ) -> None:
        own = [self._group_of[parameter] for parameter in in_saved_order]
        pairs = set(zip(own, saved.group_numbers, strict=True))
        if not len(pairs) == len(saved.groups) == len(set(own)):
            if not plan.strict:
                return
            raise ValueError(
                f"[load] expected the parameters to be grouped as in the {len(saved.groups)} saved "
                "groups, got other groups; strict=False keeps this optimizer's"
            )
        for group, number in pairs:
            lr_scale, weight_decay = saved.groups[number]
            plan.calls.append((setattr, group, "lr_scale", lr_scale))
            if plan.strict:
                self._check_setting(saved, _GROUP_DECAY, group.weight_decay, weight_decay)
                plan.calls.append((setattr, group, "weight_decay", weight_decay))

    def _plan_settings(self, saved: Description, plan: LoadPlan) -> None:
        for name, value in self._description().settings.items():
            self._check_setting(saved, name, value, saved.settings[name])
        settings = dict(saved.settings)
        clip, rule = settings.pop("clip"), self._rule_type(**settings)
        restored = {"clip": clip, "_rule": rule, "weight_decay": rule.weight_decay}
        plan.calls.append((vars(self).update, restored))

    def _check_setting(self, saved: Description, name: str, own: object, value: object) -> None:
        """A setting that the user has asked for is never replaced by another run's."""
        default = self._rule_type().settings.get(name)
        if own not in (value, default) and name not in saved.changed:
            raise ValueError(
                f"[load] expected {self._name} to have {value} as {name}, as it had when it was "
                f"saved, got {own}; give it the saved value, or keep yours with strict=False"
            )

    def _require_local_state(self) -> None:
        if self._on_servers:
            raise RuntimeError(
                f"[{self._name}] its state is on the parameter servers; "
                "`plait run --server-checkpoints FOLDER` saves and restores it"
            )

    @property
    def _name(self) -> str:
        return type(self).__name__


def _plan_freezing(state: Source, plan: LoadPlan, parameters: Sequence[Parameter]) -> None:
    """A run that is resumed trains what it trained before, whatever its script froze at first."""
    own = {parameter for parameter in parameters if not isinstance(parameter, NarrowParameter)}
    listed, frozen = set(state.notes.trained.get(state.key, ())), set(state.notes.frozen)
    for name, parameter in plan.parameters.items():
        if parameter in own and name in listed:
            plan.calls.append((_core.set_requires_grad, parameter, name not in frozen))
