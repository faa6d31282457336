"""The search for everything in a module, whatever holds it."""

import functools
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from plait.engine import Parameter, Tensor
from plait.engine.internal import Compiled
from plait.nn import _holders
from plait.saving.internal import KeptElsewhere


class Walked:
    """The base of `Module`, by which the walk knows one."""


class Member(NamedTuple):
    """Something that a walk through a module has come to."""

    value: object
    path: str
    first_path: str  # Another path, if the walk has been here before.
    owners: tuple[str, ...]  # The paths of the modules that it is inside, outermost first.
    is_first: bool


_PLAIN = (Tensor, Walked, KeptElsewhere, list, tuple, dict)
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)


def walk(root: object) -> list[Member]:
    """All that `root` holds. It raises if a parameter there can be given no name.

    What lies in modules, lists, tuples and dicts comes first, depth first. So another reference to
    a layer, as from a closure, changes neither its name nor its place in the order.
    """
    search = _Search(root)
    for holder in search.members:  # The list grows as each holder is opened.
        if holder.is_first:
            search.open(holder)
    for holder in search.members:
        if holder.is_first:
            search.refuse_nameless(holder)
    return search.members


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else f"{key}"


def unwrapped(value: object) -> object:
    """The module or the function itself, if it has been compiled."""
    return value.__wrapped__ if isinstance(value, Compiled) else value


class _Search:
    def __init__(self, root: object) -> None:
        self._root = unwrapped(root)
        self._first_paths: dict[int, str] = {}
        self._looked_into: set[int] = set()
        self.members = list(_plain_members(root, "", (), self._first_paths))

    def open(self, holder: Member) -> None:
        """Add what it holds in other ways than a plain walk follows."""
        owners = holder.owners + ((holder.path,) if isinstance(holder.value, Walked) else ())
        for key, value in _other_contents(holder.value):
            if id(value := unwrapped(value)) in self._first_paths or not _is_searched(value):
                continue
            path = join(holder.path, key)
            if isinstance(holder.value, _FUNCTIONS) and self._is_outer_model(value):
                continue
            found = _plain_members(value, path, owners, self._first_paths)
            self.members += [member for member in found if member.is_first]
        if not isinstance(holder.value, _PLAIN + _FUNCTIONS):
            self._refuse_owner(holder)

    def _is_outer_model(self, value: object) -> bool:
        """A layer's callback may refer to the model around it, which is no part of the layer."""
        are_modules = isinstance(value, Walked) and isinstance(self._root, Walked)
        inside = _plain_members(value, "", (), {}) if are_modules else ()
        return any(member.value is self._root for member in inside)

    def _refuse_owner(self, holder: Member) -> None:
        """A trainer that a model refers to may hold other models, such as a discriminator."""
        if not any(unwrapped(one) is self._root for _, one in _other_contents(holder.value)):
            return
        for member in reversed(self.members):
            if not member.path.startswith(f"{holder.path}."):
                break
            if isinstance(member.value, Parameter):
                raise ValueError(
                    f"[Module] expected {holder.path} to be a part of the model, got an object "
                    f"that holds both the model and {member.path}; make it a Module if that is to "
                    "be trained and saved too, and otherwise refer to it through weakref.ref"
                )

    def refuse_nameless(self, holder: Member) -> None:
        waiting = [holder.value]
        while waiting:
            if isinstance(value := waiting.pop(), Parameter | KeptElsewhere) and (
                value is not holder.value
            ):
                raise ValueError(
                    f"[Module] expected weights that can be named, got some that only "
                    f"{holder.path or 'the model'}, a {type(holder.value).__name__}, refers to; "
                    "keep their layer in an attribute, a list or a dict's values too"
                )
            for one in map(unwrapped, _all_contents(value)):
                if id(one) in self._first_paths or id(one) in self._looked_into:
                    continue
                if _is_searched(one) and not self._is_outer_model(one):
                    self._looked_into.add(id(one))
                    waiting.append(one)


def _plain_members(
    start: object, path: str, owners: tuple[str, ...], first_paths: dict[int, str]
) -> Iterator[Member]:
    """What is reached a second time is given again, but its contents are not."""
    stack = [(start, path, owners)]
    while stack:
        value, path, owners = stack.pop()
        is_first = id(value := unwrapped(value)) not in first_paths
        yield Member(value, path, first_paths.setdefault(id(value), path), owners, is_first)
        if is_first:
            owners = (*owners, path) if isinstance(value, Walked) else owners
            inside = [(key, one) for key, one in _plain_contents(value) if _is_searched(one)]
            stack.extend((one, join(path, key), owners) for key, one in reversed(inside))


def _is_searched(value: object) -> bool:
    if isinstance(value, (Tensor, Walked, KeptElsewhere, Compiled)):
        return True
    if not _holders.may_hold_objects(value):
        return False
    # plait's other objects, such as optimizers and graphs, use weights but do not own them.
    kinds = [value] if isinstance(value, types.FunctionType) else type(value).__mro__
    return isinstance(value, tuple) or not any(map(_holders.is_plaits, kinds))


def _plain_contents(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, Walked):
        return vars(value).items()
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple) else ()


def _other_contents(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, Tensor | KeptElsewhere) or type(value) in (list, tuple, dict):
        return ()
    if not isinstance(value, Walked):
        return _holders.named_contents(value)
    inherited = (item for item in _holders.class_attributes(value) if item[0] not in vars(value))
    return itertools.chain(_holders.named_contents(value), inherited)


def _all_contents(value: object) -> Iterable[object]:
    if isinstance(value, Tensor | KeptElsewhere):
        return ()
    return [*_holders.all_contents(value), *(one for _, one in _other_contents(value))]
