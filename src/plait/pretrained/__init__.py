"""Pretrained text encoders: BERT, DistilBERT, RoBERTa and XLM-R. It needs `plait[pretrained]`."""

from plait import _base
from plait.pretrained._encoder import Encoder
from plait.pretrained._loading import load

__all__ = ["Encoder", "load"]

_base.publish(globals())
