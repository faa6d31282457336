"""Einstein summation, as transposes and matrix products."""

import itertools
import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from plait._base import describe
from plait.engine import Tensor
from plait.engine.internal import TensorLike, as_tensor, layout

# A letter, or for an axis under an ellipsis, its distance from the ellipsis's end as a digit.
_Label = str
_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_SUBSCRIPTS = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")


class _Factor(NamedTuple):
    tensor: Tensor
    labels: Sequence[_Label]


def einsum(subscripts: str, *operands: TensorLike) -> Tensor:
    """NumPy's `einsum`: `"ij,jk->ik"` is a matrix product, and `"ii"` a trace.

    It multiplies the operands two at a time, the pair with the smallest result first.
    """
    tensors = [as_tensor("einsum", x) for x in operands]
    terms, output = _parse(subscripts, tensors)
    lengths = _lengths(terms, tensors)
    factors = [_with_distinct_labels(*pair, lengths) for pair in zip(tensors, terms, strict=True)]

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
    return _arranged(_summed(factors[0], output), output)


def _parse(subscripts: str, tensors: list[Tensor]) -> tuple[list[str], str]:
    """The labels of each operand's axes, and of the output's."""
    if not isinstance(subscripts, str):
        raise TypeError(f"[einsum] expected a string of subscripts, got {describe(subscripts)}")
    if not (match := _SUBSCRIPTS.fullmatch(subscripts.replace(" ", ""))):
        raise ValueError(f'[einsum] expected subscripts such as "ij,jk->ik", got {subscripts!r}')
    written, output = match[1].split(","), match[2]
    if len(written) != len(tensors):
        raise ValueError(
            f"[einsum] expected {len(written)} operands for {subscripts!r}, got {len(tensors)}"
        )
    terms = []
    for term, x in zip(written, tensors, strict=True):
        unnamed = x.ndim - len(term.replace("...", ""))
        terms.append(term.replace("...", "".join(map(str, reversed(range(unnamed))))))
        if len(terms[-1]) != x.ndim:
            raise ValueError(f"[einsum] expected axes {term!r}, got shape {x.shape}")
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


def _lengths(terms: list[str], tensors: list[Tensor]) -> dict[_Label, int]:
    """Between operands, but not within one, an axis of length 1 stretches."""
    lengths: dict[_Label, int] = {}
    for term, x in zip(terms, tensors, strict=True):
        for label, length in zip(term, x.shape, strict=True):
            known = lengths.get(label, 1)
            stretches = 1 in (known, length) and length == x.shape[term.index(label)]
            if known != length and not stretches:
                raise ValueError(
                    f"[einsum] expected one length for {label if label.isalpha() else '...'!r}, "
                    f"got shapes {', '.join(str(x.shape) for x in tensors)}"
                )
            lengths[label] = known if length == 1 else length
    return lengths


def _with_distinct_labels(x: Tensor, term: str, lengths: dict[_Label, int]) -> _Factor:
    """A repeated label walks a diagonal, whose stride is the sum of its axes' strides."""
    strides = dict.fromkeys(term, 0)
    for label, length, stride in zip(term, x.shape, layout.strides_of(x.shape), strict=True):
        strides[label] += stride if length > 1 else 0
    shape = tuple(lengths[label] for label in strides)
    return _Factor(
        x if shape == x.shape else layout.strided(x, 0, shape, [*strides.values()]), [*strides]
    )


def _summed(factor: _Factor, kept: Collection[_Label]) -> _Factor:
    axes = tuple(axis for axis, label in enumerate(factor.labels) if label not in kept)
    return _Factor(factor.tensor.sum(axes), [label for label in factor.labels if label in kept])


def _arranged(factor: _Factor, labels: Sequence[_Label]) -> Tensor:
    order = [factor.labels.index(label) for label in labels]
    return factor.tensor if order == sorted(order) else factor.tensor.transpose(order)


def _multiply(a: _Factor, b: _Factor, kept: set[_Label], lengths: dict[_Label, int]) -> _Factor:
    a, b = _summed(a, kept.union(b.labels)), _summed(b, kept.union(a.labels))
    stack = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def as_matrices(factor: _Factor, *axes: list[_Label]) -> Tensor:
        groups = [stack, *axes] if stack else axes
        x = _arranged(factor, [label for group in groups for label in group])
        shape = tuple(math.prod(lengths[label] for label in group) for group in groups)
        return x if shape == x.shape else x.reshape(shape)

    labels = stack + rows + columns
    product = as_matrices(a, rows, inner) @ as_matrices(b, inner, columns)
    return _Factor(product.reshape([lengths[label] for label in labels]), labels)
