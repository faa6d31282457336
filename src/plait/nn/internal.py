"""What the other packages of plait use of this one. None of it is public."""

from plait.nn._cache import Form, Pass, Store, attend_in, refusing_gradients
from plait.nn._cache_sources import sources_of
from plait.nn._members.walk import unwrapped, walk
from plait.nn._module import modules_of
from plait.saving.internal import KeptElsewhere

__all__ = [
    "Form",
    "KeptElsewhere",
    "Pass",
    "Store",
    "attend_in",
    "modules_of",
    "refusing_gradients",
    "sources_of",
    "unwrapped",
    "walk",
]
