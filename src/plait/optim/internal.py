"""What the other packages of plait use of this one. None of it is public."""

from plait.optim._groups import distinct
from plait.optim._stepper import NonFiniteGradientError, Stepper
from plait.optim._update_rules import update_rule

__all__ = ["NonFiniteGradientError", "Stepper", "distinct", "update_rule"]
