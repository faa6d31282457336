"""Parameters and tables. Each is an expression that any graph can use."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from plait import _core
from plait._base import CPU, Array, announced, as_array, describe, pickle_hook
from plait.dynet._expressions.arguments import Shape, as_floats, as_index, as_indices, as_number
from plait.dynet._expressions.devices import default_device
from plait.dynet._expressions.errors import ModelError
from plait.dynet._expressions.expression import (
    Expression,
    frontend,
    latest_loss,
    operation,
    to_numpy,
)
from plait.dynet._expressions.graph import done_natively, release_weights
from plait.dynet._expressions.native import index_constant
from plait.dynet._expressions.pending import add_pending, pending_gradients
from plait.dynet._files.text_files import FileName, Record, checked_key, read_record, write_records
from plait.dynet._model.initializers import flip_rows
from plait.dynet._operations.elementwise import nobackprop
from plait.dynet._settings import process
from plait.engine.internal import Entry, dense, from_entries, gradients_of, shortcut

_Kind = TypeVar("_Kind", bound="ParameterBase")

_lookup = operation("column_lookup", axis=1, name="lookup")
_reshape = operation("reshape").apply


class ParameterBase(Expression):
    """What parameters and tables share."""

    _is_table: ClassVar[bool]
    _name: str

    # Copying a parameter copies its weights, unlike copying any other expression.
    __copy__ = __deepcopy__ = None  # type: ignore[assignment]

    @classmethod
    def _create(cls, values: Array, name: str, device: int) -> Self:
        created = _restore(cls, as_array("add_parameters", values[None], np.float32), device)
        created._name = name
        return created

    def __reduce__(self) -> tuple[Any, ...]:
        kept_by_core = {"_updated": self.is_updated(), "_gradient": self._pending_entry()}
        return _restore, (type(self), self._read()), vars(self) | kept_by_core

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self).pop("_pending", None)  # The first release kept the gradients there.
        self.set_updated(vars(self).pop("_updated", True))
        if (entry := vars(self).pop("_gradient", None)) is not None:
            add_pending({self: entry})

    def __repr__(self) -> str:
        return f"{type(self).__name__.removesuffix('s')} {self._name}"

    def _to_user_layout(self, values: Array) -> Array:
        """From the core's layout to that of `as_array`."""
        return (flip_rows(values[0]) if self._is_table else values[0].T).astype(np.float64)

    def _assign(self, values: Array) -> None:
        """The values are float32 already, in the core's order of axes."""
        release_weights()
        _core.assign([self], [np.ascontiguousarray(values).reshape(self._shape)])

    def _pending_entry(self, take: bool = False) -> Entry | None:
        return pending_gradients([self], take).get(self)

    def _pending_gradient(self) -> Array | None:
        entries = pending_gradients([self])
        return dense(self, from_entries(entries)) if entries else None

    def _record(self, name: str) -> Record:
        gradient = self._pending_gradient()
        return Record(
            self._is_table, name, self._read()[0], None if gradient is None else gradient[0]
        )

    def name(self) -> str:
        return self._name

    def shape(self) -> Shape:
        dim = self._shape[:0:-1]
        return (dim[-1], *dim[:-1]) if self._is_table else dim

    def as_array(self) -> Array:
        return self._to_user_layout(self._read())

    def grad_as_array(self) -> Array:
        """The gradient that `backward` has added up since the last update."""
        gradient = self._pending_gradient()
        return self._to_user_layout(np.zeros(self._shape) if gradient is None else gradient)

    def gradient(self) -> Array:
        parameter: Any = self
        return to_numpy(gradients_of(latest_loss(self)[0])[parameter]._read())

    def is_updated(self) -> bool:
        return _core.is_updated(self)

    def set_updated(self, b: bool) -> None:
        """With False, trainers leave this alone and discard its gradient."""
        _core.set_updated(self, bool(b))

    @done_natively(_core.zero_parameter, 1)
    def zero(self) -> None:
        """Set the values, and the pending gradient, to zero."""
        _core.zero_parameter(frontend, self)

    def scale(self, s: float) -> None:
        _core.scale_weights(frontend, self, as_number("scale", "a factor", s))

    def scale_gradient(self, s: float) -> None:
        factor = as_number("scale_gradient", "a factor", s)
        if (entry := self._pending_entry(take=True)) is not None:
            add_pending({self: _core.GradientSum(type(entry.values), [(entry, factor)])})

    def save(self, fname: FileName, key: str = "", append: bool = False) -> None:
        write_records(fname, [self._record(checked_key(key) or self._name)], append)

    def populate(self, fname: FileName, key: str = "") -> None:
        fill([self], [read_record(fname, key or self._name, self._is_table)])

    write_to_textfile, populate_from_textfile = save, populate


@pickle_hook
def _restore(kind: type[_Kind], values: Array, device: int | None = None) -> _Kind:
    device = default_device() if device is None else device
    if process.shared_parameters:
        if device != CPU:
            raise RuntimeError("[dynet] expected shared_parameters on the CPU, got a GPU")
        return announced(_core.shared_parameter(kind, values))
    made = announced(_core.parameter(kind, values))
    if device != CPU:
        _core.move_parameters([made], device)
    return made


def fill(targets: Sequence[ParameterBase], records: Sequence[Record]) -> None:
    """Give each target its record's values and gradient. On an error, none changes."""
    pairs = list(zip(targets, records, strict=True))
    for target, record in pairs:
        if record.values.shape != target._shape[1:]:
            raise ModelError(
                f"[populate] expected shape {target.dim()[0]} for {target._name}, "
                f"got {record.dim} in the file's {record.name}"
            )
    release_weights()
    _core.assign(targets, [record.values[None] for record in records])
    for target, record in pairs:
        target._pending_entry(take=True)
        if record.gradient is not None and record.gradient.any():
            _restore_gradient(target, record.gradient)


def _restore_gradient(target: ParameterBase, gradient: Array) -> None:
    if not np.isfinite(gradient).all():  # The next update would refuse it.
        warnings.warn(
            f"[populate] the saved gradient of {target._name} is not finite, and is left out",
            stacklevel=4,
        )
        return
    if target._is_table:
        by_row = gradient.reshape(len(gradient), -1)
        rows = np.flatnonzero(by_row.any(1))
        entry = Entry.of(rows, by_row[rows])
    else:
        entry = Entry.of(None, gradient[None])
    add_pending({target: entry})


@functools.cache
def _warn_of_frozen_expr() -> None:
    warnings.warn(
        "[expr] as in DyNet, no gradient flows through p.expr(); to train p, use p itself",
        stacklevel=3,
    )


class Parameters(ParameterBase):
    _is_table = False

    def expr(self, update: bool = False) -> Expression:
        """Unless `update` is true, no gradient flows through it."""
        if update:
            return self
        _warn_of_frozen_expr()
        return nobackprop(self)

    def set_value(self, arr: Any) -> None:
        values = as_floats("set_value", arr)
        if values.shape != self.shape():
            raise ValueError(f"[set_value] expected shape {self.shape()}, got {values.shape}")
        self._assign(values.T)

    def clip_inplace(self, left: float, right: float) -> None:
        low, high = (as_number("clip_inplace", "a bound", bound) for bound in (left, right))
        self._assign(self._read().clip(low, high))


class LookupParameters(ParameterBase):
    _is_table = True

    @shortcut(_lookup, 2)
    def __getitem__(self, index: int) -> Expression:  # type: ignore[override]
        return _lookup(self, as_index("lookup", index))

    def __len__(self) -> int:
        return self._shape[1]

    def expr(self) -> Expression:
        return self

    def batch(self, i: Sequence[int]) -> Expression:
        """The rows `i`, as a batch."""
        shape = self._shape
        rows = _lookup(self, index_constant("lookup_batch", i, shape[1]))
        return _reshape((rows,), *rows._shape[1:])

    def _row_number(self, owner: str, row: int) -> int:
        if type(row) is int and 0 <= row < self._shape[1]:
            return row
        return int(as_indices(owner, [row], len(self))[0])

    def _rows(self, indices: Array | int) -> Array:
        """`_read` would pass over the whole table, if weight decay has scaled it."""
        stored, scale = _core.stored_weights(self)
        rows: Array = stored[0, indices]
        return rows if scale == 1 else rows * np.float32(scale)

    def rows_as_array(self, rows: Sequence[int]) -> Array:
        wanted = index_constant("rows_as_array", rows, len(self))._read()
        return flip_rows(self._rows(wanted)).astype(np.float64)

    def row_as_array(self, row: int) -> Array:
        return self._rows(self._row_number("row_as_array", row)).T.astype(np.float64)

    def _row_gradients(self, wanted: Array | list[int]) -> Array:
        found = np.zeros((len(wanted), *self._shape[2:]))
        if (entry := self._pending_entry()) is not None:
            having = np.arange(len(self)) if entry.rows is None else entry.rows._read()
            values = entry.values._read().reshape(len(having), *self._shape[2:])
            places = having.searchsorted(wanted)
            present = having.take(places, mode="clip") == wanted
            found[present] = values[places[present]]
        return found

    def rows_grad_as_array(self, rows: Sequence[int]) -> Array:
        wanted = index_constant("rows_grad_as_array", rows, len(self))._read()
        return flip_rows(self._row_gradients(wanted))

    def row_grad_as_array(self, row: int) -> Array:
        values: Array = self._row_gradients([self._row_number("row_grad_as_array", row)])[0].T
        return values

    def init_from_array(self, arr: Any) -> None:
        """Set the first `len(arr)` rows."""
        given = as_floats("init_from_array", arr)
        if given.ndim == 0 or len(given) > len(self) or given.shape[1:] != self.shape()[1:]:
            raise ValueError(f"[init_from_array] expected shape {self.shape()}, got {given.shape}")
        rows = flip_rows(given)
        if len(given) < len(self):
            rows = np.concatenate([rows, self._read()[0, len(given) :]])
        self._assign(rows)

    @done_natively(_core.init_row, 3)
    def init_row(self, i: int, row: Any) -> None:
        i, given = self._row_number("init_row", i), as_floats("init_row", row)
        if given.shape not in (self.shape()[1:], (self._size // len(self),)):
            raise ValueError(f"[init_row] expected shape {self.shape()[1:]}, got {given.shape}")
        _core.init_row(frontend, self, i, np.array(given.T.ravel(), np.float32))


def _expect(owner: str, given: object, kind: type[ParameterBase]) -> None:
    if not isinstance(given, kind):
        wanted = "LookupParameters" if kind is LookupParameters else "Parameters"
        raise TypeError(f"[{owner}] expected {wanted}, got {describe(given)}")


@shortcut(_lookup, 2, first_class=LookupParameters)
def lookup(p: LookupParameters, index: int = 0, update: bool = True) -> Expression:
    _expect("lookup", p, LookupParameters)
    return p[index] if update else nobackprop(p[index])


def lookup_batch(p: LookupParameters, indices: Sequence[int], update: bool = True) -> Expression:
    _expect("lookup_batch", p, LookupParameters)
    return p.batch(indices) if update else nobackprop(p.batch(indices))


def parameter(*args: Any) -> Any:
    """Its argument, since a parameter is an expression already; or a tuple of several."""
    return args[0] if len(args) == 1 else args


def const_parameter(*args: ParameterBase) -> Any:
    """An expression through which no gradient flows; or a list of several."""
    for given in args:
        _expect("const_parameter", given, ParameterBase)
    return nobackprop(args[0]) if len(args) == 1 else [nobackprop(given) for given in args]
