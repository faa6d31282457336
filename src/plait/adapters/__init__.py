"""Models with low-rank adapters. `plait` exports these names."""

from plait import _base
from plait.adapters._adapt import adapt, merge_adapters
from plait.adapters._peft import load_adapters, save_adapters

__all__ = ["adapt", "load_adapters", "merge_adapters", "save_adapters"]

_base.publish(globals(), "plait")
