"""Optimizers. Each takes `Gradients`, and changes all of its parameters in one step."""

from plait.optim._optimizer import Optimizer
from plait.optim._rules import SGD, Adagrad, Adam, AdamW, RMSProp

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSProp"]
