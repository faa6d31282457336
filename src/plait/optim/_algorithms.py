"""The optimizers that users make. Each pairs `Optimizer` with one update rule."""

from typing import TypedDict, Unpack

from plait.optim._groups import Parameters
from plait.optim._optimizer import Optimizer
from plait.optim._update_rules import AdagradRule, AdamRule, AdamWRule, RMSPropRule, SGDRule


class _Options(TypedDict, total=False):
    weight_decay: float
    clip: float | None
    hogwild: bool


class SGD(Optimizer):
    """`velocity = momentum * velocity + g`, and then `w -= lr * velocity`."""

    _rule_type = SGDRule

    def __init__(
        self,
        parameters: Parameters,
        lr: float = SGDRule.lr,
        momentum: float = SGDRule.momentum,
        **options: Unpack[_Options],
    ) -> None:
        self._rule = self._rule_type(momentum=momentum)
        super().__init__(parameters, lr, **options)


class Adagrad(Optimizer):
    """`squares += g**2`, and then `w -= lr * g / (sqrt(squares) + eps)`."""

    _rule_type = AdagradRule

    def __init__(
        self,
        parameters: Parameters,
        lr: float = AdagradRule.lr,
        eps: float = AdagradRule.eps,
        **options: Unpack[_Options],
    ) -> None:
        self._rule = self._rule_type(eps=eps)
        super().__init__(parameters, lr, **options)


class RMSProp(Optimizer):
    """Adagrad with a running mean of `g**2`, which keeps `alpha` of itself at each step."""

    _rule_type = RMSPropRule

    def __init__(
        self,
        parameters: Parameters,
        lr: float = RMSPropRule.lr,
        alpha: float = RMSPropRule.alpha,
        eps: float = RMSPropRule.eps,
        **options: Unpack[_Options],
    ) -> None:
        self._rule = self._rule_type(alpha=alpha, eps=eps)
        super().__init__(parameters, lr, **options)


class Adam(Optimizer):
    """Running means of `g` and `g**2`, corrected for their start at zero (Kingma and Ba, 2015)."""

    _rule_type = AdamRule

    def __init__(
        self,
        parameters: Parameters,
        lr: float = AdamRule.lr,
        betas: tuple[float, float] = AdamRule.betas,
        eps: float = AdamRule.eps,
        **options: Unpack[_Options],
    ) -> None:
        self._rule = self._rule_type(betas=betas, eps=eps)
        options.setdefault("weight_decay", self._rule.weight_decay)
        super().__init__(parameters, lr, **options)


class AdamW(Adam):
    """Adam whose `weight_decay`, 0.01 by default, shrinks the weights instead of adding to `g`."""

    _rule_type = AdamWRule
