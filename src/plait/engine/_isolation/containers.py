"""Notices that an example has changed a module's list, dict, set or array in place.

Nothing reports such a change, so the containers of the user's modules are compared with shallow
copies whenever an example's turn ends. Most models have a few short lists, or none.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, ClassVar, NamedTuple

import numpy as np

from plait import _core
from plait._base import Lock

# Comparing more at every read would cost what batching saves. A larger container is compared by
# its length, and a larger array not at all.
_MOST_ITEMS, _MOST_BYTES, _MOST_IN_ONE_ATTRIBUTE = 256, 16384, 16
_CONTAINERS = (list, dict, set, deque)
_LIBRARIES = ("plait", "torch", "logging", "threading")  # Their objects hold no state of a model.
# After a change, examples run one at a time until so many in a row have made none.
_QUIET_EXAMPLES = 1024


class _Modules:
    alive: "ClassVar[weakref.WeakValueDictionary[int, Any]]" = weakref.WeakValueDictionary()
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
    kind = type(value)
    if issubclass(kind, (*_CONTAINERS, tuple, np.ndarray)):
        return True
    if not kind.__dictoffset__ or issubclass(kind, (type, ModuleType, FunctionType)):
        return False
    return not any(base.__module__.partition(".")[0] in _LIBRARIES for base in kind.__mro__)


def _containers_in(value: Any) -> Iterator[Any]:
    """Itself, and the first few inside it."""
    waiting = [value]
    for value in itertools.islice(waiting, _MOST_IN_ONE_ATTRIBUTE):
        if isinstance(value, np.ndarray):
            yield from [value] * (value.nbytes <= _MOST_BYTES and value.flags.writeable)
            continue
        container = value if isinstance(value, (*_CONTAINERS, tuple)) else vars(value)
        if not isinstance(container, tuple):
            yield container
        if len(container) <= _MOST_ITEMS:
            items = list(container.values() if isinstance(container, dict) else container)
            kinds = {kind for kind, one in {type(x): x for x in items}.items() if is_holder(one)}
            waiting += [item for item in items if type(item) in kinds] if kinds else ()


def _contents(container: Any) -> Any:
    """In the form that `_core.are_unchanged` takes."""
    if isinstance(container, np.ndarray):
        return container.tobytes()
    if len(container) > _MOST_ITEMS:
        return len(container)
    return dict.copy(container) if isinstance(container, dict) else tuple(container)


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
        others: Modules to watch as well, which `note_containers` has not been given.
        is_idle: Whether the examples run one at a time, so that there is nothing to watch.

    Attributes:
        pairs: Each container with its contents, for `_core.are_unchanged`.
        changed: The name of what an example has changed lately, if one has.
    """

    def __init__(self, others: Iterable[object], is_idle: bool) -> None:
        self._others, self._is_idle = _holders_among(others), is_idle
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
            Watched(container, _contents(container), owner, name)
            for owner, name in holders + self._others
            if is_holder(value := getattr(owner(), "__dict__", {}).get(name))
            for container in _containers_in(value)
        ]
        self.pairs = tuple([each[:2] for each in self._watched])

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
