"""Collections of parameters, and how they are named."""

import os
from typing import Any, Self, TypeVar

import numpy as np

from plait._base import Array, describe
from plait.dynet._expressions.arguments import Dim, Shape, as_dim
from plait.dynet._expressions.devices import check_device, default_device
from plait.dynet._expressions.errors import ModelError
from plait.dynet._files.text_files import (
    FileName,
    Record,
    checked_key,
    file_name_of,
    read_record,
    read_records,
    write_records,
)
from plait.dynet._model.hidden_state import HidesState
from plait.dynet._model.initializers import initializer_for
from plait.dynet._model.parameters import LookupParameters, ParameterBase, Parameters, fill
from plait.dynet._settings import as_weight_decay, process

_Kind = TypeVar("_Kind", bound=ParameterBase)


def _numbered(name: str, counts: dict[str, int]) -> str:
    if not isinstance(name, str):
        raise TypeError(f"[ParameterCollection] expected a name, got {describe(name)}")
    if "_" in name or "/" in name:
        raise ModelError(f"[ParameterCollection] expected a name without _ or /, got {name!r}")
    earlier = counts.get(name, 0)
    counts[name] = earlier + 1
    return f"{name}_{earlier}" if earlier or not name else name


def _as_prefix(key: str) -> str:
    return key.removesuffix("/") + "/"


def _shape_for(owner: str, dim: Dim, init: object) -> Shape:
    """An array's own shape overrides the one given."""
    return as_dim(owner, init.shape if isinstance(init, np.ndarray) else dim)


class ParameterCollection(HidesState):
    """Owns parameters, and holds those of its subcollections too."""

    _name: str
    _weight_decay: float
    _parent: "ParameterCollection | None"
    _parameters: list[Parameters]
    _tables: list[LookupParameters]
    _parameter_names: dict[str, int]
    _collection_names: dict[str, int]

    def __new__(cls, parent: object = None, *arguments: object, **keywords: object) -> Self:
        """As in DyNet, a subclass works even if its `__init__` does not call this class's."""
        self = super().__new__(cls)
        self._name, self._weight_decay, self._parent = "/", process.weight_decay, None
        self._parameters, self._tables = [], []
        self._parameter_names, self._collection_names = {}, {}
        return self

    def __init__(self, parent: "ParameterCollection | None" = None) -> None:
        """As in DyNet, `parent` has no effect. Use `add_subcollection`."""

    def name(self) -> str:
        return self._name

    def add_subcollection(self, name: str | None = None) -> "ParameterCollection":
        child = ParameterCollection()
        child._name = f"{self._name}{_numbered(name or '', self._collection_names)}/"
        child._parent, child._weight_decay = self, self._weight_decay
        return child

    def _add(self, kind: type[_Kind], values: Array, name: str, device: int) -> _Kind:
        full_name = self._name + _numbered(name, self._parameter_names)
        added = kind._create(values, full_name, device)
        holder: ParameterCollection | None = self
        while holder is not None:
            members: list[Any] = holder._tables if kind._is_table else holder._parameters
            members.append(added)
            holder = holder._parent
        return added

    def add_parameters(
        self,
        dim: Dim,
        init: Any = None,
        name: str = "",
        device: str = "",
        scale: float = 1.0,
        mean: float = 0.0,
        std: float = 1.0,
    ) -> Parameters:
        """`init` is a number, an array, an initializer, or the name of one."""
        number = check_device("add_parameters", device)
        shape = _shape_for("add_parameters", dim, init)
        initializer = initializer_for("add_parameters", init, shape, scale, mean, std)
        return self._add(Parameters, initializer._values(shape, False), name, number)

    def add_lookup_parameters(
        self,
        dim: Dim | list[int],
        init: Any = None,
        name: str = "",
        device: str = "",
        scale: float = 1.0,
        mean: float = 0.0,
        std: float = 1.0,
    ) -> LookupParameters:
        """The first length of `dim` is the number of rows."""
        number = check_device("add_lookup_parameters", device)
        dim = tuple(dim) if isinstance(dim, list) else dim
        rows, *row = shape = _shape_for("add_lookup_parameters", dim, init)
        initializer = initializer_for("add_lookup_parameters", init, shape, scale, mean, std)
        values = initializer._values((*(row or [1]), rows), True)
        return self._add(LookupParameters, values, name, number)

    def parameters_from_numpy(self, array: Array, name: str = "", device: str = "") -> Parameters:
        return self.add_parameters((), np.asanyarray(array), name, device)

    def lookup_parameters_from_numpy(
        self, array: Array, name: str = "", device: str = ""
    ) -> LookupParameters:
        return self.add_lookup_parameters((), np.asanyarray(array), name, device)

    def parameters_list(self) -> list[Parameters]:
        return list(self._parameters)

    def lookup_parameters_list(self) -> list[LookupParameters]:
        return list(self._tables)

    def _members(self) -> list[ParameterBase]:
        return [*self._parameters, *self._tables]

    def parameter_count(self) -> int:
        return sum(member._size for member in self._members())

    def get_weight_decay(self) -> float:
        return self._weight_decay

    def set_weight_decay(self, lam: float) -> None:
        """Each update ends by multiplying every weight that is not frozen by `1 - lam`."""
        self._weight_decay = as_weight_decay("set_weight_decay", lam)

    set_weight_decay_lambda = set_weight_decay

    def _records(self, key: str) -> list[Record]:
        def renamed(name: str) -> str:
            return _as_prefix(key) + name.removeprefix(self._name).lstrip("/") if key else name

        return [member._record(renamed(member._name)) for member in self._members()]

    def save(self, fname: FileName, name: str = "", append: bool = False) -> None:
        """Write DyNet's text format. `name` takes the place of the collection's own."""
        write_records(fname, self._records(checked_key(name)), append)

    def write_to_textfile(self, fname: FileName, key: str = "", append: bool = False) -> None:
        self.save(fname, key, append)

    def populate(self, fname: FileName, key: str = "") -> None:
        """Fill every parameter, by position, from the file's entries that lie under `key`."""
        prefix = _as_prefix(file_name_of(key)) if key else ""
        found = read_records(fname, lambda name: name.startswith(prefix))
        records = sorted(found, key=lambda record: record.is_table)
        tables = sum(record.is_table for record in records)
        if (len(records) - tables, tables) != (len(self._parameters), len(self._tables)):
            raise ModelError(
                f"[populate] expected {len(self._parameters)} parameters and {len(self._tables)} "
                f"tables, got {len(records) - tables} and {tables} in {os.fsdecode(fname)}"
                + (f" under {key}" if key else "")
            )
        fill(self._members(), records)

    populate_from_textfile = populate

    def _load(self, kind: type[_Kind], fname: FileName, key: str) -> _Kind:
        record = read_record(fname, key, kind._is_table)
        if kind._is_table and record.values.ndim < 2:
            raise ModelError(f"[load] expected a table of two axes or more, got {record.dim}")
        loaded = self._add(kind, record.values, "", default_device())
        loaded._name = key
        if record.gradient is not None:
            fill([loaded], [record])
        return loaded

    def load_param(self, fname: FileName, key: str) -> Parameters:
        """Add the file's parameter of that name."""
        return self._load(Parameters, fname, key)

    def load_lookup_param(self, fname: FileName, key: str) -> LookupParameters:
        return self._load(LookupParameters, fname, key)


Model = ParameterCollection


def expect_collection(owner: str, given: object) -> ParameterCollection:
    if not isinstance(given, ParameterCollection):
        raise TypeError(f"[{owner}] expected a ParameterCollection, got {describe(given)}")
    return given
