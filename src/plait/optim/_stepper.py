"""An optimizer's state, its clipping, and the step itself. DyNet's trainers use the state too."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

from plait import _core
from plait._base import Lock, commit
from plait.engine import Gradients, Tensor

_LARGEST_FLOAT32 = 3.4e38


class Stepper:
    """Runs an update kernel, and keeps its running state.

    Attributes:
        steps: How many steps it has taken.
        counts: How many of those steps each parameter has had a part in.
        states: Each parameter's running arrays, which the kernel changes in place.
        lock: Makes threads take their steps in turn. Saving does not need it.
    """

    def __init__(self, rule: str, state_count: int, hogwild: bool = False) -> None:
        self.rule, self.state_count, self.hogwild = rule, state_count, hogwild
        self.steps = 0
        self.counts: dict[Any, int] = {}
        self.states: dict[Any, list[Tensor]] = {}
        self.lock = Lock()

    def state_of(self, parameter: _core.Handle) -> list[Tensor]:
        state = self.states.get(parameter)
        if state is None:
            zeros = [_core.zeros(Tensor, parameter) for _ in range(self.state_count)]
            state = self.states.setdefault(parameter, zeros)
        return state

    def step(
        self,
        gradients: Gradients,
        parameters: Sequence[_core.Handle],
        coefficients_for: Callable[[Any, float], list[_core.Coefficients]],
        max_norm: float | None,
        *,
        name_of: Callable[[Any], str | None],
    ) -> None:
        """Update `parameters` and count the step, or do neither. A missing gradient is zero.

        Args:
            coefficients_for: Given the parameters and the factor that scales their gradients, it
                returns the coefficients of each.
            name_of: Gives what to call a parameter in an error.
        """
        entries = [gradients._entries.get(parameter) for parameter in parameters]
        norm = abs(gradients._scale) * math.sqrt(sum(e.sum_squares for e in entries if e))
        shrink = max_norm / norm if max_norm is not None and norm > max_norm else 1
        if not norm * shrink < _LARGEST_FLOAT32:
            _refuse(gradients, parameters, name_of)
        gradients._release_graphs()
        with contextlib.nullcontext() if self.hogwild else self.lock:
            coefficients = coefficients_for(parameters, gradients._scale * shrink)
            known = self.states
            updates = [
                (p, entry and entry.rows, entry and entry.values, known.get(p) or self.state_of(p))
                for p, entry in zip(parameters, entries, strict=True)
            ]
            commit(
                [
                    (_core.update, self.rule, coefficients, updates, self.hogwild),
                    (_core.increment, vars(self), ["steps"]),
                    (_core.increment, self.counts, parameters),
                ]
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "counts" not in state:  # The first release kept only the total.
            self.counts = {p: count_in_format_1(self.steps, s) for p, s in self.states.items()}


def count_in_format_1(steps: int, state: Sequence[Tensor]) -> int:
    """A parameter's step count where only the total was stored: none if its state is untouched."""
    return steps if not state or any(array._read().any() for array in state) else 0


class NonFiniteGradientError(FloatingPointError, RuntimeError, ValueError):
    """It is a RuntimeError too, since that is what DyNet's programs catch."""


def _refuse(
    gradients: Gradients, parameters: Sequence[_core.Handle], name_of: Callable[[Any], str | None]
) -> None:
    where = ""
    for parameter in parameters:
        entry = gradients._entries.get(parameter)
        if entry and not math.isfinite(entry.sum_squares):
            name = name_of(parameter)
            where = f" for {f'{name},' if name else 'a parameter'} of shape {parameter._shape}"
            break
    raise NonFiniteGradientError(
        f"[step] expected finite gradients, got NaN or infinity{where}; no weight has changed"
    )
