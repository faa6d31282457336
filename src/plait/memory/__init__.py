"""The pools that every tensor's bytes come from."""

from plait import _base
from plait._core import Block
from plait.memory._pool import Pool, Spill, default_pool
from plait.memory._snapshot import Snapshot, Stats

__all__ = ["Block", "Pool", "Snapshot", "Spill", "Stats", "default_pool"]

_base.publish(globals())
