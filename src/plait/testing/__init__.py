"""Checking models and custom operations."""

from plait import _base
from plait.testing._array_executor import ArrayExecutor
from plait.testing._gradients import check_gradients

__all__ = ["ArrayExecutor", "check_gradients"]

_base.publish(globals())
