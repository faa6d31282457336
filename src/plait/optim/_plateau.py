import math
import numbers
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from plait._base import Array, Call, between_commits, commit, describe, real_number, whole_number
from plait.saving.internal import Checkpointed, LoadPlan, Source, load_state


class _HasRate(Protocol):
    lr: float


class ReduceOnPlateau(Checkpointed):
    """Lowers an optimizer's `lr` when a loss has stopped falling. Save it with the optimizer.

    Args:
        optimizer: Anything with an `lr` that can be set.
        factor: What `lr` is multiplied by.
        patience: How many losses in a row may fail to beat the best before `lr` is lowered.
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
        changes: list[Call] = []
        best, failures = self._best, self._failures + 1
        if float(loss) < best:
            best, failures = float(loss), 0
        elif failures > self.patience:
            lr, failures = self.optimizer.lr, 0
            lowered = min(lr, max(lr * self.factor, self.min_lr))
            changes.append((setattr, self.optimizer, "lr", lowered))
        commit([*changes, (vars(self).update, {"_best": best, "_failures": failures})])

    def state_dict(self) -> dict[str, Array]:
        """The best loss, and how many have failed to beat it since the last reduction."""
        best, failures = between_commits(lambda: (self._best, self._failures))
        return {"best": np.array(best), "failures": np.array(failures)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the state of another. The rate itself is in the optimizer's state."""
        load_state(self, state, strict=True)

    def _plan_load(self, state: Source, plan: LoadPlan) -> None:
        state.check({"best": (), "failures": ()})
        failures = whole_number("load", "a count", state.read("failures").item(), least=0)
        restored = {"_best": float(state.read("best")), "_failures": failures}
        plan.calls.append((vars(self).update, restored))
