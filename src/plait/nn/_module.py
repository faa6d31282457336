from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from plait import _core
from plait._base import Array, between_commits, commit, device_number
from plait.engine import Parameter
from plait.engine.internal import NarrowParameter, Shared
from plait.nn._members.copying import deep_copy
from plait.nn._members.torch_parts import torch_parts
from plait.nn._members.walk import Member, Walked, join, walk
from plait.saving import LoadReport
from plait.saving.internal import Checkpointed, Inventory, KeptElsewhere, load_state


class Module(Walked, Checkpointed, Shared):
    """Anything made of parameters. A subclass sets attributes, and needs no `super().__init__()`.

    Parameters are found in its attributes, and in whatever those hold: modules, containers, other
    objects and closures. One that has no name there, as in a set, raises `ValueError`.
    `print(module)` shows its layers and their sizes.
    """

    _only_weights = True
    _transposed_in_pytorch: ClassVar[tuple[str, ...]] = ()  # The names of such matrices.

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Each parameter once, frozen ones too, under the first dotted path that leads to it."""
        named = _parameters_among(walk(self))
        for name, parameter in named:
            parameter._name_in_module, parameter._has_module = name, True
        return named

    def parameters(self) -> list[Parameter]:
        """Each parameter once, for an optimizer."""
        return [parameter for _, parameter in self.named_parameters()]

    def to(self, device: str) -> Self:
        """Move all of its weights to `"cpu"`, `"cuda"` or `"cuda:N"`, and return the module.

        Its operations then run there. An optimizer's state follows at the next step.
        """
        number, parameters = device_number("to", device), self._inventory().parameters.values()
        commit([(_core.move_parameters, list(dict.fromkeys(parameters)), number)])
        return self

    def freeze(self) -> Self:
        """Set `requires_grad = False` on all of its parameters, and return the module."""
        for parameter in self._inventory().parameters.values():
            parameter.requires_grad = False
        return self

    def unfreeze(self) -> Self:
        """Set `requires_grad = True` on all of its parameters, and return the module."""
        inventory = self._inventory()
        if narrow := [p for p in inventory.parameters.values() if isinstance(p, NarrowParameter)]:
            raise ValueError(
                f"[unfreeze] expected float32 weights, got {narrow[0].format} ones, which cannot "
                "be trained; train the model that they were made from, and quantize it again"
            )
        for parameter in inventory.parameters.values():
            parameter.requires_grad = True
        return self

    def state_dict(self) -> dict[str, Array]:
        """The weights by name, frozen ones too, read-only, all from between the same two steps.

        Any module of PyTorch's that it holds is there too, under PyTorch's names.
        """
        inventory = self._inventory()
        return between_commits(inventory.read_parameters) | inventory.read_tables()

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> LoadReport:
        """Replace all the weights at once, or raise and replace none.

        Args:
            strict: `False` loads the weights that fit, and reports the others instead of raising.
        """
        return load_state(self, state, strict)

    def _inventory(self) -> Inventory:
        found, members = Inventory(), walk(self)
        for name, parameter in self._named(members):
            if found.parameters.setdefault(name, parameter) is not parameter:
                raise ValueError(f"[Module] expected distinct names, got two parameters at {name}")
        for value, path, *_, is_first in members:
            if isinstance(value, KeptElsewhere) and is_first:
                found.tables[path] = value
            elif isinstance(value, Module):
                found.transposed.update(join(path, name) for name in value._transposed_in_pytorch)
        found.tables |= torch_parts({one.path: one.value for one in members if one.is_first})
        repeats = [member for member in members if not member.is_first]
        names = [name.split(".") for name in found.parameters]
        paths = {".".join(name[:length]) for name in names for length in range(len(name) + 1)}
        found.aliases = {one.path: one.first_path for one in repeats if one.first_path in paths}
        return found

    def _named(self, members: list[Member]) -> list[tuple[str, Parameter]]:
        """What `named_parameters` returns, without its naming of parameters."""
        overridden = type(self).named_parameters is not Module.named_parameters
        return self.named_parameters() if overridden else _parameters_among(members)

    if not TYPE_CHECKING:  # A type checker would let any misspelt attribute be assigned.

        def __setattr__(self, name, value):
            if name == "requires_grad" and isinstance(value, bool):
                (Module.unfreeze if value else Module.freeze)(self)
            super().__setattr__(name, value)

    __deepcopy__ = deep_copy

    def __repr__(self) -> str:
        count = sum(parameter.size for _, parameter in self._named(walk(self)))
        return f"<{type(self).__name__} with {count:,} weights>"

    def __str__(self) -> str:
        return _outline(self) if type(self).__repr__ is Module.__repr__ else repr(self)


def modules_of(root: Module) -> Iterator[tuple[str, Module]]:
    """The module itself and each one inside it, with their dotted paths, outermost first."""
    return ((m.path, m.value) for m in walk(root) if isinstance(m.value, Module))


def _parameters_among(members: list[Member]) -> list[tuple[str, Parameter]]:
    return [(m.path, m.value) for m in members if isinstance(m.value, Parameter) and m.is_first]


def _outline(root: Module) -> str:
    """A line for each module, with the shapes of its own weights and the size of all inside it."""
    members = [m for m in walk(root) if isinstance(m.value, Module | Parameter)]
    # Those in other holders than lists and dicts come last in a walk, away from their owners.
    places = {member.path: place for place, member in enumerate(members)}
    members.sort(key=lambda member: [places[path] for path in (*member.owners, member.path)])
    own: dict[str, list[str]] = {member.path: [] for member in members}
    inside: dict[str, list[Parameter]] = {member.path: [] for member in members}
    for member in members:
        if isinstance(member.value, Parameter):
            tie = "" if member.is_first else f" tied to {member.first_path}"
            own[member.owners[-1]].append(f"{_own_name(member)} {member.value.shape}{tie}")
            for owner in member.owners if member.is_first else ():
                inside[owner].append(member.value)
    lines = []
    for member in members:
        if isinstance(member.value, Module):
            label = f"{'  ' * len(member.owners)}{_own_name(member)}: " if member.owners else ""
            if not member.is_first:
                lines.append(f"{label}the same as {member.first_path or 'the whole model'}")
                continue
            shapes = f": {', '.join(own[member.path])}" if own[member.path] else ""
            lines.append(
                f"{label}{type(member.value).__name__}{_size(inside[member.path])}{shapes}"
            )
    return "\n".join(lines)


def _own_name(member: Member) -> str:
    """Its path from the nearest module that it is inside."""
    return member.path.removeprefix(f"{member.owners[-1]}.")


def _size(weights: list[Parameter]) -> str:
    total = sum(one.size for one in weights)
    frozen = sum(one.size for one in weights if not one.requires_grad)
    if not total:
        return ""
    note = "" if not frozen else " (frozen)" if frozen == total else f" ({frozen:,} frozen)"
    return f" with {total:,} weights{note}"
