"""Models with low-rank adapters. `plait` exports these names."""

from plait import _base
from plait.adapters._adapt import adapt
from plait.adapters._merge import merge_adapters

__all__ = ["adapt", "merge_adapters"]

_base.publish(globals(), "plait")
