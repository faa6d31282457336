"""Optimizers, which change all of their parameters in one step, and learning-rate schedules."""

from plait import _base
from plait.optim._algorithms import SGD, Adagrad, Adam, AdamW, RMSProp
from plait.optim._groups import ParameterGroup
from plait.optim._optimizer import Optimizer
from plait.optim._plateau import ReduceOnPlateau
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
    "ParameterGroup",
    "RMSProp",
    "ReduceOnPlateau",
    "Schedule",
    "StepDecay",
]

_base.publish(globals())
