"""Notices that an example has changed a module's list, dict, set or array in place.

Nothing reports such a change, so the containers of the user's modules are compared with shallow
copies whenever an example's turn ends. Most models have a few short lists, or none.
"""

import dataclasses
import functools
import itertools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from plait import _core
from plait._base import Lock
from plait.engine._isolation.blame import overwritten

# Comparing more at every read would cost what batching saves. So unless the examples' code may
# overwrite it, a larger container is compared by its length, and a larger array not at all.
_MOST_ITEMS, _MOST_BYTES, _MOST_IN_ONE_ATTRIBUTE = 256, 16384, 16
_CONTAINERS = (list, dict, set, deque)
# After a change, examples run one at a time until so many in a row have made none.
_QUIET_EXAMPLES = 1024


class _Modules:
    alive: ClassVar[weakref.WeakValueDictionary[int, Any]] = weakref.WeakValueDictionary()
    # The attributes that hold containers. None once that has to be found out again.
    holders: "list[tuple[weakref.ref[Any], str]] | None" = None
    lock = Lock()


def note_containers(module: object) -> None:
    """It is new, or has a new attribute. plait's own layers keep no state."""
    kind = type(module)
    if kind.__name__ == "Module" or not kind.__module__.startswith("plait."):
        with _Modules.lock:
            _Modules.alive[id(module)], _Modules.holders = module, None


def _holders_among(modules: Iterable[object]) -> "list[tuple[weakref.ref[Any], str]]":
    attributes = [(one, name, value) for one in modules for name, value in vars(one).copy().items()]
    return [(weakref.ref(one), name) for one, name, value in attributes if is_holder(value)]


def is_holder(value: object) -> bool:
    """Whether it is a container, or a plain object such as a dataclass."""
    kind: Any = type(value)
    return _holds_state(kind)


@functools.lru_cache(256)
def _holds_state(kind: type) -> bool:
    """A library's objects, such as tokenizers and loggers, keep caches that change no result."""
    if issubclass(kind, (*_CONTAINERS, tuple, np.ndarray, SimpleNamespace)):
        return True
    if not kind.__dictoffset__ or issubclass(kind, type):
        return False
    if any(base.__module__.startswith(("plait.", "torch.")) for base in kind.__mro__):
        return False
    if kind.__module__.partition(".")[0] in (*sys.stdlib_module_names, "plait"):
        return False
    path = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return dataclasses.is_dataclass(kind) or "site-packages" not in path


def _containers_in(
    value: Any, name: str, is_overwritten: Callable[[str], bool]
) -> Iterator[tuple[Any, Any]]:
    """Itself and those inside it, with their contents as `_core.are_unchanged` takes them."""
    waiting, seen = [(value, name)], set[int]()
    for value, name in waiting:
        if id(value) in seen or (len(seen) >= _MOST_IN_ONE_ATTRIBUTE and not is_overwritten(name)):
            continue
        seen.add(id(value))
        if isinstance(value, np.ndarray):
            is_plain = value.flags.writeable and not value.dtype.hasobject
            if is_plain and (value.nbytes <= _MOST_BYTES or is_overwritten(name)):
                yield value, value.tobytes()
            continue
        container = value if isinstance(value, (*_CONTAINERS, tuple)) else vars(value)
        is_copied = len(container) <= _MOST_ITEMS or is_overwritten(name)
        if not is_copied or (kept := _copy_of(container)) is None:
            yield container, len(container)
            continue
        if not isinstance(container, tuple):
            yield container, kept
        items = kept.values() if isinstance(kept, dict) else kept
        if kinds := {kind for kind in set(map(type, items)) if _holds_state(kind)}:
            names = itertools.repeat(name) if container is value else kept
            waiting += [pair for pair in zip(items, names, strict=False) if type(pair[0]) in kinds]


def _copy_of(container: Any) -> dict[Any, Any] | tuple[Any, ...] | None:
    try:
        return dict(dict.items(container)) if isinstance(container, dict) else tuple(container)
    except RuntimeError:  # Another thread has changed it meanwhile.
        return None


class Watched(NamedTuple):
    """A container, as it was when the current turn began."""

    container: Any
    contents: Any
    owner: "weakref.ref[Any]"
    name: str

    def is_unchanged(self) -> bool:
        return _core.are_unchanged(((self.container, self.contents),))

    def take_back(self) -> Callable[[], None] | None:
        """Undo the change, and give a function that makes it again. None if it cannot be undone."""
        container, old = self.container, self.contents
        if isinstance(container, np.ndarray):
            values = container.copy()
            container[...] = np.frombuffer(old, container.dtype).reshape(container.shape)
            return lambda: np.copyto(container, values)
        new = list(container.items() if isinstance(container, dict) else container)
        if isinstance(old, int):  # Only additions at its end can be told from the rest.
            if len(new) < old or not isinstance(container, list | dict):
                return None
            _refill(container, new[:old])
        else:
            _refill(container, old.items() if isinstance(old, dict) else old)
        return lambda: _refill(container, new)


def _refill(container: Any, items: Iterable[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in items:
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


class Watch:
    """The containers that one thread's examples share.

    Args:
        function: What the examples run.
        others: Modules to watch as well, which `note_containers` has not been given.
        is_idle: Whether the examples run one at a time, so that there is nothing to watch.

    Attributes:
        pairs: Each container with its contents, for `_core.are_unchanged`.
        changed: The name of what an example has changed lately, if one has.
    """

    def __init__(self, function: object, others: Iterable[object], is_idle: bool) -> None:
        self._function, self._others, self._is_idle = function, _holders_among(others), is_idle
        self._overwritten: set[str] | None = None
        self.changed: str | None = None
        self._quiet = 0
        self.forget()

    def forget(self) -> None:
        """Let go of the containers, while no example runs."""
        self._holders: object = ()
        self._watched: list[Watched] = []
        self.pairs: tuple[tuple[Any, Any], ...] = ()

    def refresh(self) -> None:
        """Take the containers as they are now. Other code may have changed them."""
        if self._is_idle or (self._holders is _Modules.holders and _core.are_unchanged(self.pairs)):
            return
        with _Modules.lock:
            if _Modules.holders is None:
                _Modules.holders = _holders_among(list(_Modules.alive.values()))
            self._holders = holders = _Modules.holders
        self._watched = [
            Watched(container, contents, owner, name)
            for owner, name in holders + self._others
            if is_holder(value := getattr(owner(), "__dict__", {}).get(name))
            for container, contents in _containers_in(value, name, self._is_overwritten)
        ]
        self.pairs = tuple([each[:2] for each in self._watched])

    def _is_overwritten(self, name: str) -> bool:
        if self._overwritten is None:
            owners = [owner() for owner, _ in [*(_Modules.holders or ()), *self._others]]
            self._overwritten = overwritten([self._function, *owners])
        return name in self._overwritten

    def changes(self) -> list[Watched]:
        """Those that differ since the last `refresh`, each once."""
        found = {id(one.container): one for one in self._watched if one.owner() is not None}
        return [one for one in found.values() if not one.is_unchanged()]

    def note_change(self, name: str) -> None:
        self.changed, self._quiet = name, 0

    def count_example(self) -> str | None:
        """One is starting. Gives `changed`."""
        self._quiet += 1
        if self._quiet > _QUIET_EXAMPLES:
            self.changed = None
        return self.changed
