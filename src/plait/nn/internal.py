"""What the other packages of plait use of this one. None of it is public."""

from plait.nn._module import KeptElsewhere

__all__ = ["KeptElsewhere"]
