"""Loading in two phases: read and check everything, and then change everything at once."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from plait._base import Array
from plait.engine import Parameter
from plait.engine.internal import unwrapped
from plait.saving._generators import as_generator, plan_state
from plait.saving._narrow import read_for, stored_shapes
from plait.saving._parts import (
    Checkpointed,
    Inventory,
    Stateful,
    first_name,
    inventory_of,
    prefix_of,
)
from plait.saving._plain_values import decode_value
from plait.saving._plan import LoadPlan
from plait.saving._sources import Source, with_layout_of

# The attribute that marks a parameter which an optimizer's stored state may leave out.
MAY_BE_UNLISTED = "_may_be_unlisted"
# An optimizer's state has had entries with this prefix since format 2.
OPTIONAL_PREFIX = "plait."
_COMPARED_AT_ONCE = 1 << 20
_Shape = tuple[int, ...]

_ADVICE = "; give load what save was given, such as a dict, or strict=False to load only what fits"


@dataclasses.dataclass(frozen=True)
class LoadReport:
    """What a load with `strict=False` left out, as lists of names.

    Attributes:
        missing: Asked for, but not in the file. These keep their values.
        mismatched: In the file with another shape. These keep their values too.
        unused: In the file under an entry that was asked for, but with nowhere to go.
    """

    missing: list[str] = dataclasses.field(default_factory=list)
    mismatched: list[str] = dataclasses.field(default_factory=list)
    unused: list[str] = dataclasses.field(default_factory=list)


def load_state(part: Checkpointed, state: object, strict: bool) -> LoadReport:
    """The `load_state_dict` of plait's own objects, which a subclass's override may be calling."""
    return load_parts({"": part}, {"": part}, Source.of_state(state), strict)


def load_parts(
    into: dict[str, Any], planned: Mapping[str, Checkpointed], source: Source, strict: bool
) -> LoadReport:
    """Fill the objects in `into`, and replace its plain values and arrays; or change nothing.

    Args:
        planned: Those of the parts that load through the plan, and not by `load_state_dict`.
    """
    parts = {key: unwrapped(part) for key, part in into.items()}
    inventory, plan, report = inventory_of(parts, planned), LoadPlan(strict), LoadReport()
    stored_as = _stored_names(inventory, source)
    values = [key for key, part in parts.items() if not isinstance(part, Stateful | Parameter)]
    shapes: dict[str, Any] = dict.fromkeys(values)
    for name, stored in stored_as.items():
        for one in stored or [name]:
            shapes |= stored_shapes(source, one, inventory.parameters[name].shape)
    tables = _stored_tables(inventory, source, report)
    shapes |= {name: None for names in tables.values() for name in names.values()}
    states, unused = _divide(parts, planned, source, taken=set(shapes))

    offered = [*(shapes.keys() & source.arrays.keys()), *unused]
    if strict:
        asked = dataclasses.replace(source, arrays={n: source.arrays[n] for n in offered})
        asked.check(shapes, advice=_ADVICE)
    report.unused.extend(unused)
    report.missing.extend(name for name in shapes if name not in source.arrays)
    _check_layout(inventory, stored_as, source)
    for name, stored in stored_as.items():
        shape = inventory.parameters[name].shape
        needed = [part for one in stored for part in stored_shapes(source, one, shape)]
        if not all(one in source.arrays and source.fits(one, shapes[one]) for one in needed):
            report.mismatched.append(name)
        elif stored:
            _plan_weights(plan, inventory, name, stored, source)
    for key in values:
        if key in source.arrays:
            array = source.read(key)
            value = decode_value(key, array) if key in source.notes.values else array
            if as_generator(parts[key]):
                plan.calls.append(plan_state(key, parts[key], value))
            else:
                plan.calls.append((into.__setitem__, key, value))

    table_loads = [
        inventory.tables[path]._prepare_load({end: source.read(n) for end, n in names.items()})
        for path, names in tables.items()
        if all(name in source.arrays for name in names.values())
    ]

    others = []
    for key, state in states.items():
        if not state.arrays and not strict:
            report.missing.append(key)
        elif key in planned:
            planned[key]._plan_load(state, plan)
        else:
            others.append((parts[key], *_read_other(parts[key], state, strict, report)))
    loads_something = plan.weights or plan.calls or others or table_loads
    if report.missing + report.mismatched and not loads_something:
        raise ValueError(
            f"[load] expected at least one array that fits, such as "
            f"{(report.missing + report.mismatched)[0]}, but {source.origin} has "
            f"{', '.join(list(source.arrays)[:5]) or 'none'}"
        )
    _load_others(others, table_loads)
    plan.carry_out()
    return report


def _stored_tables(
    inventory: Inventory, source: Source, report: LoadReport
) -> dict[str, dict[str, str]]:
    """The names of each table's arrays, by suffix. The first two releases left these out."""
    found = {}
    for path, table in inventory.tables.items():
        names = {suffix: path + suffix for suffix in table._stored_suffixes}
        if any(name in source.arrays for name in names.values()):
            found[path] = names
        else:
            report.missing.extend(names.values())
    return found


def _stored_names(inventory: Inventory, source: Source) -> dict[str, list[str]]:
    """The names that each of the weights has in the source. Tied weights may have several."""
    first: dict[object, str] = {}
    owner = {name: first.setdefault(p, name) for name, p in inventory.local.items()}
    found: dict[str, list[str]] = {name: [] for name in owner.values()}
    for stored in source.arrays:
        name = stored if stored in owner else first_name(stored, inventory.aliases)
        if name in owner:
            found[owner[name]].append(stored)
    for name in owner:  # The model that was saved may have listed them under another name.
        stored = first_name(name, source.notes.aliases)
        if not found[owner[name]] and stored in source.arrays:
            found[owner[name]].append(stored)
    return found


def _divide(
    parts: Mapping[str, Any], planned: Mapping[str, Checkpointed], source: Source, taken: set[str]
) -> tuple[dict[str, Source], list[str]]:
    """The arrays of each part that is more than weights, and the names that modules left over."""
    states, unused = {}, []
    taken = taken.union(source.notes.values)  # A value such as "model.note" is no part of "model".
    left = [name for name in source.arrays if name not in taken]
    for key in sorted(parts, key=len, reverse=True):  # So that "a.b" is served before "a".
        part, prefix = parts[key], prefix_of(key)
        if isinstance(part, Stateful):
            own = [name for name in left if name.startswith(prefix)]
            left = [name for name in left if not name.startswith(prefix)]
            if key in planned and planned[key]._only_weights:
                unused += own
            else:
                states[key] = source.within(key, own)
    return {key: states[key] for key in parts if key in states}, unused


def _plan_weights(
    plan: LoadPlan, inventory: Inventory, name: str, stored: list[str], source: Source
) -> None:
    weights = inventory.parameters[name]
    value = read_for(weights, source, stored[0])
    for other in stored[1:]:
        if not _same_bits(value._read(), read_for(weights, source, other)._read()):
            raise ValueError(
                f"[load] expected the same values for {stored[0]} and {other}, which are tied in "
                f"the model, got different ones in {source.origin}"
            )
    plan.weights[weights] = value
    plan.parameters |= dict.fromkeys(stored, weights)


def _check_layout(inventory: Inventory, stored_as: Mapping[str, list[str]], source: Source) -> None:
    shapes = {
        stored[0]: (inventory.parameters[name].shape, source.arrays[stored[0]].shape)
        for name, stored in stored_as.items()
        if stored and not inventory.transposed.isdisjoint([name, *stored])
    }
    of_pytorch = {name: pair for name, pair in shapes.items() if name in source.from_pytorch}
    doubtful = [name for name, (own, given) in of_pytorch.items() if _fits_both_ways(own, given)]
    if doubtful or (source.is_foreign and (doubtful := doubtful_matrices(shapes))):
        raise ValueError(
            f"[load] expected {doubtful[0]} as (inputs, outputs), got a square matrix that may be "
            f"from PyTorch, whose Linear has the transpose, in {source.origin}; use "
            "plait.torch.load_state(model, state), where a file's state is "
            "plait.io.read_arrays(path)[0]. If the layout is plait's already, give "
            "load_state_dict NumPy's arrays"
        )


def doubtful_matrices(shapes: Mapping[str, tuple[_Shape, _Shape]]) -> list[str]:
    """The square ones, unless the others show that the layout is plait's.

    Args:
        shapes: Of each matrix that PyTorch would transpose: the model's, and the one that is given.
    """
    oblong = [(own, given) for own, given in shapes.values() if own != own[::-1]]
    if any(own == given for own, given in oblong) and all(a != b[::-1] for a, b in oblong):
        return []
    return [name for name, (own, given) in shapes.items() if _fits_both_ways(own, given)]


def _fits_both_ways(own: _Shape, given: _Shape) -> bool:
    return own == given == given[::-1] and max(own) > 1


def _same_bits(first: Array, second: Array) -> bool:
    a, b = (array.reshape(-1).view(np.uint32) for array in (first, second))
    pieces = (slice(at, at + _COMPARED_AT_ONCE) for at in range(0, len(a), _COMPARED_AT_ONCE))
    return all(np.array_equal(a[piece], b[piece]) for piece in pieces)


def _read_other(
    part: Stateful, state: Source, strict: bool, report: LoadReport
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The present state and the new one, of an object with a `load_state_dict` of its own."""
    before, prefix = part.state_dict(), prefix_of(state.key)
    # It may be wrapping an optimizer, whose newer entries are checked when it loads them.
    optional = {name for name in [*before, *state.arrays] if f".{OPTIONAL_PREFIX}" in f".{name}"}
    shapes = {name: np.shape(before[name]) for name in before if name not in optional}
    present = optional & state.arrays.keys()
    if strict:
        state.check(shapes | dict.fromkeys(present))
    after = {name: state.read(name) for name in present}
    for name, shape in shapes.items():
        fits = name in state.arrays and state.fits(name, shape)
        # PyTorch's modules take back only tensors of their own kind.
        convert = getattr(before[name], "new_tensor", np.asarray)
        after[name] = convert(state.read(name)) if fits else before[name]
        if not fits:
            (report.mismatched if name in state.arrays else report.missing).append(prefix + name)
    report.unused.extend(prefix + name for name in state.arrays if name not in after)
    return before, after if state.is_foreign else with_layout_of(before, after)


def _load_others(
    others: Sequence[tuple[Stateful, dict[str, Array], dict[str, Array]]],
    table_loads: Sequence[Callable[[], None]],
) -> None:
    """These cannot be checked beforehand, so a refusal by one is undone in the rest."""
    try:
        for part, _, after in others:
            part.load_state_dict(after)
        for load_table in table_loads:
            load_table()
    except BaseException:
        for part, before, _ in others:
            part.load_state_dict(before)
        raise
