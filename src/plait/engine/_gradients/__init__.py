"""Gradients. `backward.py` starts the core's pass, or for `create_graph` the one in `walk.py`."""

from plait.engine._gradients.backward import grad, gradients_of, vjp
from plait.engine._gradients.recomputing import recompute
from plait.engine._gradients.values import Entry, Gradients, dense, from_entries

__all__ = [
    "Entry",
    "Gradients",
    "dense",
    "from_entries",
    "grad",
    "gradients_of",
    "recompute",
    "vjp",
]
