"""`Gradients`, the value that a backward pass gives."""

import math
import numbers
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from plait import _core
from plait._base import Array, as_array, describe, real_number
from plait.engine._graph import Graph
from plait.engine._parameter import Parameter
from plait.engine._tensor import Tensor, TensorLike, tensor


class Entry(NamedTuple):
    """One parameter's gradient, before scaling: whole, or the rows listed in ascending order."""

    rows: Tensor | None
    values: Tensor
    sum_squares: float

    @classmethod
    def of(cls, rows: Array | None, values: Array) -> "Entry":
        stored = tensor(values, np.float32)
        return cls(None if rows is None else tensor(rows), stored, _core.sum_squares(stored))


class _EntrySum(_core.GradientSum):
    """An `Entry` that is the sum of others, each times a factor. It is added up when it is read."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Entry, (self.rows, self.values, self.sum_squares)


class Gradients:
    """The gradients of some parameters: a value, owned by the caller, that never changes.

    `gradients[parameter]` is a constant of the parameter's shape, and zero if the loss did not
    depend on it. So is `gradients[tensor]`, for a tensor that was given as `wrt`. Gradients add to
    each other, and multiply and divide by numbers.

    With `create_graph=True`, indexing gives tensors of the graph in place of constants. Those of
    parameters are recorded when you first ask for one, which must be before the graph's step, and a
    table's is dense. Sums and multiples stay in the graph, but `norm` and `rows` give plain
    numbers, so `clip` scales by a constant.
    """

    __array_ufunc__ = None  # So that a NumPy number times these comes here.
    # Those of the tensors given as `wrt`. No optimizer and no norm looks at them.
    _of_tensors: Mapping[Tensor, Tensor] = types.MappingProxyType({})

    def __init__(self, values: Mapping[Parameter, TensorLike] | None = None) -> None:
        self._entries: dict[Any, Entry] = {}
        self._scale = 1.0  # Applied when they are read, or by the optimizer's kernel.
        self._graphs: list[weakref.ref[Graph]] = []
        if values is not None and not isinstance(values, Mapping):
            raise TypeError(f"[Gradients] expected a dict by parameter, got {describe(values)}")
        for parameter, value in (values or {}).items():
            array, shape = as_array("Gradients", value), _checked(parameter)._shape
            if array.shape != shape:
                raise ValueError(f"[Gradients] expected shape {shape}, got {array.shape}")
            self._entries[parameter] = Entry.of(None, array)

    def __getitem__(self, parameter: Tensor) -> Tensor:
        if isinstance(parameter, Tensor) and parameter in self._of_tensors:
            return self._of_tensors[parameter]
        entry = self._entries.get(_checked(parameter))
        if entry is not None and entry.rows is None and self._scale == 1:
            return entry.values
        return tensor(dense(parameter, [self]))

    def rows(self, parameter: Parameter) -> tuple[Array, Array]:
        """The numbers of the rows that have a gradient, in ascending order, and their gradients.

        For an embedding these are the rows used. For other parameters they are all rows, or none.
        """
        entry, shape = self._entries.get(_checked(parameter)), parameter._shape
        if not shape:
            raise ValueError("[rows] expected a parameter with at least one axis, got shape ()")
        if entry is None:
            return np.zeros(0, np.int64), np.zeros((0, *shape[1:]), np.float32)
        values = entry.values._read() * np.float32(self._scale)
        if entry.rows is None:
            return np.arange(len(parameter)), values
        return entry.rows.numpy(), values.reshape(len(values), *shape[1:])

    def norm(self) -> float:
        """The Euclidean norm of all the gradients together."""
        return abs(self._scale) * math.sqrt(sum(e.sum_squares for e in self._entries.values()))

    def clip(self, max_norm: float) -> "Gradients":
        """These gradients, scaled down if need be so that their norm is at most `max_norm`."""
        max_norm, norm = real_number("clip", "a norm", max_norm), self.norm()
        return self * (max_norm / norm) if max_norm < norm < math.inf else self

    def __contains__(self, parameter: object) -> bool:
        return parameter in self._entries or parameter in self._of_tensors

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def items(self) -> Iterator[tuple[Parameter, Tensor]]:
        """Each parameter that has a gradient, with that gradient in the parameter's shape."""
        return ((parameter, self[parameter]) for parameter in self)

    def __add__(self, other: "Gradients") -> "Gradients":
        if not isinstance(other, Gradients):
            return NotImplemented
        entries = {key: _sum(key, self, other) for key in self._entries | other._entries}
        graphs = dict.fromkeys(ref for ref in self._graphs + other._graphs if ref() is not None)
        total = from_entries(entries, graphs)
        if self._of_tensors or other._of_tensors:
            total._of_tensors = {
                key: tensor(sum(t._of_tensors[key]._read() for t in (self, other) if key in t))
                for key in [*self._of_tensors, *other._of_tensors]
            }
        return total

    def __radd__(self, zero: int) -> "Gradients":
        """For the built-in `sum`."""
        return self if isinstance(zero, int) and zero == 0 else NotImplemented

    def __mul__(self, factor: float) -> "Gradients":
        if not isinstance(factor, numbers.Real):
            return NotImplemented
        scaled = from_entries(self._entries, self._graphs, self._scale * float(factor))
        if self._of_tensors:
            scaled._of_tensors = {
                key: tensor(value._read() * factor) for key, value in self._of_tensors.items()
            }
        return scaled

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Gradients":
        if not isinstance(divisor, numbers.Real):
            return NotImplemented
        return self * (1 / float(divisor))

    def __repr__(self) -> str:
        return f"<Gradients of {len(self)} parameters, with norm {self.norm():.4g}>"

    def __getstate__(self) -> dict[str, Any]:
        return {"_entries": self._entries, "_scale": self._scale, "_graphs": []}

    def _release_graphs(self) -> None:
        """Finish the graphs that these came from, and end their hold on the weights."""
        for reference in self._graphs:
            if (graph := reference()) is not None:
                graph._release_weights()
                graph._imported = None


def from_entries(
    entries: dict[Any, Entry], graphs: Iterable[weakref.ref[Graph]] = (), scale: float = 1.0
) -> Gradients:
    gradients = Gradients()
    gradients._entries, gradients._graphs, gradients._scale = entries, list(graphs), scale
    return gradients


def _checked(parameter: object) -> _core.Handle:
    if not isinstance(parameter, _core.Handle) or not parameter._is_parameter:
        hint = "; for a tensor's gradient, use wrt=" if isinstance(parameter, Tensor) else ""
        raise TypeError(f"[Gradients] expected a Parameter, got {describe(parameter)}{hint}")
    return parameter


def _scaled(parameter: _core.Handle, terms: list[Gradients]) -> list[tuple[Array | None, Array]]:
    found = []
    for term in terms:
        if (entry := term._entries.get(parameter)) is not None:
            values = entry.values._read()
            rows = None if entry.rows is None else entry.rows._read()
            found.append((rows, values if term._scale == 1 else values * np.float32(term._scale)))
    return found


def dense(parameter: _core.Handle, terms: list[Gradients]) -> Array:
    total = np.zeros(parameter._shape, np.float32)
    for rows, values in _scaled(parameter, terms):
        if rows is None:
            total += values
        elif values.size:
            total.reshape(-1, values.shape[1])[rows] += values
    return total


def _sum(parameter: _core.Handle, *sides: Gradients) -> Any:
    terms: list[Any] = [(g._entries[parameter], g._scale) for g in sides if parameter in g._entries]
    if len(terms) == 1 and terms[0][1] == 1:
        return terms[0][0]
    return _EntrySum(Tensor, terms)
