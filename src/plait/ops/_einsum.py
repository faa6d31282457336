"""Einstein summation, as transposes and matrix products."""

import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from plait._base import describe
from plait.engine import Tensor
from plait.engine.internal import TensorLike, as_tensor, layout

# A letter, or for an axis under an ellipsis, its distance from the ellipsis's end as a digit.
_Label = str
_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_SUBSCRIPTS = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")


_Shape = tuple[int, ...]


class _Factor(NamedTuple):
    """A tensor that can be computed from the operands, and the labels of its axes."""

    compute: Callable[[list[Tensor]], Tensor]
    labels: Sequence[_Label]

    def then(self, step: Callable[[Tensor], Tensor], labels: Sequence[_Label]) -> "_Factor":
        return _Factor(lambda operands: step(self.compute(operands)), labels)


def einsum(subscripts: str, *operands: TensorLike) -> Tensor:
    """NumPy's `einsum`: `"ij,jk->ik"` is a matrix product, and `"ii"` a trace.

    It multiplies the operands two at a time, the pair with the smallest result first.
    """
    tensors = [as_tensor("einsum", x) for x in operands]
    if not isinstance(subscripts, str):
        raise TypeError(f"[einsum] expected a string of subscripts, got {describe(subscripts)}")
    return _plan(subscripts, *[x._shape for x in tensors]).compute(tensors)


@functools.lru_cache(1024)
def _plan(subscripts: str, *shapes: _Shape) -> _Factor:
    """It is kept, since working it out takes longer than a small product."""
    terms, output = _parse(subscripts, shapes)
    lengths = _lengths(terms, shapes)
    factors = [
        _with_distinct_labels(at, shapes[at], term, lengths) for at, term in enumerate(terms)
    ]

    def kept_by(pair: Collection[int]) -> set[_Label]:
        """The labels of two factors that the output, or another factor, still needs."""
        inside = {label for at in pair for label in factors[at].labels}
        others = [factor.labels for at, factor in enumerate(factors) if at not in pair]
        return inside & set(output).union(*others)

    while len(factors) > 1:
        first, second = min(
            itertools.combinations(range(len(factors)), 2),
            key=lambda pair: math.prod(lengths[label] for label in kept_by(pair)),
        )
        kept = kept_by((first, second))
        factors[first] = _multiply(factors[first], factors.pop(second), kept, lengths)
    return _arranged(_summed(factors[0], output), output, lengths)


def _parse(subscripts: str, shapes: Sequence[_Shape]) -> tuple[list[str], str]:
    """The labels of each operand's axes, and of the output's."""
    if not (match := _SUBSCRIPTS.fullmatch(subscripts.replace(" ", ""))):
        raise ValueError(f'[einsum] expected subscripts such as "ij,jk->ik", got {subscripts!r}')
    written, output = match[1].split(","), match[2]
    if len(written) != len(shapes):
        raise ValueError(
            f"[einsum] expected {len(written)} operands for {subscripts!r}, got {len(shapes)}"
        )
    terms = []
    for term, shape in zip(written, shapes, strict=True):
        unnamed = len(shape) - len(term.replace("...", ""))
        terms.append(term.replace("...", "".join(map(str, reversed(range(unnamed))))))
        if len(terms[-1]) != len(shape):
            raise ValueError(f"[einsum] expected axes {term!r}, got shape {shape}")
    every = "".join(terms)
    ellipsis = "".join(sorted(set(filter(str.isdigit, every)), reverse=True))
    if output is None:
        output = "..." + "".join(sorted(c for c in every if c.isalpha() and every.count(c) == 1))
    output = output.replace("...", ellipsis)
    if len(set(output)) < len(output) or not set(output) <= set(every):
        raise ValueError(
            f"[einsum] expected an output of the operands' letters, each once, got {subscripts!r}"
        )
    return terms, output


def _lengths(terms: list[str], shapes: Sequence[_Shape]) -> dict[_Label, int]:
    """Between operands, but not within one, an axis of length 1 stretches."""
    lengths: dict[_Label, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for label, length in zip(term, shape, strict=True):
            known = lengths.get(label, 1)
            stretches = 1 in (known, length) and length == shape[term.index(label)]
            if known != length and not stretches:
                raise ValueError(
                    f"[einsum] expected one length for {label if label.isalpha() else '...'!r}, "
                    f"got shapes {', '.join(map(str, shapes))}"
                )
            lengths[label] = known if length == 1 else length
    return lengths


def _with_distinct_labels(at: int, given: _Shape, term: str, lengths: dict[_Label, int]) -> _Factor:
    """A repeated label walks a diagonal, whose stride is the sum of its axes' strides."""
    strides = dict.fromkeys(term, 0)
    for label, length, stride in zip(term, given, layout.strides_of(given), strict=True):
        strides[label] += stride if length > 1 else 0
    operand = _Factor(operator.itemgetter(at), term)
    is_plain = given == tuple(lengths[label] for label in strides)
    return operand if is_plain else _strided(operand, strides, lengths)


def _strided(factor: _Factor, strides: dict[_Label, int], lengths: dict[_Label, int]) -> _Factor:
    shape, steps = [lengths[label] for label in strides], list(strides.values())
    return factor.then(lambda x: layout.strided(x, 0, shape, steps), list(strides))


def _summed(factor: _Factor, kept: Collection[_Label]) -> _Factor:
    axes = tuple(axis for axis, label in enumerate(factor.labels) if label not in kept)
    labels = [label for label in factor.labels if label in kept]
    return factor.then(lambda x: x.sum(axes), labels) if axes else factor


def _arranged(factor: _Factor, labels: Sequence[_Label], lengths: dict[_Label, int]) -> _Factor:
    if list(labels) == list(factor.labels):
        return factor
    strides = layout.strides_of([lengths[label] for label in factor.labels])
    return _strided(
        factor, {label: strides[factor.labels.index(label)] for label in labels}, lengths
    )


def _multiply(a: _Factor, b: _Factor, kept: set[_Label], lengths: dict[_Label, int]) -> _Factor:
    a, b = _summed(a, kept.union(b.labels)), _summed(b, kept.union(a.labels))
    stack = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def as_matrices(factor: _Factor, *axes: list[_Label]) -> _Factor:
        groups = [stack, *axes] if stack else axes
        factor = _arranged(factor, [label for group in groups for label in group], lengths)
        if all(len(group) == 1 for group in groups):
            return factor
        merged = [math.prod(lengths[label] for label in group) for group in groups]
        return factor.then(lambda x: x.reshape(merged), ())

    left, right = as_matrices(a, rows, inner).compute, as_matrices(b, inner, columns).compute
    labels = stack + rows + columns
    shape = [lengths[label] for label in labels]
    return _Factor(lambda operands: (left(operands) @ right(operands)).reshape(shape), labels)
