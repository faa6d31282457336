"""What the other packages of plait use of this one. None of it is public."""

from plait.nn._module import KeptElsewhere, modules_of
from plait.nn._module import _walk as walk

__all__ = ["KeptElsewhere", "modules_of", "walk"]
