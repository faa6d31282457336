import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from plait import _core
from plait._base import Array, between_commits, commit, device_number
from plait.engine import Parameter, Tensor
from plait.engine.internal import Compiled, Int8Parameter, Shared
from plait.saving import LoadReport
from plait.saving.internal import Checkpointed, Inventory, load_state, stored_arrays


class KeptElsewhere:
    """Weights that a module may refer to but cannot save, such as a table on a server."""

    _why_not_saved: str


class Module(Checkpointed, Shared):
    """Anything made of parameters. A subclass sets attributes, and needs no `super().__init__()`.

    Parameters are found in its attributes, and in the modules, lists, tuples and dicts there.
    Those that only a set or a deque holds are left out, with a warning.
    `print(module)` shows its layers and their sizes.
    """

    _only_weights = True

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Each parameter once, frozen ones too, under the first dotted path that leads to it."""
        named, members = [], list(_walk(self))
        for member in members:
            if isinstance(member.value, Parameter) and member.is_first:
                member.value._name_in_module = member.path
                named.append((member.path, member.value))
        _warn_if_left_out(members, (parameter for _, parameter in named))
        return named

    def parameters(self) -> list[Parameter]:
        """Each parameter once, for an optimizer."""
        return [parameter for _, parameter in self.named_parameters()]

    def to(self, device: str) -> Self:
        """Move all of its weights to `"cpu"`, `"cuda"` or `"cuda:N"`, and return the module.

        Its operations then run there. An optimizer's state follows at the next step.
        """
        number, inventory = device_number("to", device), self._inventory()
        constants = [
            (object.__setattr__, *place, _core.move_constant(getattr(*place), number))
            for place in inventory.constants.values()
        ]
        parameters = list(dict.fromkeys(inventory.parameters.values()))
        commit([(_core.move_parameters, parameters, number), *constants])
        return self

    def freeze(self) -> Self:
        """Set `requires_grad = False` on all of its parameters, and return the module."""
        for parameter in self._inventory().parameters.values():
            parameter.requires_grad = False
        return self

    def unfreeze(self) -> Self:
        """Set `requires_grad = True` on all of its parameters, and return the module."""
        inventory = self._inventory()
        if any(isinstance(one, Int8Parameter) for one in inventory.parameters.values()):
            raise ValueError(
                "[unfreeze] expected float32 weights, got int8 ones, which cannot be trained; "
                "train the model that they were made from, and quantize it again"
            )
        for parameter in inventory.parameters.values():
            parameter.requires_grad = True
        for name in inventory.constants.keys() - inventory.parameters.keys():
            warnings.warn(
                f"[unfreeze] {name} is a constant and stays one; to train a table later, make it "
                "with Embedding.from_vectors(vectors).freeze()",
                stacklevel=2,
            )
        return self

    def state_dict(self) -> dict[str, Array]:
        """The weights by name, frozen ones too, read-only, all from between the same two steps."""
        inventory = self._inventory()
        for value, path, *_ in _walk(self):
            if isinstance(value, KeptElsewhere):
                warnings.warn(f"[save] {path} is left out: {value._why_not_saved}", stacklevel=2)

        def read() -> dict[str, Array]:
            constants = {n: getattr(*place)._read() for n, place in inventory.constants.items()}
            return stored_arrays(inventory.parameters) | constants

        return between_commits(read)

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> LoadReport:
        """Replace all the weights at once, or raise and replace none.

        Args:
            strict: `False` loads the weights that fit, and reports the others instead of raising.
        """
        report = load_state(self, state, strict)
        _warn_if_from_pytorch(self, state)
        return report

    def _frozen_attributes(self) -> list[str]:
        """The attributes that hold weights as constants, which are saved but never trained."""
        return []

    def _inventory(self) -> Inventory:
        found, members = Inventory(), list(_walk(self))
        for name, parameter in self._named(members):
            if found.parameters.setdefault(name, parameter) is not parameter:
                raise ValueError(f"[Module] expected distinct names, got two parameters at {name}")
        _warn_if_left_out(members, found.parameters.values())
        for member in members:
            if isinstance(member.value, Module) and member.is_first:
                for attribute in member.value._frozen_attributes():
                    found.constants[_join(member.path, attribute)] = member.value, attribute
        repeats = [member for member in members if not member.is_first]
        names = [name.split(".") for name in [*found.parameters, *found.constants]]
        paths = {".".join(name[:length]) for name in names for length in range(len(name) + 1)}
        found.aliases = {one.path: one.first_path for one in repeats if one.first_path in paths}
        return found

    def _named(self, members: Iterable["_Member"]) -> list[tuple[str, Parameter]]:
        """What `named_parameters` returns, without its warnings and its naming of parameters."""
        if type(self).named_parameters is not Module.named_parameters:
            return self.named_parameters()
        return [(m.path, m.value) for m in members if isinstance(m.value, Parameter) and m.is_first]

    if not TYPE_CHECKING:  # A type checker would let any misspelt attribute be assigned.

        def __setattr__(self, name, value):
            if name == "requires_grad" and isinstance(value, bool):
                (Module.unfreeze if value else Module.freeze)(self)
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        count = sum(parameter.size for _, parameter in self._named(_walk(self)))
        return f"<{type(self).__name__} with {count:,} weights>"

    def __str__(self) -> str:
        return _outline(self) if type(self).__repr__ is Module.__repr__ else repr(self)


def modules_of(root: Module) -> Iterator[tuple[str, Module]]:
    """The module itself and each one inside it, with their dotted paths, outermost first."""
    return ((m.path, m.value) for m in _walk(root) if isinstance(m.value, Module))


class _Member(NamedTuple):
    """Something that a walk through a module has come to."""

    value: object
    path: str
    first_path: str  # Another path, if the walk has been here before.
    holder: object  # The module, list, tuple or dict that it is in.
    owners: tuple[str, ...]  # The paths of the modules that it is inside, outermost first.
    is_first: bool


_NOT_SEARCHED = (set, frozenset, deque)
_WALKED = (Compiled, Tensor, Module, KeptElsewhere, list, tuple, dict, *_NOT_SEARCHED)


def _walk(root: object) -> Iterator[_Member]:
    """Depth first. What is reached a second time is given again, but its contents are not."""
    first_paths: dict[int, str] = {}
    stack: list[tuple[object, str, object, tuple[str, ...]]] = [(root, "", None, ())]
    while stack:
        value, path, holder, owners = stack.pop()
        value = value.__wrapped__ if isinstance(value, Compiled) else value
        is_first = id(value) not in first_paths
        first_path = first_paths.setdefault(id(value), path)
        yield _Member(value, path, first_path, holder, owners, is_first)
        if is_first:
            owners = (*owners, path) if isinstance(value, Module) else owners
            inside = [(key, one) for key, one in _contents(value) if isinstance(one, _WALKED)]
            stack.extend((one, _join(path, key), value, owners) for key, one in reversed(inside))


def _contents(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, Module):
        return vars(value).items()
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple) else ()


def _join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else f"{key}"


def _warn_if_from_pytorch(root: Module, state: Mapping[str, Any]) -> None:
    """PyTorch's `Linear` has the transposed weight, which fits without an error if it is square."""
    if not any(type(value).__module__.partition(".")[0] == "torch" for value in state.values()):
        return
    for path, module in modules_of(root):
        shape: Any = getattr(state.get(name := _join(path, "weight")), "shape", ())
        if type(module).__name__ == "Linear" and len(shape) == 2 and shape[0] == shape[1]:
            warnings.warn(
                f"[load] {name} is a PyTorch tensor, and was loaded as it is. If it comes from a "
                "torch.nn.Linear it needs transposing: load it with plait.torch.load_state",
                stacklevel=3,
            )
            return


def _warn_if_left_out(members: list[_Member], listed: Iterable[Parameter]) -> None:
    """A set has no order to name parameters by, and saved files have never had a deque's."""
    found = set(map(id, listed))
    for member in members:
        if isinstance(member.value, _NOT_SEARCHED) and member.is_first:
            inside = (one.value for one in _walk(list(member.value)))
            if any(isinstance(value, Parameter) and id(value) not in found for value in inside):
                warnings.warn(
                    f"[Module] {member.path} is a {type(member.value).__name__}, so the parameters "
                    "in it will not be trained or saved. Keep them in a list or a dict",
                    stacklevel=3,
                )


def _is_weights(member: _Member) -> bool:
    holder, attribute = member.holder, member.path.rpartition(".")[2]
    constant = isinstance(holder, Module) and attribute in holder._frozen_attributes()
    return constant or isinstance(member.value, Parameter)


def _outline(root: Module) -> str:
    """A line for each module, with the shapes of its own weights and the size of all inside it."""
    members = [m for m in _walk(root) if isinstance(m.value, Module) or _is_weights(m)]
    own: dict[str, list[str]] = {member.path: [] for member in members}
    inside: dict[str, list[Any]] = {member.path: [] for member in members}
    for member in members:
        if isinstance(member.value, Tensor):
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


def _own_name(member: _Member) -> str:
    """Its path from the nearest module that it is inside."""
    return member.path.removeprefix(f"{member.owners[-1]}.")


def _size(weights: list[Any]) -> str:
    total = sum(one.size for one in weights)
    frozen = sum(one.size for one in weights if not getattr(one, "requires_grad", False))
    if not total:
        return ""
    note = "" if not frozen else " (frozen)" if frozen == total else f" ({frozen:,} frozen)"
    return f" with {total:,} weights{note}"
