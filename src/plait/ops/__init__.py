"""The operations, one family a file. `plait` exports these names."""

from plait.ops._activations import elu, gelu, leaky_relu, log_sigmoid, relu, sigmoid, silu, softplus, tanh
from plait.ops._arithmetic import abs, add_n, clip, cos, erf, exp, floor, log, matmul, maximum, minimum, sin, sqrt, square, stop_gradient, where
from plait.ops._custom import custom_op
from plait.ops._random import dropout, uniform
from plait.ops._reductions import argmax, argmin, max, mean, min, sum
from plait.ops._shapes import broadcast_to, concat, ones, reshape, split, stack, take, transpose, zeros
from plait.ops._softmax import cross_entropy, log_softmax, logsumexp, softmax

__all__ = ['abs', 'add_n', 'argmax', 'argmin', 'broadcast_to', 'clip', 'concat', 'cos', 'cross_entropy', 'custom_op', 'dropout', 'elu', 'erf', 'exp', 'floor', 'gelu', 'leaky_relu', 'log', 'log_sigmoid', 'log_softmax', 'logsumexp', 'matmul', 'max', 'maximum', 'mean', 'min', 'minimum', 'ones', 'relu', 'reshape', 'sigmoid', 'silu', 'sin', 'softmax', 'softplus', 'split', 'sqrt', 'square', 'stack', 'stop_gradient', 'sum', 'take', 'tanh', 'transpose', 'uniform', 'where', 'zeros']
