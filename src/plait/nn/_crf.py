"""A linear-chain CRF.

It works position by position, so that sequences of different lengths batch together.
"""

import itertools
import math
from collections.abc import Callable, Iterable

import numpy as np

from plait import ops
from plait._base import describe, whole_number
from plait.engine import Parameter, Tensor, tensor
from plait.engine.internal import TensorLike, operation
from plait.nn import _initial
from plait.nn._module import Module
from plait.nn._sequences import as_vectors, graph_of

# These reduce the last axis.
_logsumexp = operation("logsumexp")
_max, _argmax = operation("max", axis=-1), operation("argmax", axis=-1)
_last_tag = operation("decode", axis=-1)  # An argmax that fails if no total is finite.

# Totals grow along a sequence and lose digits, so every so many positions their maximum is removed.
_RESCALE_EVERY = 8


class CRF(Module):
    """A linear-chain conditional random field (Lafferty, McCallum and Pereira, 2001).

    Its methods take a vector of scores for each position, as a list or as the rows of a matrix. A
    score of minus infinity rules that tag out there. A path of tags scores the sum of its tags'
    scores, `start[first]`, each `transitions[previous, following]`, and `end[last]`.

    Args:
        tags: How many tags there are.
        allowed: `allowed(previous, following)` says whether one tag may follow another, with
            `None` for what lies before the first and after the last. By default any may.
    """

    def __init__(
        self, tags: int, allowed: Callable[[int | None, int | None], bool] | None = None
    ) -> None:
        (tags,) = _initial.sizes(self, tags=tags)
        if allowed is not None and not callable(allowed):
            raise TypeError(f"[CRF] expected a function of two tags, got {describe(allowed)}")
        self.transitions = Parameter(ops.zeros((tags, tags)))
        self.start, self.end = _initial.constant(tags), _initial.constant(tags)
        self._forbidden: frozenset[tuple[int | None, int | None]] = frozenset()
        self._penalties: list[Tensor] = []
        if allowed is not None:
            pairs = itertools.product([*range(tags), None], [*range(tags), None])
            self._forbidden = frozenset(
                pair for pair in pairs if pair != (None, None) and not allowed(*pair)
            )
            table = np.zeros((tags + 1, tags + 1))
            for pair in self._forbidden:
                table[tuple(tags if tag is None else tag for tag in pair)] = -np.inf
            self._penalties = [tensor(p) for p in (table[-1, :-1], table[:-1, :-1], table[:-1, -1])]

    def loss(self, scores: Iterable[TensorLike], tags: Iterable[int]) -> Tensor:
        """The negative log-probability of the path `tags`. It is infinite if that is ruled out."""
        vectors, count = self._vectors(scores), self.start.size
        path = self._path(tags, len(vectors))
        with graph_of(vectors):
            # The path's own scores are subtracted at each position. Subtracting their sum at the
            # end would leave a small loss as the difference of two large numbers.
            picked = [vector[tag] for vector, tag in zip(vectors, path, strict=True)]
            vectors = [vector - score for vector, score in zip(vectors, picked, strict=True)]
            vectors, transitions = self._with_ends(vectors)
            flat = transitions.reshape(-1)
            own = [self.start[path[0]], *(flat[a * count + b] for a, b in itertools.pairwise(path))]
            own[-1] += self.end[path[-1]]
            relative = [vector - score for vector, score in zip(vectors, own, strict=True)]
            totals, removed = _totals(relative, transitions.T)
            loss = ops.add_n([*removed, _logsumexp(totals[-1])])
            return ops.where(ops.add_n(picked) == -math.inf, math.inf, loss)

    def decode(self, scores: Iterable[TensorLike]) -> Tensor:
        """The best path, by Viterbi's algorithm, as an int64 tensor.

        It computes nothing until the result is read, so many calls batch together. If every path is
        ruled out, or a score is NaN, the read raises `ValueError`.
        """
        vectors = self._vectors(scores)
        with graph_of(vectors):
            (best, *rest), transitions = self._with_ends([v - _max(v) for v in vectors])
            incoming, backpointers = transitions.T, []
            for position, vector in enumerate(rest, 1):
                if position % _RESCALE_EVERY == 0:
                    best -= _max(best)
                candidates = best + incoming
                backpointers.append(_argmax(candidates))
                best = _max(candidates) + vector
            path = [_last_tag(best)]
            for previous in reversed(backpointers):
                path.append(previous[path[-1]])
            return ops.stack(path[::-1])

    def marginals(self, scores: Iterable[TensorLike]) -> list[Tensor]:
        """The probability of each tag at each position, over all paths."""
        vectors = self._vectors(scores)
        with graph_of(vectors):
            # `log_softmax` removes any common offset, which would cost the totals their digits.
            vectors, transitions = self._with_ends([ops.log_softmax(v) for v in vectors])
            forward = _totals(vectors, transitions.T)[0]
            backward = _totals(vectors[:0:-1], transitions)[0][::-1]
            joint = [
                before + _logsumexp(after + transitions)
                for before, after in zip(forward[:-1], backward, strict=True)
            ]
            return [ops.softmax(total) for total in [*joint, forward[-1]]]

    def _vectors(self, scores: Iterable[TensorLike]) -> list[Tensor]:
        vectors = as_vectors("CRF", scores, self.start.size)
        if not vectors:
            raise ValueError("[CRF] expected scores for at least one position, got none")
        return vectors

    def _with_ends(self, vectors: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        """The scores with `start` and `end` added, and the transitions. Forbidden ones are -inf."""
        weights: list[Tensor] = [self.start, self.transitions, self.end]
        if self._forbidden:
            weights = [w + penalty for w, penalty in zip(weights, self._penalties, strict=True)]
        start, transitions, end = weights
        vectors = [vectors[0] + start, *vectors[1:]]
        return [*vectors[:-1], vectors[-1] + end], transitions

    def _path(self, tags: Iterable[int], length: int) -> list[int]:
        if not isinstance(tags, Iterable):
            raise TypeError(f"[CRF] expected a list of tags, got {describe(tags)}")
        path, count = [whole_number("CRF", "a tag", tag) for tag in tags], self.start.size
        if len(path) != length:
            raise ValueError(f"[CRF] expected {length} tags, one a position, got {len(path)}")
        for position, tag in enumerate(path):
            if not 0 <= tag < count:
                raise IndexError(
                    f"[CRF] expected a tag from 0 to {count - 1}, got {tag} at position {position}"
                )
        for position, pair in enumerate(itertools.pairwise([None, *path, None])):
            if pair in self._forbidden:
                raise ValueError(
                    f"[CRF] expected tags that are allowed, but allowed{pair} is false, "
                    f"at position {position}"
                )
        return path


def _totals(vectors: list[Tensor], incoming: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """For each position and tag, the log of the summed weights of all paths that end there.

    The second list has the numbers that were subtracted on the way, to keep the totals small.
    """
    totals, removed = vectors[:1], []
    for position, vector in enumerate(vectors[1:], 1):
        previous = totals[-1]
        if position % _RESCALE_EVERY == 0:
            removed.append(ops.stop_gradient(_max(previous)))
            previous -= removed[-1]
        totals.append(_logsumexp(previous + incoming) + vector)
    return totals, removed
