"""Batching code that reads values as it goes. `plait` exports `map`."""

from plait.parallel._map import map

__all__ = ["map"]
