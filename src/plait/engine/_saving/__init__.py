"""Saving and loading. Start at `files`, which the other modules serve."""

from plait.engine._saving.files import load, save
from plait.engine._saving.loading import LoadReport

__all__ = ["LoadReport", "load", "save"]
