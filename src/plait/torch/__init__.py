"""A bridge to PyTorch: gradients in both directions, and the weights of its layers."""

from plait import _base
from plait.torch._bridge import from_torch, grad, wrap
from plait.torch._state import load_state

__all__ = ["from_torch", "grad", "load_state", "wrap"]

_base.publish(globals())
