"""What the other packages of plait use of this one. None of it is public."""

from plait.memory._pool import pool_of
from plait.memory._snapshot import Chunk

__all__ = ["Chunk", "pool_of"]
