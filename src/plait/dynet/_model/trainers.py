"""DyNet's trainers, on the engine's update rules."""

import functools
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from plait import _core
from plait.dynet._expressions.arguments import as_number
from plait.dynet._expressions.graph import frontend
from plait.dynet._expressions.pending import add_pending, pending_gradients
from plait.dynet._model.collection import ParameterCollection, expect_collection
from plait.dynet._model.parameters import ParameterBase
from plait.dynet._model.subclasses import Subclassable
from plait.engine import Gradients, Tensor
from plait.engine.internal import Entry, from_entries
from plait.optim.internal import NonFiniteGradientError, Stepper


class Trainer(Subclassable):
    """The base of the trainers. By itself it is plain gradient descent."""

    _rule = "sgd"
    _may_set_up_twice = True
    # `plait.distribute` sets this.
    _step_in_job: Callable[[Gradients], None] | None = None

    def __init__(self, m: ParameterCollection, learning_rate: float = 0.1, **fixed: float) -> None:
        self._collection = expect_collection(self.whoami(), m)
        self.learning_rate = learning_rate
        self._fixed = {
            name: as_number(self.whoami(), "a setting", value, 0) for name, value in fixed.items()
        }
        self._stepper = Stepper(self._rule)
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
        return self._dynet_name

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
        if self._step_in_job is None:
            return self._step(None, 1.0)
        with self._stepper.lock:
            steps = self._stepper.steps
            taken = pending_gradients(self._collection._members(), take=True)
            try:
                self._step_in_job(from_entries(taken))
            except NonFiniteGradientError:  # They are dropped, so that training can go on.
                raise
            except BaseException:
                if self._stepper.steps == steps:  # The next call can still take this step.
                    add_pending(taken)
                raise

    @functools.cached_property
    def _coefficients(self) -> _core.Coefficients:
        coefficients = _core.Coefficients()
        for name, value in self._fixed.items():
            setattr(coefficients, name, value)
        return coefficients

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_coefficients"}

    def _step_alone(self, gradients: Gradients) -> None:
        self._step(gradients._entries, gradients._scale)

    def _step(self, entries: dict[Any, Entry] | None, scale: float) -> None:
        """With these gradients, or else with the pending ones."""
        collection, stepper = self._collection, self._stepper
        with stepper.lock:
            not_finite = _core.trainer_update(
                frontend,
                Tensor,
                self,
                stepper,
                self._rule,
                self._coefficients,
                self._rate(),
                scale,
                collection._parameters,
                collection._tables,
                self._max_norm,
                self._sparse,
                collection._weight_decay,
                entries,
            )
        if not_finite is not None:
            _refuse_gradient(not_finite)

    def _rate(self) -> float:
        return self._learning_rate


def _refuse_gradient(parameter: ParameterBase) -> NoReturn:
    raise NonFiniteGradientError(
        f"[update] expected finite gradients, got NaN or infinity for {parameter.name()}, of shape "
        f"{parameter.shape()}; no weight has changed"
    )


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

    def _step(self, entries: dict[Any, Entry] | None, scale: float) -> None:
        (lowest, highest, step_size, gamma), done = self._cycle, self._stepper.steps
        super()._step(entries, scale)
        height = 1 - abs(done / step_size % 2 - 1)
        self._learning_rate = float(lowest + (highest - lowest) * height * gamma**done)


class MomentumSGDTrainer(Trainer):
    _rule = "momentum"

    def __init__(
        self, m: ParameterCollection, learning_rate: float = 0.01, mom: float = 0.9
    ) -> None:
        # The learning rate scales each gradient as it enters the velocity, and not the step.
        super().__init__(m, learning_rate, beta1=mom, rate=1)


class AdagradTrainer(Trainer):
    _rule = "adagrad"

    def __init__(
        self, m: ParameterCollection, learning_rate: float = 0.1, eps: float = 1e-20
    ) -> None:
        super().__init__(m, learning_rate, eps_inside=eps)


class AdadeltaTrainer(Trainer):
    _rule = "adadelta"

    def __init__(self, m: ParameterCollection, eps: float = 1e-6, rho: float = 0.95) -> None:
        super().__init__(m, 1.0, eps_inside=eps, beta2=rho)

    def _rate(self) -> float:
        return 1  # DyNet's Adadelta ignores its learning rate.


class RMSPropTrainer(Trainer):
    _rule = "rmsprop"

    def __init__(
        self,
        m: ParameterCollection,
        learning_rate: float = 0.001,
        eps: float = 1e-8,
        rho: float = 0.9,
    ) -> None:
        super().__init__(m, learning_rate, eps_inside=eps, beta2=rho)


class AdamTrainer(Trainer):
    _rule = "adam"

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

    def _rate(self) -> float:
        """As in DyNet, all parameters go by the trainer's count of steps."""
        beta1, beta2, step = self._fixed["beta1"], self._fixed["beta2"], self._stepper.steps + 1
        return self._learning_rate * math.sqrt(1 - beta2**step) / (1 - beta1**step)


class AmsgradTrainer(AdamTrainer):
    _rule = "amsgrad"
