"""The search for everything in a module, whatever holds it."""

import functools
import types
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

from plait import _core
from plait.engine import Parameter, Tensor
from plait.engine.internal import Wrapper, unwrapped
from plait.nn._members import holders
from plait.nn._members.torch_parts import is_wrapper, torch_classes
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


_LEAVES = (Tensor, KeptElsewhere)
_ALL_NAMED = (*_LEAVES, Walked, list, tuple)
_ALWAYS_SEARCHED = (*_LEAVES, Walked, Wrapper)
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_MANY = 64  # A container of so many items is sifted in bulk first.
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)


def walk(root: object) -> list[Member]:
    """All that `root` holds. It raises if a parameter there can be given no name.

    What lies in modules, lists, tuples and dicts comes first, depth first. So another reference to
    a layer, as from a closure, changes neither its name nor its place in the order.
    """
    search = _Search(root)
    for holder in search.members:  # The list grows as each holder is opened.
        if holder.is_first and not isinstance(holder.value, _LEAVES):
            search.open(holder)
    search.refuse_trainers()
    for holder in search.members:
        if type(holder.value) is Tensor:
            search.refuse_hidden(holder)
        elif holder.is_first and not isinstance(holder.value, _ALL_NAMED):
            search.refuse_nameless(holder)
    return search.members


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else f"{key}"


class _Search:
    def __init__(self, root: object) -> None:
        self._root = unwrapped(root)
        self._first_paths: dict[int, str] = {}
        self._looked_into: set[int] = set()
        # For each path that leads through other objects than plain ones, the path of the first.
        self._outermost: dict[str, str] = {}
        self._with_root: set[str] = set()  # Those of these objects that refer back to the root.
        self._sieve = holders.Sieve(*_ALWAYS_SEARCHED, *torch_classes())
        self.members = self._plain_members(root, "", (), self._first_paths)

    def _plain_members(
        self, start: object, path: str, owners: tuple[str, ...], first_paths: dict[int, str]
    ) -> list[Member]:
        """What is reached a second time is given again, but its contents are not."""
        members, stack = [], [(start, path, owners)]
        while stack:
            value, path, owners = stack.pop()
            is_first = (key := id(value := unwrapped(value))) not in first_paths
            members.append(Member(value, path, first_paths.setdefault(key, path), owners, is_first))
            if is_first and not isinstance(value, _LEAVES):
                owners = (*owners, path) if isinstance(value, Walked) else owners
                stack += [
                    (one, join(path, name), owners)
                    for name, one in _plain_contents(value)
                    if type(one) not in holders.ATOMS and self._is_searched(one)
                ][::-1]
        return members

    def _is_searched(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, _ALWAYS_SEARCHED) or is_wrapper(value):
            return True
        if issubclass(kind, _CONTAINERS):
            return len(value) < _MANY or not self._sieve.clears(value)
        if not holders.may_hold_objects(value):
            return False
        # plait's other objects, such as optimizers and graphs, use weights but do not own them.
        kinds = [value] if kind is types.FunctionType else kind.__mro__[:-1]
        return not any(map(holders.is_plaits, kinds))

    def open(self, holder: Member) -> None:
        """Add what it holds in other ways than a plain walk follows."""
        if not (contents := list(_other_contents(holder.value))):
            return
        is_module, is_function = (isinstance(holder.value, one) for one in (Walked, _FUNCTIONS))
        owners = (*holder.owners, holder.path) if is_module else holder.owners
        outermost = self._outermost.get(holder.path, None if is_module else holder.path)
        for key, value in contents:
            is_indirect = is_function or is_module  # As a class's list of its instances is.
            if not self._is_searched(value) or (is_indirect and self._is_outer_model(value)):
                continue
            path = join(holder.path, key)
            for member in self._plain_members(value, path, owners, self._first_paths):
                if member.is_first:
                    self.members.append(member)
                if member.is_first and outermost is not None:
                    self._outermost[member.path] = outermost
                elif member.value is self._root and outermost and not is_function:
                    self._with_root.add(outermost)

    def _is_outer_model(self, value: object) -> bool:
        """A layer's callback may refer to the model around it, which is no part of the layer."""
        are_modules = isinstance(value, Walked | list | dict) and isinstance(self._root, Walked)
        is_new = are_modules and id(value) not in self._first_paths
        inside = self._plain_members(value, "", (), {}) if is_new else ()
        return any(member.value is self._root for member in inside)

    def refuse_trainers(self) -> None:
        """A trainer that a model refers to may hold other models, such as a discriminator."""
        for value, path, *_ in self.members if self._with_root else ():
            if isinstance(value, Parameter) and self._outermost.get(path) in self._with_root:
                raise ValueError(
                    f"[Module] expected {self._outermost[path]} to be a part of the model, got an "
                    f"object that holds both the model and {path}; make it a Module if that is to "
                    "be trained and saved too, and otherwise refer to it through weakref.ref"
                )

    def refuse_hidden(self, holder: Member) -> None:
        behind = _core.tie(cast(Tensor, holder.value))
        strays = [one for one in behind if id(one) not in self._first_paths]
        if not all(getattr(one, "_has_module", True) for one in strays):
            raise ValueError(
                f"[Module] expected {holder.path} to be a parameter, got a tensor computed from "
                "one that no module holds; wrap it in plait.Parameter to train it, or in "
                "plait.tensor for a constant"
            )

    def refuse_nameless(self, holder: Member) -> None:
        waiting = [holder.value]
        while waiting:
            if isinstance(value := waiting.pop(), (Parameter, KeptElsewhere)):
                raise ValueError(
                    f"[Module] expected weights that can be named, got some that only "
                    f"{holder.path or 'the model'}, a {type(holder.value).__name__}, refers to; "
                    "keep their layer in an attribute, a list or a dict's values too"
                )
            for one in _all_contents(value):
                if id(one) in self._first_paths or id(one) in self._looked_into:
                    continue
                if not self._is_searched(one) or id(one := unwrapped(one)) in self._first_paths:
                    continue
                if not self._is_outer_model(one):
                    self._looked_into.add(id(one))
                    waiting.append(one)


def _plain_contents(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, Walked):
        return vars(value).items()
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple) else ()


def _other_contents(value: object) -> Iterable[tuple[object, object]]:
    if type(value) in (list, tuple, dict) or is_wrapper(value):
        return ()
    if not isinstance(value, Walked):
        return holders.named_contents(value)
    return [*holders.slots_of(value), *holders.class_attributes(value)]


def _all_contents(value: object) -> Iterable[object]:
    if isinstance(value, _LEAVES) or is_wrapper(value):
        return ()
    return [*holders.all_contents(value), *(one for _, one in _other_contents(value))]
