import math
import numbers
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from plait._base import Array, describe, real_number, whole_number
from plait.engine.internal import check_state, state_arrays


class _HasRate(Protocol):
    lr: float


class ReduceOnPlateau:
    """Lowers an optimizer's `lr` when a loss has stopped falling. Save it with the optimizer.

    Args:
        optimizer: Anything with an `lr` that can be set.
        factor: What `lr` is multiplied by.
        patience: How many losses in a row may fail to beat the best, with no reduction.
        min_lr: No reduction goes below this.
    """

    def __init__(
        self, optimizer: _HasRate, factor: float = 0.5, patience: int = 2, min_lr: float = 0.0
    ) -> None:
        if not hasattr(optimizer, "lr"):
            raise TypeError(f"[ReduceOnPlateau] expected an optimizer, got {describe(optimizer)}")
        self.optimizer = optimizer
        self.factor = real_number("ReduceOnPlateau", "a factor", factor, 0, 1)
        self.patience = whole_number("ReduceOnPlateau", "a patience", patience, least=0)
        self.min_lr = real_number("ReduceOnPlateau", "min_lr", min_lr)
        self._best, self._failures = math.inf, 0

    def step(self, loss: float) -> None:
        """Note the latest loss on held-out data. For an accuracy, pass its negative."""
        if not isinstance(loss, numbers.Real):
            raise TypeError(
                f"[ReduceOnPlateau] expected a number such as loss.item(), got {describe(loss)}"
            )
        if float(loss) < self._best:
            self._best, self._failures = float(loss), 0
        elif self._failures < self.patience:
            self._failures += 1
        else:
            lr, self._failures = self.optimizer.lr, 0
            self.optimizer.lr = min(lr, max(lr * self.factor, self.min_lr))

    def state_dict(self) -> dict[str, Array]:
        """The best loss, and how many have failed to beat it since the last reduction."""
        return {"best": np.array(self._best), "failures": np.array(self._failures)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the state of another. The rate itself is in the optimizer's state."""
        arrays = state_arrays(state)
        check_state(self.state_dict(), arrays, "the state")
        self._failures = whole_number("load", "a count", arrays["failures"].item(), least=0)
        self._best = float(arrays["best"])
