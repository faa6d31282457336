"""Random draws, keyed by seed, rank, graph, example and draw: no order of work changes them."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from plait._base import Array, rank, whole_number
from plait._core import KeyStream as KeyStream
from plait._core import example_stream as example_stream

if TYPE_CHECKING:
    from numpy.random import Generator

_MASK = (1 << 64) - 1


class _Streams:
    def __init__(self, seed: int) -> None:
        self.seed = seed & _MASK
        root = KeyStream(0).child(self.seed)
        self.weights = root.child(0)  # The same on every rank.
        self.graphs, self.eager = (root.child(2 * rank() + number) for number in (1, 2))

    def all(self) -> tuple[KeyStream, ...]:
        return self.weights, self.graphs, self.eager


_streams = _Streams(int.from_bytes(os.urandom(8)))


def seed(number: int) -> None:
    """Fix the initial weights of layers made from now on, and the draws of new graphs."""
    global _streams
    _streams = _Streams(whole_number("seed", "a seed", number))


class RandomState:
    """Stands for the state of plait's random draws, as an entry of a checkpoint.

    Once it is loaded, new graphs and layers draw what they would have drawn after it was saved. In
    a job, each rank still has draws of its own. They are those of an unbroken run if it had made as
    many graphs as the rank that saved.
    """

    def state_dict(self) -> dict[str, Array]:
        """The seed, and how many keys each of its streams has given."""
        streams = _streams
        counts = [stream.taken for stream in streams.all()]
        return {"seed": np.array(streams.seed, np.uint64), "counts": np.array(counts, np.int64)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` gave."""
        global _streams
        streams = _Streams(int(state["seed"]))
        for stream, count in zip(streams.all(), state["counts"], strict=True):
            stream.taken = whole_number("load", "a count of draws", count, least=0)
        _streams = streams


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
