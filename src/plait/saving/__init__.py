"""Saving and loading. `plait` exports these names. Start reading at `_files.py`."""

from plait import _base
from plait.saving._files import load, save
from plait.saving._loading import LoadReport

__all__ = ["LoadReport", "load", "save"]

_base.publish(globals(), "plait")
