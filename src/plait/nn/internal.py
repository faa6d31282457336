"""What the other packages of plait use of this one. None of it is public."""

from plait.engine.internal import unwrapped
from plait.nn._cache import Pass, Store, attend_in
from plait.nn._cache_sources import Sources, sources_of
from plait.nn._initial import Unfilled, constant, shapes_only
from plait.nn._low_rank import AdaptedLinear, Adapter
from plait.nn._members.walk import walk
from plait.nn._module import modules_of
from plait.nn._transformer import with_residual
from plait.saving.internal import KeptElsewhere

__all__ = [
    "AdaptedLinear",
    "Adapter",
    "KeptElsewhere",
    "Pass",
    "Sources",
    "Store",
    "Unfilled",
    "attend_in",
    "constant",
    "modules_of",
    "shapes_only",
    "sources_of",
    "unwrapped",
    "walk",
    "with_residual",
]
