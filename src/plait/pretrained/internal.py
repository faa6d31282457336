"""What the other packages of plait use of this one. None of it is public."""

from plait.pretrained._loading import load_encoder

__all__ = ["load_encoder"]
