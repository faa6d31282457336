"""Batching code that reads values as it goes, over a list, a stream or a server's requests."""

from plait import _base
from plait.parallel._batcher import Batcher
from plait.parallel._map import imap, map
from plait.parallel._stats import BatcherStats

__all__ = ["Batcher", "BatcherStats", "imap", "map"]

_base.publish(globals(), "plait")
