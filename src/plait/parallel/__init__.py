"""Batching code that reads values as it goes. `plait` exports `map`."""

from plait import _base
from plait.parallel._map import map

__all__ = ["map"]

_base.publish(globals(), "plait")
