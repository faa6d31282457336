"""What plait's optimizers and DyNet's trainers share: state, clipping, and the step itself."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

from plait import _core
from plait._base import Lock
from plait.engine import Gradients, Tensor

_LARGEST_FLOAT32 = 3.4e38


class Stepper:
    def __init__(self, rule: str, state_count: int, hogwild: bool = False) -> None:
        self.rule, self.state_count, self.hogwild = rule, state_count, hogwild
        self.steps = 0
        self.states: dict[Any, list[Tensor]] = {}  # The kernels change these in place.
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
        coefficients_at: Callable[[int], _core.Coefficients],
        max_norm: float | None,
        renew_graphs: bool = False,
    ) -> float:
        """Update `parameters`, taking a missing gradient as zero. Gives the gradients' norm."""
        entries = [gradients._entries.get(parameter) for parameter in parameters]
        norm = abs(gradients._scale) * math.sqrt(sum(e.sum_squares for e in entries if e))
        shrink = max_norm / norm if max_norm is not None and norm > max_norm else 1
        if not norm * shrink < _LARGEST_FLOAT32:
            _refuse(gradients, parameters)
        gradients._release_graphs(renew_graphs)
        with contextlib.nullcontext() if self.hogwild else self.lock:
            coefficients = coefficients_at(self.steps + 1)
            coefficients.scale = gradients._scale * shrink
            updates = [
                (parameter, entry and entry.rows, entry and entry.values, self.state_of(parameter))
                for parameter, entry in zip(parameters, entries, strict=True)
            ]
            _core.update(self.rule, coefficients, updates, self.hogwild)
            self.steps += 1
        return norm


class NonFiniteGradientError(FloatingPointError, RuntimeError, ValueError):
    """It is a RuntimeError too, since that is what DyNet's programs catch."""


def _refuse(gradients: Gradients, parameters: Sequence[_core.Handle]) -> None:
    where = ""
    for parameter in parameters:
        entry = gradients._entries.get(parameter)
        if entry and not math.isfinite(entry.sum_squares):
            where = f" for a parameter of shape {parameter._shape}"
            break
    raise NonFiniteGradientError(
        f"[step] expected finite gradients, got NaN or infinity{where}; no weight has changed"
    )
