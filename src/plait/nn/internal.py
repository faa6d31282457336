"""What the other packages of plait use of this one. None of it is public."""

from plait.nn._module import modules_of
from plait.nn._walk import unwrapped, walk
from plait.saving.internal import KeptElsewhere

__all__ = ["KeptElsewhere", "modules_of", "unwrapped", "walk"]
