"""Layers. Each handles one example, and keeps no state between calls."""

from plait import _base
from plait.io import read_vectors
from plait.nn._attention import MultiHeadAttention
from plait.nn._cache import AttentionMemory
from plait.nn._convolution import Conv1d, Conv2d, MaxPool2d
from plait.nn._crf import CRF
from plait.nn._embedding import Embedding
from plait.nn._layers import Bilinear, Dropout, LayerNorm, Linear, RMSNorm, SequenceDropout
from plait.nn._module import Module
from plait.nn._recurrent import GRU, LSTM, GRUCell, LSTMCell
from plait.nn._transformer import TransformerEncoderLayer
from plait.nn._tree_lstm import TreeLSTM

__all__ = [
    "CRF",
    "GRU",
    "LSTM",
    "AttentionMemory",
    "Bilinear",
    "Conv1d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "GRUCell",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "MaxPool2d",
    "Module",
    "MultiHeadAttention",
    "RMSNorm",
    "SequenceDropout",
    "TransformerEncoderLayer",
    "TreeLSTM",
    "read_vectors",
]

_base.publish(globals())
