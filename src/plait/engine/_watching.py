"""Which attributes of modules a trace has used, so that setting one can make it stale."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

Attribute = tuple[int, str]  # The `id` of an object, and a name.
# Every call compares the items of a watched list, so one as long as a vocabulary is left out.
_MOST_ITEMS = 256


class _Watcher(Protocol):
    _watched: set[Attribute]

    def _attribute_changed(self, attribute: Attribute) -> None: ...


# By `id`. Unlike a WeakSet, this can be listed while another thread adds to it.
watchers: "weakref.WeakValueDictionary[int, _Watcher]" = weakref.WeakValueDictionary()
# The reads of each trace that is under way, on any thread. Another thread's reads do no harm.
_under_way: dict[int, dict[Attribute, object]] = {}
_lock = threading.RLock()


class Watched:
    """A base for classes whose attributes compiled functions follow."""

    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            attribute_changed(self, name)

        def __delattr__(self, name):
            super().__delattr__(name)
            attribute_changed(self, name)


def attribute_changed(owner: object, name: str) -> None:
    """Drop the traces that used it. Call this after setting one through `object.__setattr__`."""
    attribute = id(owner), name
    for reference in watchers.valuerefs():
        if (watcher := reference()) is not None and attribute in watcher._watched:
            watcher._attribute_changed(attribute)


def _noting_getattribute(self: Watched, name: str) -> Any:
    value = None
    try:
        return (value := object.__getattribute__(self, name))
    finally:  # An attribute that is missing may be set later.
        for reads in list(_under_way.values()):
            reads[id(self), name] = value


def containers_in(values: Iterable[object], depth: int = 4) -> Iterator[list[Any] | dict[Any, Any]]:
    """The lists and dicts among `values` and inside them, such as a list of layers.

    A dataclass counts as the dict of its fields.
    """
    for value in values if depth else ():
        if dataclasses.is_dataclass(value) and not isinstance(value, type | Watched):
            value = getattr(value, "__dict__", None)
        if isinstance(value, list | tuple | dict) and len(value) <= _MOST_ITEMS:
            if not isinstance(value, tuple):
                yield value
            items = list(value.values() if isinstance(value, dict) else value)
            yield from containers_in(items, depth - 1)


@contextlib.contextmanager
def noting_reads(enabled: bool) -> Iterator[dict[Attribute, object]]:
    """The hook is in place only while something is traced, since it slows every attribute."""
    reads: dict[Attribute, object] = {}
    if not enabled:
        yield reads
        return
    try:
        with _lock:
            _under_way[id(reads)] = reads
            Watched.__getattribute__ = _noting_getattribute  # type: ignore[method-assign, assignment]
        yield reads
    finally:
        with _lock:
            _under_way.pop(id(reads), None)
            if not _under_way and "__getattribute__" in vars(Watched):
                del Watched.__getattribute__
