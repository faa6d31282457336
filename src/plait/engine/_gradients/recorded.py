"""The gradients that `create_graph=True` gives."""

import functools
import numbers
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from plait import _core
from plait.engine._gradients.step import add_n, filled
from plait.engine._gradients.values import Entry, Gradients, from_entries
from plait.engine._gradients.walk import Walk
from plait.engine._graph import Graph
from plait.engine._parameter import Parameter
from plait.engine._tensor import Tensor


class RecordedPass:
    """The gradients of some outputs, as tensors of their graph.

    A graph computes all that it records. So the parameters' gradients are recorded only when one is
    asked for, since a force field, say, wants none of them.

    Args:
        as_numbers: Runs the usual backward pass from the same outputs.
    """

    def __init__(
        self,
        name: str,
        outputs: list[Tensor],
        cotangents: list[Tensor | None],
        targets: list[Tensor],
        as_numbers: Callable[[], Gradients],
    ) -> None:
        self._name, self._outputs, self._cotangents = name, outputs, cotangents
        self.as_numbers = as_numbers
        reader = self._read(targets)
        self.graph: Graph = outputs[0]._graph
        with self.graph:
            gradients = self._walk(reader).of_targets() if targets else []
        self._of_targets = dict(zip(targets, gradients, strict=True))
        self._of_parameters: dict[Any, Tensor] | None = None

    def __contains__(self, key: Any) -> bool:
        return key in self._holding(key)

    def __getitem__(self, key: Tensor) -> Tensor:
        return self._holding(key)[key]

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self._parameters())

    def _holding(self, key: object) -> dict[Any, Tensor]:
        return self._parameters() if getattr(key, "_is_parameter", False) else self._of_targets

    def _parameters(self) -> dict[Any, Tensor]:
        if self._of_parameters is None:
            with self.graph:
                self._of_parameters = self._walk(self._read([])).of_parameters()
        return self._of_parameters

    def _read(self, targets: list[Tensor]) -> "_core.TapeReader[Tensor]":
        return _core.read_tape(Tensor, self._name, self._outputs, self._cotangents, targets)

    def _walk(self, reader: "_core.TapeReader[Tensor]") -> Walk:
        # A cotangent may reach the end as it is, and a gradient must be a tensor of its own.
        seeds = [
            (output, filled(output.shape, 1.0) if cotangent is None else cotangent * 1.0)
            for output, cotangent in zip(self._outputs, self._cotangents, strict=True)
        ]
        walk = Walk(self._name, reader)
        walk.run(seeds)
        return walk


class RecordedGradients(Gradients):
    """A sum of passes and of other gradients, each times a factor.

    Indexing it gives tensors that have gradients of their own. What needs only their numbers, as an
    optimizer and `norm` do, gets them from the usual backward pass.
    """

    def __init__(self, terms: Sequence[tuple[RecordedPass | Gradients, float]]) -> None:
        self._terms = terms

    def __getitem__(self, key: Tensor) -> Tensor:
        terms = [(term[key], factor) for term, factor in self._terms if key in term]
        if not terms:
            return Gradients()[key]
        return add_n([value if factor == 1 else value * factor for value, factor in terms])

    def __contains__(self, key: object) -> bool:
        return any(key in term for term, _ in self._terms)

    def __iter__(self) -> Iterator[Parameter]:
        return iter(dict.fromkeys(parameter for term, _ in self._terms for parameter in term))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __add__(self, other: Gradients) -> Gradients:
        if not isinstance(other, Gradients):
            return NotImplemented
        terms = other._terms if isinstance(other, RecordedGradients) else [(other, 1.0)]
        return RecordedGradients([*self._terms, *terms])

    def __radd__(self, other: Any) -> Gradients:
        return self + other if isinstance(other, Gradients) else super().__radd__(other)

    def __mul__(self, factor: float) -> Gradients:
        if not isinstance(factor, numbers.Real):
            return NotImplemented
        return RecordedGradients([(term, own * float(factor)) for term, own in self._terms])

    __rmul__ = __mul__

    def __reduce__(self) -> tuple[Any, ...]:
        return Gradients, (), from_entries(self._entries, scale=self._scale).__getstate__()

    @functools.cached_property
    def _numbers(self) -> Gradients:
        terms = [
            (term.as_numbers() if isinstance(term, RecordedPass) else term) * factor
            for term, factor in self._terms
        ]
        return functools.reduce(operator.add, terms)

    @property
    def _entries(self) -> dict[Any, Entry]:  # type: ignore[override]
        return self._numbers._entries

    @property
    def _scale(self) -> float:  # type: ignore[override]
        return self._numbers._scale

    @property
    def _graphs(self) -> list[weakref.ref[Graph]]:  # type: ignore[override]
        return self._numbers._graphs
