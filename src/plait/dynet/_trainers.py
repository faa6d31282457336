import math

from plait import _core
from plait.dynet._parameters import ParameterCollection
from plait.optim._stepper import Stepper


class AdamTrainer:
    def __init__(
        self,
        m: ParameterCollection,
        alpha: float = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        eps: float = 1e-8,
    ) -> None:
        self.learning_rate = alpha
        self._collection, self._settings = m, (beta_1, beta_2, eps)
        self._max_norm: float | None = 5.0
        self._stepper = Stepper("adam", 2)

    def set_clip_threshold(self, thr: float) -> None:
        self._max_norm = thr if thr > 0 else None

    def update(self) -> None:
        """Step every parameter, used or not, and the rows of tables that were looked up."""
        collection = self._collection
        gradients = collection._pending.take()
        stepped = [*collection._parameters, *(t for t in collection._tables if t in gradients)]
        self._stepper.step(
            gradients, stepped, self._coefficients, self._max_norm, renew_graphs=True
        )

    def _coefficients(self, step: int) -> _core.Coefficients:
        coefficients = _core.Coefficients()
        beta1, beta2, coefficients.eps_outside = self._settings
        coefficients.beta1, coefficients.beta2 = beta1, beta2
        coefficients.rate = self.learning_rate * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        return coefficients
