"""An optimizer's state, its clipping, and the step itself. DyNet's trainers use the state too."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from plait import _core
from plait._base import Lock, commit
from plait.engine import Gradients, Tensor


class Stepper:
    """Runs an update kernel, and keeps its running state.

    Attributes:
        steps: How many steps it has taken.
        counts: How many of those steps each parameter has had a part in.
        states: Each parameter's running arrays, which the kernel changes in place.
        lock: Makes threads take their steps in turn. Saving does not need it.
    """

    def __init__(self, rule: str, hogwild: bool = False) -> None:
        self.rule, self.hogwild = rule, hogwild
        self.steps = 0
        self.counts: dict[Any, int] = {}
        self.states: dict[Any, list[Tensor]] = {}
        self.lock = Lock()

    def step(
        self,
        gradients: Gradients,
        parameters: Sequence[_core.Handle],
        coefficients_for: Callable[[Any], list[_core.Coefficients]],
        max_norm: float | None,
        *,
        name_of: Callable[[Any], str | None],
    ) -> None:
        """Update `parameters`, which all have gradients, and count the step, or do neither.

        Args:
            coefficients_for: Given the parameters, it returns the coefficients of each.
            name_of: Gives what to call a parameter in an error.
        """
        step = _core.OptimizerStep(parameters, gradients._entries, gradients._scale, max_norm)
        if (parameter := step.not_finite()) is not None:
            name = name_of(parameter)
            raise NonFiniteGradientError(
                "[step] expected finite gradients, got NaN or infinity for "
                f"{f'{name},' if name else 'a parameter'} of shape {parameter._shape}; no weight "
                "has changed"
            )
        gradients._release_graphs()
        with contextlib.nullcontext() if self.hogwild else self.lock:
            take = (step.take, Tensor, self, coefficients_for(parameters))
            commit([take, (_core.increment, self.counts, parameters)])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "counts" not in state:  # The first release kept only the total.
            self.counts = {p: count_in_format_1(self.steps, s) for p, s in self.states.items()}


def count_in_format_1(steps: int, state: Sequence[Tensor]) -> int:
    """A parameter's step count where only the total was stored: none if its state is untouched."""
    return steps if not state or any(array._read().any() for array in state) else 0


class NonFiniteGradientError(FloatingPointError, RuntimeError, ValueError):
    """It is a RuntimeError too, since that is what DyNet's programs catch."""
