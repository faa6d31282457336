"""Learning rates as functions of the step. They keep no state, so there is none to save."""

import math

from plait._base import real_number, whole_number


class Schedule:
    """A learning rate that rises in a straight line to `lr` over `warmup` steps, and then stays.

    Call a schedule with the number of steps (or epochs) already taken:

        optimizer.lr = schedule(optimizer.steps)

    Each subclass multiplies `lr` by its own `decay` once the warm-up is over.
    """

    def __init__(self, lr: float, *, warmup: int = 0) -> None:
        self.lr = real_number(self._name, "lr", lr)
        self.warmup = whole_number(self._name, "a warm-up", warmup, least=0)

    def __call__(self, step: int) -> float:
        """The rate for this step, counted from 0."""
        step = whole_number(self._name, "a step", step, least=0)
        if step < self.warmup:
            return self.lr * (step + 1) / self.warmup
        return self.lr * self.decay(step - self.warmup)

    def decay(self, step: int) -> float:
        """The share of `lr` that is left, this many steps after the warm-up."""
        return 1.0

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{self._name}({settings})"

    @property
    def _name(self) -> str:
        return type(self).__name__


class _Bounded(Schedule):
    def __init__(self, lr: float, steps: int, *, final_lr: float = 0.0, warmup: int = 0) -> None:
        super().__init__(lr, warmup=warmup)
        self.steps = whole_number(self._name, "a number of steps", steps, least=1)
        if self.steps <= self.warmup:
            raise ValueError(
                f"[{self._name}] expected more steps than the warm-up's {warmup}, which they "
                f"include, got {steps}"
            )
        self.final_lr = real_number(self._name, "final_lr", final_lr, 0, self.lr)

    def decay(self, step: int) -> float:
        final = self.final_lr / self.lr if self.lr else 0.0
        return final + (1 - final) * self._curve(min(step / (self.steps - self.warmup), 1))

    def _curve(self, progress: float) -> float:
        raise NotImplementedError


class LinearDecay(_Bounded):
    """Falls in a straight line, to stay at `final_lr` after `steps`, which include the warm-up."""

    def _curve(self, progress: float) -> float:
        return 1 - progress


class CosineDecay(_Bounded):
    """Falls along half a cosine, to stay at `final_lr` after `steps`, which include the warm-up."""

    def _curve(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


class _Geometric(Schedule):
    def __init__(self, lr: float, factor: float, every: int = 1, *, warmup: int = 0) -> None:
        super().__init__(lr, warmup=warmup)
        self.factor = real_number(self._name, "a factor", factor, 0, 1)
        self.every = whole_number(self._name, "a period", every, least=1)


class StepDecay(_Geometric):
    """Drops by `factor` once in `every` steps, and is constant in between."""

    def decay(self, step: int) -> float:
        return self.factor ** (step // self.every)


class ExponentialDecay(_Geometric):
    """Falls smoothly, by `factor` in the course of `every` steps."""

    def decay(self, step: int) -> float:
        return math.pow(self.factor, step / self.every)


class InverseSqrtDecay(Schedule):
    """Falls from the end of the warm-up as one over the square root of the steps taken."""

    def decay(self, step: int) -> float:
        return math.sqrt(max(self.warmup, 1) / (self.warmup + step + 1))
