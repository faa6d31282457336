"""What the other packages of plait use of this one. None of it is public."""

from plait.parallel._serving import streams_are_waiting

__all__ = ["streams_are_waiting"]
