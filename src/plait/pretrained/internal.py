"""What the other packages of plait use of this one. None of it is public."""

from plait.pretrained._settings import Settings

__all__ = ["Settings"]
