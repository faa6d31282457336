"""Layers. Each handles one example, and keeps no state between calls."""

from plait.nn._layers import Dropout, Embedding, LayerNorm, Linear
from plait.nn._module import Module
from plait.nn._recurrent import GRU, LSTM, GRUCell, LSTMCell
from plait.nn._tree_lstm import TreeLSTM

__all__ = [
    "GRU",
    "LSTM",
    "Dropout",
    "Embedding",
    "GRUCell",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "Module",
    "TreeLSTM",
]
