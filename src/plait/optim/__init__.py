"""Optimizers, which change all of their parameters in one step, and learning-rate schedules."""

from plait.optim._optimizer import Optimizer
from plait.optim._plateau import ReduceOnPlateau
from plait.optim._rules import SGD, Adagrad, Adam, AdamW, RMSProp
from plait.optim._schedules import (
    CosineDecay,
    ExponentialDecay,
    InverseSqrtDecay,
    LinearDecay,
    Schedule,
    StepDecay,
)

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "CosineDecay",
    "ExponentialDecay",
    "InverseSqrtDecay",
    "LinearDecay",
    "Optimizer",
    "RMSProp",
    "ReduceOnPlateau",
    "Schedule",
    "StepDecay",
]
