"""Copies of models with narrow weights. `plait` exports these names."""

from plait import _base
from plait.quantization._quantize import quantize

__all__ = ["quantize"]

_base.publish(globals(), "plait")
