"""The update rules. Their equations and defaults are PyTorch's."""

import math
from collections.abc import Iterable
from typing import TypedDict, Unpack

from plait import _core
from plait._base import real_number
from plait.engine import Parameter
from plait.optim._optimizer import Optimizer

# With less, a gradient of zero could be divided by zero in float32.
_LEAST_EPS = 1e-30


class _Options(TypedDict, total=False):
    weight_decay: float
    clip: float | None
    hogwild: bool


def _decay_rate(owner: str, what: str, value: float) -> float:
    if real_number(owner, what, value, 0, 1) == 1:
        raise ValueError(f"[{owner}] expected {what} below 1, got {value}")
    return float(value)


class SGD(Optimizer):
    """`velocity = momentum * velocity + g`, and then `w -= lr * velocity`."""

    def __init__(
        self,
        parameters: Iterable[Parameter],
        lr: float = 1e-3,
        momentum: float = 0.0,
        **options: Unpack[_Options],
    ) -> None:
        self._momentum = _decay_rate("SGD", "momentum", momentum)
        self._rule, self._state_names = ("momentum", ("velocity",)) if momentum else ("sgd", ())
        super().__init__(parameters, lr, **options)

    def _coefficients(self, step: int) -> _core.Coefficients:
        coefficients = super()._coefficients(step)
        coefficients.beta1 = self._momentum
        return coefficients


class Adagrad(Optimizer):
    """`squares += g**2`, and then `w -= lr * g / (sqrt(squares) + eps)`."""

    _rule, _state_names = "adagrad", ("squares",)

    def __init__(
        self,
        parameters: Iterable[Parameter],
        lr: float = 1e-2,
        eps: float = 1e-10,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(parameters, lr, **options)
        self._eps = real_number(self._name, "eps", eps, _LEAST_EPS)

    def _coefficients(self, step: int) -> _core.Coefficients:
        coefficients = super()._coefficients(step)
        coefficients.eps_outside = self._eps
        return coefficients


class RMSProp(Optimizer):
    """Adagrad with a running mean of `g**2`, which keeps `alpha` of itself at each step."""

    _rule, _state_names = "rmsprop", ("mean_square",)

    def __init__(
        self,
        parameters: Iterable[Parameter],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(parameters, lr, **options)
        self._alpha = _decay_rate(self._name, "alpha", alpha)
        self._eps = real_number(self._name, "eps", eps, _LEAST_EPS)

    def _coefficients(self, step: int) -> _core.Coefficients:
        coefficients = super()._coefficients(step)
        coefficients.beta2, coefficients.eps_outside = self._alpha, self._eps
        return coefficients


class Adam(Optimizer):
    """Running means of `g` and `g**2`, corrected for their start at zero (Kingma and Ba, 2015)."""

    _rule, _state_names = "adam", ("mean", "mean_square")

    def __init__(
        self,
        parameters: Iterable[Parameter],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(parameters, lr, **options)
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise TypeError(f"[{self._name}] expected two betas, got {betas!r}")
        self._betas = [_decay_rate(self._name, "betas", beta) for beta in betas]
        self._eps = real_number(self._name, "eps", eps, _LEAST_EPS)

    def _coefficients(self, step: int) -> _core.Coefficients:
        coefficients = super()._coefficients(step)
        beta1, beta2 = coefficients.beta1, coefficients.beta2 = self._betas
        correction = math.sqrt(1 - beta2**step)
        coefficients.rate *= correction / (1 - beta1**step)
        coefficients.eps_outside = self._eps * correction
        return coefficients


class AdamW(Adam):
    """Adam whose `weight_decay`, 0.01 by default, shrinks the weights and not through `g`."""

    def __init__(
        self,
        parameters: Iterable[Parameter],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        **options: Unpack[_Options],
    ) -> None:
        options.setdefault("weight_decay", 0.01)
        super().__init__(parameters, lr, betas, eps, **options)

    def _coefficients(self, step: int) -> _core.Coefficients:
        coefficients = super()._coefficients(step)
        coefficients.l2, coefficients.keep = 0, 1 - self.lr * self.weight_decay
        return coefficients
