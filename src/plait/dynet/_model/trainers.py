"""DyNet's trainers, on the engine's update rules."""

import math
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from plait import _core
from plait._base import Call, real_number
from plait.dynet._expressions.arguments import as_number
from plait.dynet._expressions.graph import release_weights
from plait.dynet._model.collection import ParameterCollection, expect_collection
from plait.dynet._model.parameters import ParameterBase
from plait.engine import Gradients
from plait.engine.internal import Entry, from_entries
from plait.optim.internal import NonFiniteGradientError, Stepper


class Trainer:
    """The base of the trainers. By itself it is plain gradient descent."""

    _rule, _state_count = "sgd", 0
    # `plait.distribute` sets this.
    _step_in_job: Callable[[Gradients], None] | None = None

    def __init__(self, m: ParameterCollection, learning_rate: float = 0.1, **fixed: float) -> None:
        self._collection = expect_collection(self.whoami(), m)
        self.learning_rate = learning_rate
        self._fixed = {
            name: real_number(self.whoami(), "a setting", value) for name, value in fixed.items()
        }
        self._stepper = Stepper(self._rule, self._state_count)
        self._max_norm: float | None = 5.0
        self._sparse = True
        self._clips = self._updates = 0

    @property
    def learning_rate(self) -> float:
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self._learning_rate = as_number(self.whoami(), "a learning rate", value)

    def set_learning_rate(self, value: float) -> None:
        self.learning_rate = value

    def whoami(self) -> str:
        return type(self).__name__

    def get_clip_threshold(self) -> float:
        return self._max_norm or 0.0

    def set_clip_threshold(self, thr: float) -> None:
        """The largest norm of all the gradients together. Zero or less turns clipping off."""
        self._max_norm = float(thr) if thr > 0 else None

    def set_sparse_updates(self, su: bool) -> None:
        """With False, every row of every table is stepped, looked up or not."""
        self._sparse = bool(su)

    def restart(self, learning_rate: float | None = None) -> None:
        """Forget the running averages, but not the count of updates."""
        if learning_rate is not None:
            self.learning_rate = learning_rate
        with self._stepper.lock:
            self._stepper.states.clear()

    def status(self) -> None:
        """Write the rate, and the counts since the last call, to standard error."""
        sys.stderr.write(
            f"[lr={self.learning_rate:g} clips={self._clips} updates={self._updates}] "
        )
        self._clips = self._updates = 0

    def update_epoch(self, r: float = 1.0) -> None:
        warnings.warn("[update_epoch] does nothing; set learning_rate instead", stacklevel=2)

    def update_subset(self, updated_params: Sequence[int], updated_lookups: Sequence[int]) -> None:
        """Does nothing, as in DyNet. Use `set_updated`, or a trainer of a subcollection."""

    def update(self) -> None:
        """Apply all the gradients that any thread has accumulated since the last update."""
        collection, pending = self._collection, self._collection._pending
        is_root = collection._parent is None
        with pending._lock:
            steps, untaken = self._stepper.steps, pending._gradients
            try:
                gradients = pending.take(None if is_root else collection._members())
                (self._step_in_job or self._step_alone)(gradients)
            except NonFiniteGradientError:  # They are dropped, so that training can go on.
                raise
            except BaseException:
                if self._stepper.steps == steps:  # The next call can still take this step.
                    pending._gradients = untaken
                raise

    def _step_alone(self, gradients: Gradients) -> None:
        if not self._sparse:
            gradients = _without_rows(gradients)
        release_weights()
        self._stepper.step(
            gradients,
            self._to_step(gradients),
            self._coefficients,
            self._max_norm,
            name_of=ParameterBase.name,
            renew_graphs=True,
            also=self._rest_of_step,
        )

    def _rest_of_step(self, norm: float) -> list[Call]:
        """The counts for `status`, and the collection's weight decay."""
        clipped = self._max_norm is not None and norm > self._max_norm
        counts = ["_updates", "_clips"] if clipped else ["_updates"]
        calls: list[Call] = [(_core.increment, vars(self), counts)]
        if self._collection._weight_decay:
            decay = _core.Coefficients()
            decay.keep = 1 - self._collection._weight_decay
            updates = [(member, None, None, ()) for member in self._collection._members()]
            calls.append((_core.update, "sgd", [decay] * len(updates), updates, False))
        return calls

    def _to_step(self, gradients: Gradients) -> list[ParameterBase]:
        """A rule with state moves a parameter even without a gradient, but not an unused table."""
        having, collection = gradients._entries, self._collection
        if not self._state_count:
            return [parameter for parameter in having if parameter._updated]
        tables = [table for table in collection._tables if table in having or not self._sparse]
        return [member for member in (*collection._parameters, *tables) if member._updated]

    def _coefficients(
        self, parameters: Sequence[ParameterBase], scale: float
    ) -> list[_core.Coefficients]:
        """As in DyNet, all parameters go by the trainer's count of steps."""
        coefficients = _core.Coefficients()
        coefficients.scale = scale
        for name, value in (self._fixed | self._changing(self._stepper.steps + 1)).items():
            setattr(coefficients, name, value)
        return [coefficients] * len(parameters)

    def _changing(self, step: int) -> dict[str, float]:
        return {"rate": self._learning_rate}


def _without_rows(gradients: Gradients) -> Gradients:
    entries: dict[Any, Entry] = {
        parameter: entry if entry.rows is None else Entry.of(None, gradients[parameter]._read())
        for parameter, entry in gradients._entries.items()
    }
    return from_entries(entries, gradients._graphs)


class SimpleSGDTrainer(Trainer):
    def __init__(self, m: ParameterCollection, learning_rate: float = 0.1) -> None:
        super().__init__(m, learning_rate)


class CyclicalSGDTrainer(Trainer):
    """The rate climbs for `step_size` updates and falls for as many. `gamma` damps the peaks."""

    def __init__(
        self,
        m: ParameterCollection,
        learning_rate_min: float = 0.01,
        learning_rate_max: float = 0.1,
        step_size: float = 2000,
        gamma: float = 1.0,
    ) -> None:
        super().__init__(m, learning_rate_min)
        if not step_size > 0:
            raise ValueError(f"[CyclicalSGDTrainer] expected a positive step_size, got {step_size}")
        self._cycle = learning_rate_min, learning_rate_max, step_size, gamma

    def _rest_of_step(self, norm: float) -> list[Call]:
        (lowest, highest, step_size, gamma), done = self._cycle, self._stepper.steps
        height = 1 - abs(done / step_size % 2 - 1)
        rate = float(lowest + (highest - lowest) * height * gamma**done)
        return [(setattr, self, "_learning_rate", rate), *super()._rest_of_step(norm)]


class MomentumSGDTrainer(Trainer):
    _rule, _state_count = "momentum", 1

    def __init__(
        self, m: ParameterCollection, learning_rate: float = 0.01, mom: float = 0.9
    ) -> None:
        super().__init__(m, learning_rate, beta1=mom, rate=1)

    def _changing(self, step: int) -> dict[str, float]:
        return {"gain": self._learning_rate}


class AdagradTrainer(Trainer):
    _rule, _state_count = "adagrad", 1

    def __init__(
        self, m: ParameterCollection, learning_rate: float = 0.1, eps: float = 1e-20
    ) -> None:
        super().__init__(m, learning_rate, eps_inside=eps)


class AdadeltaTrainer(Trainer):
    _rule, _state_count = "adadelta", 2

    def __init__(self, m: ParameterCollection, eps: float = 1e-6, rho: float = 0.95) -> None:
        super().__init__(m, 1.0, eps_inside=eps, beta2=rho)

    def _changing(self, step: int) -> dict[str, float]:
        return {"rate": 1}  # DyNet's Adadelta ignores its learning rate.


class RMSPropTrainer(Trainer):
    _rule, _state_count = "rmsprop", 1

    def __init__(
        self,
        m: ParameterCollection,
        learning_rate: float = 0.001,
        eps: float = 1e-8,
        rho: float = 0.9,
    ) -> None:
        super().__init__(m, learning_rate, eps_inside=eps, beta2=rho)


class AdamTrainer(Trainer):
    _rule, _state_count = "adam", 2

    def __init__(
        self,
        m: ParameterCollection,
        alpha: float = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        eps: float = 1e-8,
    ) -> None:
        super().__init__(m, alpha, beta1=beta_1, beta2=beta_2, eps_outside=eps)
        if max(beta_1, beta_2) >= 1:
            raise ValueError(f"[{self.whoami()}] expected betas below 1, got {beta_1} and {beta_2}")

    def _changing(self, step: int) -> dict[str, float]:
        beta1, beta2 = self._fixed["beta1"], self._fixed["beta2"]
        return {"rate": self._learning_rate * math.sqrt(1 - beta2**step) / (1 - beta1**step)}


class AmsgradTrainer(AdamTrainer):
    _rule, _state_count = "amsgrad", 3
