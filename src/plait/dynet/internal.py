"""What the other packages of plait use of this one. None of it is public."""

from plait.dynet._conversion import safetensors_to_text, text_to_safetensors
from plait.dynet._settings import init_on_import

__all__ = ["init_on_import", "safetensors_to_text", "text_to_safetensors"]
