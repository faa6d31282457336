"""What the other packages of plait use of this one. None of it is public."""

from plait.dynet._conversion import safetensors_to_text, text_to_safetensors
from plait.dynet._expressions.graph import release_weights

__all__ = ["release_weights", "safetensors_to_text", "text_to_safetensors"]
