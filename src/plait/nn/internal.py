"""What the other packages of plait use of this one. None of it is public."""

from plait.nn._module import KeptElsewhere, modules_of

__all__ = ["KeptElsewhere", "modules_of"]
