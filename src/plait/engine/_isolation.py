"""What keeps the examples of `plait.map` and `Batcher` from changing each other's results.

Examples take turns at their reads. One that has changed something that others can see, such as a
module's attribute, takes no more turns: it runs to its end, as it would in a loop.
"""

import itertools
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from plait import _core
from plait._base import Lock

_ABSENT = object()
_Key = tuple[int, str]  # The `id` of an object, and the name of an attribute.


@dataclass
class _Attribute:
    """One that some example has set."""

    owner: "weakref.ref[Any]"
    is_held: bool = False  # By an example that is still running.
    changed_at: int = -1


_attributes: dict[_Key, _Attribute] = {}
_clock = itertools.count()
_lock = Lock()


class Isolation:
    """One example's part in that."""

    __slots__ = (
        "_held",
        "_made",
        "_outer",
        "_started",
        "changed",
        "graph",
        "has_company",
        "is_batched",
        "own_step",
    )

    def begin(
        self, graph: _core.Graph, is_batched: bool, threads: int, outer: "Isolation | None"
    ) -> None:
        self.graph, self.is_batched, self._outer = graph, is_batched, outer
        self.has_company: bool = is_batched or threads > 1 or bool(outer and outer.has_company)
        self.own_step = _core.last_own_step()  # It differs from that once the example has stepped.
        self._started = next(_clock)
        self._held: dict[_Key, tuple[object, object]] = {}  # With the owner and the old value.
        self._made: set[int] = set()
        # An attribute that it has set, and that others would see if it paused.
        self.changed: str | None = None

    def end(self) -> None:
        if self._outer is not None and self.changed:
            self._outer.changed = self.changed
        del self.graph, self._outer
        while self._held:
            self._release(next(iter(self._held)))

    def graph_to_follow(self) -> _core.Graph | None:
        """The graph whose version of the weights it sees, unless it has changed them itself."""
        return self.graph if self.own_step == _core.last_own_step() else None

    def hold(self, owner: object, name: str, old: object) -> None:
        key = id(owner), name
        if key in self._held or id(owner) in self._made or not self.has_company:
            return
        with _lock:
            if (attribute := _attributes.get(key)) is None:
                reference = weakref.ref(owner, lambda _: _attributes.pop(key, None))
                attribute = _attributes[key] = _Attribute(reference)
            if attribute.is_held or attribute.changed_at > self._started:
                raise RuntimeError(
                    f"[map] expected examples that run together not to set the same attribute, got "
                    f"two that set {type(owner).__name__}.{name}; keep the value in a local "
                    "variable, or run one example at a time, with a batch of 1 on one thread"
                )
            attribute.is_held = True
        self._held[key] = owner, old
        self.changed = f"{type(owner).__name__}.{name}"

    def release_if_restored(self, owner: object, name: str, value: object) -> None:
        if self._held.get(key := (id(owner), name), (None, _ABSENT))[1] is value:
            self._release(key)
            self.changed = self.changed if self._held else None

    def _release(self, key: _Key) -> None:
        owner, old = self._held.pop(key)
        attribute = _attributes[key]
        if _value_of(owner, key[1]) is not old:
            attribute.changed_at = next(_clock)
        attribute.is_held = False


def current_example() -> Isolation | None:
    entry = _core.example_stream.get()
    if entry is None or entry[1] != _core.thread_number() or not hasattr(entry[2], "graph"):
        return None
    example: Isolation = entry[2]
    return example


def _value_of(owner: object, name: str) -> object:
    return (
        _core.requires_grad(owner)
        if isinstance(owner, _core.Handle)
        else vars(owner).get(name, _ABSENT)
    )


def set_requires_grad(parameter: _core.Handle, value: bool) -> None:
    example = current_example()
    if example is not None and value != _core.requires_grad(parameter):
        example.hold(parameter, "requires_grad", not value)
    _core.set_requires_grad(parameter, value)
    if example is not None:
        example.release_if_restored(parameter, "requires_grad", value)


class Shared:
    """The base of modules, which all examples and all graphs have in common."""

    if not TYPE_CHECKING:  # A type checker would let any misspelt attribute be assigned.

        def __new__(cls, *args, **kwargs):
            if (args or kwargs) and cls.__init__ is object.__init__:
                raise TypeError(f"{cls.__name__}() takes no arguments")
            module = super().__new__(cls)
            if example := current_example():
                example._made.add(id(module))
            return module

        def __setattr__(self, name, value):
            if example := current_example():
                example.hold(self, name, _value_of(self, name))
            if isinstance(value, _core.Handle):
                _core.tie(value)  # `embed.weight.T` must not be left behind by a step.
            super().__setattr__(name, value)

        def __delattr__(self, name):
            if example := current_example():
                example.hold(self, name, _value_of(self, name))
            super().__delattr__(name)
