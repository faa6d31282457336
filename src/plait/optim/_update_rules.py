"""Update rules: the arithmetic of an optimizer, without any parameters or running state.

An optimizer and a table on a parameter server each hold one. The equations and the defaults are
PyTorch's.
"""

import dataclasses
import math
from typing import Any, ClassVar

from plait import _core
from plait._base import describe, real_number

# With a smaller eps, a gradient of zero could be divided by zero in float32.
_LEAST_EPS = 1e-30


@dataclasses.dataclass(frozen=True)
class UpdateRule:
    """A rule's checked settings. `name` is that of the optimizer which applies it."""

    name: ClassVar[str]
    lr: float = 1e-3
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        for setting, value in self.settings.items():
            object.__setattr__(self, setting, _checked(self.name, setting, value))

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting by name, with the defaults filled in."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def kernel(self) -> str:
        """The name of the core's update kernel."""
        raise NotImplementedError

    @property
    def state_names(self) -> tuple[str, ...]:
        """The arrays that the kernel keeps for each parameter, such as Adam's running means."""
        return _STATE_NAMES[self.kernel]

    def coefficients(
        self, step: int, lr: float, weight_decay: float | None = None
    ) -> _core.Coefficients:
        """What the kernel needs for a parameter's `step`th update, counted from 1."""
        coefficients = _core.Coefficients()
        coefficients.rate = real_number(self.name, "lr", lr)
        coefficients.l2 = self.weight_decay if weight_decay is None else weight_decay
        self._complete(coefficients, step)
        return coefficients

    def _complete(self, coefficients: _core.Coefficients, step: int) -> None:
        """Fill in what is particular to this rule."""
        raise NotImplementedError


_STATE_NAMES = {
    "sgd": (),
    "momentum": ("velocity",),
    "adagrad": ("squares",),
    "rmsprop": ("mean_square",),
    "adam": ("mean", "mean_square"),
}


@dataclasses.dataclass(frozen=True)
class SGDRule(UpdateRule):
    name = "SGD"
    momentum: float = 0.0

    @property
    def kernel(self) -> str:
        return "momentum" if self.momentum else "sgd"

    def _complete(self, coefficients: _core.Coefficients, step: int) -> None:
        coefficients.beta1 = self.momentum


@dataclasses.dataclass(frozen=True)
class AdagradRule(UpdateRule):
    name, kernel = "Adagrad", "adagrad"
    lr: float = 1e-2
    eps: float = 1e-10

    def _complete(self, coefficients: _core.Coefficients, step: int) -> None:
        coefficients.eps_outside = self.eps


@dataclasses.dataclass(frozen=True)
class RMSPropRule(UpdateRule):
    name, kernel = "RMSProp", "rmsprop"
    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8

    def _complete(self, coefficients: _core.Coefficients, step: int) -> None:
        coefficients.beta2, coefficients.eps_outside = self.alpha, self.eps


@dataclasses.dataclass(frozen=True)
class AdamRule(UpdateRule):
    name, kernel = "Adam", "adam"
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def _complete(self, coefficients: _core.Coefficients, step: int) -> None:
        beta1, beta2 = coefficients.beta1, coefficients.beta2 = self.betas
        # The corrections of both means are folded into the rate and eps.
        correction = math.sqrt(1 - beta2**step)
        coefficients.rate *= correction / (1 - beta1**step)
        coefficients.eps_outside = self.eps * correction


@dataclasses.dataclass(frozen=True)
class AdamWRule(AdamRule):
    name = "AdamW"
    weight_decay: float = 0.01

    def _complete(self, coefficients: _core.Coefficients, step: int) -> None:
        coefficients.keep, coefficients.l2 = 1 - coefficients.rate * coefficients.l2, 0
        super()._complete(coefficients, step)


_RULES: dict[str, type[UpdateRule]] = {
    rule.name.lower(): rule for rule in (SGDRule, AdagradRule, AdamRule, AdamWRule, RMSPropRule)
}


def update_rule(owner: str, name: str, settings: dict[str, Any]) -> UpdateRule:
    """The rule of the optimizer called `name`, in any case. Errors are reported as `owner`'s."""
    if not isinstance(name, str) or name.lower() not in _RULES:
        raise ValueError(
            f"[{owner}] expected an optimizer among {', '.join(_RULES)}, got {describe(name)}"
        )
    rule = _RULES[name.lower()]
    known = [field.name for field in dataclasses.fields(rule)]
    if unknown := [setting for setting in settings if setting not in known]:
        raise TypeError(
            f"[{owner}] expected settings of {rule.name} among {', '.join(known)}, "
            f"got {unknown[0]!r}"
        )
    return rule(**settings)


def _checked(owner: str, setting: str, value: Any) -> Any:
    if setting == "betas":
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise TypeError(f"[{owner}] expected two betas, got {value!r}")
        return tuple(_decay_rate(owner, setting, beta) for beta in value)
    if setting in ("momentum", "alpha"):
        return _decay_rate(owner, setting, value)
    return real_number(owner, setting, value, _LEAST_EPS if setting == "eps" else 0)


def _decay_rate(owner: str, setting: str, value: float) -> float:
    if real_number(owner, setting, value, 0, 1) == 1:
        raise ValueError(f"[{owner}] expected {setting} below 1, got {value}")
    return float(value)
