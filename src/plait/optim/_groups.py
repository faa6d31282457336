"""Parameter groups: parts of a model that train with a rate or a decay of their own."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypeAlias

from plait import _core
from plait._base import describe, real_number
from plait.engine import Parameter

Parameters: TypeAlias = Iterable[Parameter | Mapping[str, Any]]
_KEYS = ("params", "lr", "weight_decay")


@dataclasses.dataclass(eq=False)
class GroupSettings:
    """How a group differs from its optimizer."""

    lr_scale: float = 1.0
    weight_decay: float | None = None  # None follows the optimizer's.


class _Owner(Protocol):
    lr: float
    weight_decay: float


class ParameterGroup:
    """Some of an optimizer's parameters, with their own settings. See `Optimizer.groups`.

    Attributes:
        parameters: The members of the group.
    """

    __slots__ = ("_optimizer", "_settings", "parameters")

    def __init__(
        self, optimizer: _Owner, parameters: tuple[Parameter, ...], settings: GroupSettings
    ) -> None:
        self._optimizer, self.parameters, self._settings = optimizer, parameters, settings

    @property
    def lr(self) -> float:
        """Its learning rate. You can set it, and it then keeps its ratio to `optimizer.lr`."""
        return self._optimizer.lr * self._settings.lr_scale

    @lr.setter
    def lr(self, value: float) -> None:
        self._settings.lr_scale = _lr_scale("ParameterGroup", value, self._optimizer.lr)

    @property
    def weight_decay(self) -> float:
        """Its weight decay, which is the optimizer's unless you have set one."""
        own = self._settings.weight_decay
        return self._optimizer.weight_decay if own is None else own

    @weight_decay.setter
    def weight_decay(self, value: float) -> None:
        self._settings.weight_decay = real_number("ParameterGroup", "weight_decay", value)

    def __repr__(self) -> str:
        settings = f"lr={self.lr:g}, weight_decay={self.weight_decay:g}"
        return f"<ParameterGroup of {len(self.parameters)} parameters, {settings}>"


def read_groups(owner: str, given: Parameters, lr: float) -> dict[Parameter, GroupSettings]:
    """Each parameter once, with its group. Those that are given outside any dict form one group."""
    group_of: dict[Parameter, GroupSettings] = {}
    ungrouped = GroupSettings()
    for item in _listed(owner, given):
        members, group = [item], ungrouped
        if isinstance(item, Mapping):
            group, members = _group_settings(owner, item, lr), item["params"]
            members = [members] if isinstance(members, Parameter) else _listed(owner, members)
        for parameter in distinct(owner, members) if members else ():
            if group_of.setdefault(parameter, group) is not group:
                name = parameter._name_in_module or f"one of shape {parameter.shape}"
                raise ValueError(
                    f"[{owner}] expected each parameter in one group, got {name} in two"
                )
    distinct(owner, group_of)
    return group_of


def distinct(owner: str, parameters: Iterable[Parameter]) -> tuple[Parameter, ...]:
    """Each parameter once. Anything else, or none at all, is refused."""
    given = _listed(owner, parameters)
    for parameter in given:
        if not isinstance(parameter, Parameter):
            raise TypeError(f"[{owner}] expected parameters, got {describe(parameter)}")
    if not given:
        raise ValueError(f"[{owner}] expected at least one parameter, got none")
    return tuple(dict.fromkeys(given))


def _listed(owner: str, given: object) -> list[Any]:
    if isinstance(given, _core.Handle) or not isinstance(given, Iterable):
        raise TypeError(
            f"[{owner}] expected a list such as model.parameters(), got {describe(given)}"
        )
    return list(given)


def _group_settings(owner: str, group: Mapping[str, Any], lr: float) -> GroupSettings:
    if "params" not in group or any(key not in _KEYS for key in group):
        raise ValueError(
            f"[{owner}] expected a group with 'params', and perhaps 'lr' and 'weight_decay', "
            f"got {list(group)}"
        )
    settings = GroupSettings()
    if "lr" in group:
        settings.lr_scale = _lr_scale(owner, group["lr"], lr)
    if "weight_decay" in group:
        settings.weight_decay = real_number(owner, "weight_decay", group["weight_decay"])
    return settings


def _lr_scale(owner: str, group_lr: float, lr: float) -> float:
    if lr == 0:
        raise ValueError(
            f"[{owner}] expected an optimizer's lr above 0, since a group's rate is kept as a "
            "multiple of it, got 0"
        )
    return real_number(owner, "lr", group_lr) / lr
