"""What the other packages of plait use of this one. None of it is public."""

from plait.nn._initial import Unfilled, constant, shapes_only
from plait.nn._members.walk import unwrapped, walk
from plait.nn._module import modules_of
from plait.saving.internal import KeptElsewhere

__all__ = [
    "KeptElsewhere",
    "Unfilled",
    "constant",
    "modules_of",
    "shapes_only",
    "unwrapped",
    "walk",
]
