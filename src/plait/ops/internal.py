"""What the other packages of plait use of this one. None of it is public."""

from plait.ops._custom import CustomOperation

__all__ = ["CustomOperation"]
