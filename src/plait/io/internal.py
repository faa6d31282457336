"""What the other packages of plait use of this one. None of it is public."""

from plait.io._arrays import ArrayFile, open_arrays, write_in_pieces
from plait.io._atomic import replacing

__all__ = ["ArrayFile", "open_arrays", "replacing", "write_in_pieces"]
