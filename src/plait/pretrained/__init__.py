"""Pretrained text encoders and language models. It needs `plait[pretrained]`."""

from plait import _base
from plait.pretrained._decoder import Decoder
from plait.pretrained._encoder import Encoder
from plait.pretrained._heads import Entity
from plait.pretrained._loading import load
from plait.pretrained._sampling import sample
from plait.pretrained._saving import save

__all__ = ["Decoder", "Encoder", "Entity", "load", "sample", "save"]

_base.publish(globals())
