"""Random draws, keyed by seed, rank, graph, example and draw: no order of work changes them."""

import os
from typing import TYPE_CHECKING

from plait._base import rank, whole_number
from plait._core import KeyStream as KeyStream
from plait._core import example_stream as example_stream

if TYPE_CHECKING:
    from numpy.random import Generator

_MASK = (1 << 64) - 1


class _Streams:
    def __init__(self, seed: int) -> None:
        root = KeyStream(0).child(seed & _MASK)
        self.weights = root.child(0)  # The same on every rank.
        self.graphs, self.eager = (root.child(2 * rank() + number) for number in (1, 2))


_streams = _Streams(int.from_bytes(os.urandom(8)))


def seed(number: int) -> None:
    """Fix the initial weights of layers made from now on, and the draws of new graphs."""
    global _streams
    _streams = _Streams(whole_number("seed", "a seed", number))


def graph_stream(own_seed: int | None) -> KeyStream:
    """A graph with a seed of its own draws as the first graph after `seed(own_seed)` does."""
    return (_streams if own_seed is None else _Streams(own_seed)).graphs.next_child()


def graph_streams() -> KeyStream:
    """The stream whose next child the next graph gets."""
    return _streams.graphs


def eager_stream() -> KeyStream:
    return _streams.eager


def weight_generator() -> "Generator":
    from numpy.random import default_rng

    return default_rng(_streams.weights.next_key())
