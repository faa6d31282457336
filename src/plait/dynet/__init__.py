"""DyNet's API on plait's engine: `import plait.dynet as dy`."""

from plait.dynet._expression import Expression
from plait.dynet._graph import renew_cg
from plait.dynet._operations import (
    affine_transform,
    cmult,
    concatenate,
    esum,
    logistic,
    pickneglogsoftmax,
    softmax,
    sum_elems,
    tanh,
)
from plait.dynet._parameters import LookupParameters, ParameterCollection, Parameters
from plait.dynet._rnn import LSTMBuilder, RNNState, VanillaLSTMBuilder
from plait.dynet._trainers import AdamTrainer

__all__ = [
    "AdamTrainer",
    "Expression",
    "LSTMBuilder",
    "LookupParameters",
    "ParameterCollection",
    "Parameters",
    "RNNState",
    "VanillaLSTMBuilder",
    "affine_transform",
    "cmult",
    "concatenate",
    "esum",
    "logistic",
    "pickneglogsoftmax",
    "renew_cg",
    "softmax",
    "sum_elems",
    "tanh",
]
