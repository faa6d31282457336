"""What the other packages of plait use of this one. None of it is public."""

from plait.optim._optimizer import _distinct as distinct
from plait.optim._stepper import NonFiniteGradientError, Stepper

__all__ = ["NonFiniteGradientError", "Stepper", "distinct"]
