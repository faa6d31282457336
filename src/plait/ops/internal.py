"""What the other packages of plait use of this one. None of it is public."""

from plait.ops._attention import as_bias, attend, rotate, turns_at
from plait.ops._custom import CustomOperation

__all__ = ["CustomOperation", "as_bias", "attend", "rotate", "turns_at"]
