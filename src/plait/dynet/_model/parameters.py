"""Parameters and tables. Each is an expression that any graph can use."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from plait import _core
from plait._base import Array, as_array, describe
from plait.dynet._expressions.arguments import as_index, as_indices, as_number
from plait.dynet._expressions.errors import ModelError
from plait.dynet._expressions.expression import Expression, latest_loss, to_numpy
from plait.dynet._expressions.graph import release_weights
from plait.dynet._expressions.native import Shape, from_core, operation, view
from plait.dynet._expressions.pending import Pending
from plait.dynet._files.text_files import FileName, Record, checked_key, read_record, write_records
from plait.dynet._model.initializers import flip_rows
from plait.dynet._operations.elementwise import nobackprop
from plait.engine import tensor
from plait.engine.internal import Entry, gradients_of, shortcut

_lookup = operation("column_lookup", axis=1, name="lookup")


class ParameterBase(Expression):
    """What parameters and tables share."""

    _is_table: ClassVar[bool]
    _name: str
    _pending: Pending
    _updated = True

    # Copying a parameter copies its weights, unlike copying any other expression.
    __copy__ = __deepcopy__ = None  # type: ignore[assignment]

    @classmethod
    def _create(cls, values: Array, name: str, pending: Pending) -> Self:
        created = _core.parameter(cls, as_array("add_parameters", values[None], np.float32))
        created._name, created._pending = name, pending
        return created

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self._read()), vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__.removesuffix('s')} {self._name}"

    def _to_user_layout(self, values: Array) -> Array:
        """From the core's layout to that of `as_array`."""
        return (flip_rows(values[0]) if self._is_table else values[0].T).astype(np.float64)

    def _assign(self, values: Array) -> None:
        release_weights()
        _core.assign([self], [as_array("set_value", values, np.float32).reshape(self._shape)])

    def _record(self, name: str) -> Record:
        gradient = self._pending.read(self)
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
        gradient = self._pending.read(self)
        return self._to_user_layout(np.zeros(self._shape) if gradient is None else gradient)

    def gradient(self) -> Array:
        parameter: Any = self
        return to_numpy(gradients_of(latest_loss(self)[0])[parameter]._read())

    def is_updated(self) -> bool:
        return self._updated

    def set_updated(self, b: bool) -> None:
        """With False, trainers leave this alone and discard its gradient."""
        self._updated = bool(b)

    def zero(self) -> None:
        """Set the values, and the pending gradient, to zero."""
        self._assign(np.zeros(self._shape, np.float32))
        self._pending.take([self])

    def scale(self, s: float) -> None:
        self._assign(self._read() * as_number("scale", "a factor", s))

    def scale_gradient(self, s: float) -> None:
        factor = as_number("scale_gradient", "a factor", s)

        def scaled(entry: Entry) -> Entry:
            rows = None if entry.rows is None else entry.rows._read()
            return Entry.of(rows, entry.values._read() * factor)

        self._pending.change(self, lambda entry: entry and scaled(entry))

    def save(self, fname: FileName, key: str = "", append: bool = False) -> None:
        write_records(fname, [self._record(checked_key(key) or self._name)], append)

    def populate(self, fname: FileName, key: str = "") -> None:
        fill([self], [read_record(fname, key or self._name, self._is_table)])

    write_to_textfile, populate_from_textfile = save, populate


def _restore(kind: type[ParameterBase], values: Array) -> ParameterBase:
    return _core.parameter(kind, values)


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
        target._pending.take([target])
        if record.gradient is not None and record.gradient.any():
            _restore_gradient(target, record.gradient)


def _restore_gradient(target: ParameterBase, gradient: Array) -> None:
    if target._is_table:
        by_row = gradient.reshape(len(gradient), -1)
        rows = np.flatnonzero(by_row.any(1))
        entry = Entry.of(rows, by_row[rows])
    else:
        entry = Entry.of(None, gradient[None])
    target._pending.change(target, lambda old: entry)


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
        values = as_array("set_value", arr, np.float32)
        if values.shape != self.shape():
            raise ValueError(f"[set_value] expected shape {self.shape()}, got {values.shape}")
        self._assign(values.T)

    def clip_inplace(self, left: float, right: float) -> None:
        self._assign(self._read().clip(left, right))


class LookupParameters(ParameterBase):
    _is_table = True

    @shortcut(_lookup, 2)
    def __getitem__(self, index: int) -> Expression:
        return _lookup(self, as_index("lookup", index))

    def __len__(self) -> int:
        return self._shape[1]

    def expr(self) -> Expression:
        return self

    def batch(self, i: Sequence[int]) -> Expression:
        """The rows `i`, as a batch."""
        indices = as_indices("lookup_batch", i, len(self))
        return view(_lookup(self, from_core(indices)), len(indices), *self._shape[2:])

    def rows_as_array(self, rows: Sequence[int]) -> Array:
        return self._to_user_layout(self._read()[:, as_indices("rows_as_array", rows, len(self))])

    def row_as_array(self, row: int) -> Array:
        values: Array = self.rows_as_array([row])[0]
        return values

    def rows_grad_as_array(self, rows: Sequence[int]) -> Array:
        return self.grad_as_array()[as_indices("rows_grad_as_array", rows, len(self))]

    def row_grad_as_array(self, row: int) -> Array:
        values: Array = self.rows_grad_as_array([row])[0]
        return values

    def init_from_array(self, arr: Any) -> None:
        """Set the first `len(arr)` rows."""
        given = as_array("init_from_array", arr, np.float32)
        if given.ndim == 0 or len(given) > len(self) or given.shape[1:] != self.shape()[1:]:
            raise ValueError(f"[init_from_array] expected shape {self.shape()}, got {given.shape}")
        self._assign(np.concatenate([flip_rows(given), self._read()[0, len(given) :]]))

    def init_row(self, i: int, row: Any) -> None:
        index, values = (
            as_indices("init_row", [i], len(self)),
            as_array("init_row", row, np.float32),
        )
        if values.shape not in (self.shape()[1:], (self._size // len(self),)):
            raise ValueError(f"[init_row] expected shape {self.shape()[1:]}, got {values.shape}")
        if not np.isfinite(self._read()[0, index[0]]).all():  # A step would keep a NaN or infinity.
            table = self._read().copy()
            table[0, index[0]].flat = values.T.ravel()
            return self._assign(table)
        # The row is overwritten by an update step, which touches only that row. `assign` would
        # copy the whole table for each row that a program sets.
        replace = _core.Coefficients()
        replace.keep, replace.rate = 0, -1
        release_weights()
        row = (self, tensor(index), tensor(values.T.ravel()), ())
        _core.update("sgd", [replace], [row], False)


def _expect(owner: str, given: object, kind: type[ParameterBase]) -> None:
    if not isinstance(given, kind):
        wanted = "LookupParameters" if kind is LookupParameters else "Parameters"
        raise TypeError(f"[{owner}] expected {wanted}, got {describe(given)}")


def lookup(p: LookupParameters, index: int = 0, update: bool = True) -> Expression:
    _expect("lookup", p, LookupParameters)
    return p[index] if update else nobackprop(p[index])


def lookup_batch(p: LookupParameters, indices: Sequence[int], update: bool = True) -> Expression:
    _expect("lookup_batch", p, LookupParameters)
    return p.batch(indices) if update else nobackprop(p.batch(indices))


def parameter(*args: ParameterBase) -> Any:
    """The parameter itself, which is an expression already; or a tuple of several."""
    for given in args:
        _expect("parameter", given, ParameterBase)
    return args[0] if len(args) == 1 else args


def const_parameter(*args: ParameterBase) -> Any:
    """An expression through which no gradient flows; or a list of several."""
    for given in args:
        _expect("const_parameter", given, ParameterBase)
    return nobackprop(args[0]) if len(args) == 1 else [nobackprop(given) for given in args]
