"""The things that a checkpoint is made of, and the names of the weights in them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from plait._base import Array
from plait.engine import Parameter
from plait.saving._narrow import stored_arrays
from plait.saving._plan import LoadPlan
from plait.saving._sources import Source


@runtime_checkable
class Stateful(Protocol):
    """Anything with these two methods can be saved and loaded."""

    def state_dict(self) -> dict[str, Array]: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> object: ...


class KeptElsewhere:
    """Weights that a module holds outside the engine, such as a table on a server."""

    # What follows its path in the name of each of its arrays.
    _stored_suffixes: tuple[str, ...]

    def _stored_arrays(self) -> dict[str, Array]:
        """Its weights, by suffix. This may wait for other processes."""
        raise NotImplementedError

    @staticmethod
    def _read_together(tables: Sequence[Any]) -> list[dict[str, Array]]:
        """The `_stored_arrays` of each. Kinds that other processes change give one moment's."""
        return [table._stored_arrays() for table in tables]

    def _prepare_load(self, arrays: Mapping[str, Array]) -> Callable[[], None]:
        """Check arrays such as `_stored_arrays` gives, and give the call that loads them."""
        raise NotImplementedError


@dataclasses.dataclass
class Inventory:
    """The weights that an object holds, by name.

    Attributes:
        tables: The weights that are kept elsewhere. One may be a parameter too, as a placeholder.
        aliases: For each further path to a shared module or parameter, the first path to it.
        transposed: The paths to matrices whose transposes PyTorch's layers have in their place.
    """

    parameters: dict[str, Parameter] = dataclasses.field(default_factory=dict)
    tables: dict[str, KeptElsewhere] = dataclasses.field(default_factory=dict)
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    transposed: set[str] = dataclasses.field(default_factory=set)

    @property
    def local(self) -> dict[str, Parameter]:
        return {name: p for name, p in self.parameters.items() if name not in self.tables}

    def read_parameters(self) -> dict[str, Array]:
        """Call this between commits."""
        return stored_arrays(self.local)

    def read_tables(self) -> dict[str, Array]:
        """Do not call this between commits, since another process may be waiting for a step."""
        arrays: dict[str, Array] = {}
        for read in dict.fromkeys(table._read_together for table in self.tables.values()):
            own = {path: t for path, t in self.tables.items() if t._read_together is read}
            for path, stored in zip(own, read(list(own.values())), strict=True):
                arrays |= {path + suffix: array for suffix, array in stored.items()}
        return arrays


class Checkpointed:
    """The base of plait's own stateful objects, which `load` can change all at the same moment."""

    _only_weights = False  # True if its inventory is its whole state, so it needs no `_plan_load`.

    def _inventory(self) -> Inventory:
        return Inventory()

    def _trained_parameters(self) -> tuple[Parameter, ...]:
        """The parameters that its state belongs to. A file records their names."""
        return ()

    def _plan_load(self, state: Source, plan: LoadPlan) -> None:
        """Check `state`, and add to `plan` the calls that restore it. This changes nothing."""
        raise NotImplementedError


def plannable(parts: Mapping[str, object]) -> dict[str, Checkpointed]:
    """plait's own objects among the parts, except subclasses that save or load their own way."""
    methods = {"state_dict", "load_state_dict"}
    return {
        key: part
        for key, part in parts.items()
        if isinstance(part, Checkpointed)
        and sum(not methods.isdisjoint(vars(base)) for base in type(part).__mro__) == 1
    }


def prefix_of(key: str) -> str:
    """What goes before the names of a dict's entry. An object saved by itself has the key ""."""
    return f"{key}." if key else ""


def inventory_of(parts: Mapping[str, object], planned: Mapping[str, Checkpointed]) -> Inventory:
    """The weights of all the parts, under their names in a file."""
    total = Inventory()
    for key, part in parts.items():
        if isinstance(part, Parameter):
            total.parameters[key] = part
        elif key in planned:
            own, prefix = planned[key]._inventory(), prefix_of(key)
            total.parameters |= {prefix + name: p for name, p in own.parameters.items()}
            total.tables |= {prefix + name: table for name, table in own.tables.items()}
            total.transposed |= {prefix + name for name in own.transposed}
            total.aliases |= {
                prefix + alias: prefix + first if first else key
                for alias, first in own.aliases.items()
            }
    return total


def first_name(name: str, aliases: Mapping[str, str]) -> str:
    """The name under which a module lists the weights that `name` leads to."""
    path = ""
    for step in name.split("."):
        path = prefix_of(path) + step
        path = aliases.get(path, path)
    return path
