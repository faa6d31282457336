"""What keeps the examples of `plait.map` and `Batcher` from changing each other's results.

Examples take turns at their reads. One that changes something that others can see, such as a
module's attribute, does so as it would in a loop: once the earlier examples have ended, and with no
more pauses until its own end.
"""

import dis
import functools
import inspect
import itertools
import weakref
from dataclasses import dataclass
from types import CodeType
from typing import Any

from plait import _core
from plait._base import Lock

_ABSENT = object()
_Key = tuple[int, str]  # The `id` of an object, and the name of an attribute.
_Stack = list[tuple[CodeType, int]]  # Each frame's code, and how far it has got.


@dataclass
class _Attribute:
    """One that some example has set."""

    owner: "weakref.ref[Any]"
    is_held: bool = False  # By an example that is still running.
    changed_at: int = -1
    thread: int = 0


class _Changes:
    attributes: dict[_Key, _Attribute] = {}  # noqa: RUF012
    clock = itertools.count()
    latest = -1
    lock = Lock()


class Isolation:
    """One example's part in that. A subclass says how it pauses."""

    __slots__ = (
        "_assumed",
        "_held",
        "_made",
        "_outer",
        "_paused_at",
        "_shared_weights",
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
        self.changed: str | None = None  # What it has changed that others would see if it paused.
        self._started = _Changes.latest
        self._held: dict[_Key, tuple[object, object]] = {}  # With the owner and the old value.
        self._assumed: dict[_Key, tuple[object, object]] = {}  # Set to the value that they had.
        self._made: set[int] = set()
        self._paused_at: _Stack = []  # Where it was while others changed attributes.
        self._shared_weights: _core.Graph | None = None

    def end(self) -> None:
        if self._outer is not None and self.changed:
            self._outer.changed = self.changed
        if self._shared_weights is not None:
            self.graph._share_weights_of(self._shared_weights, open=False)
        del self.graph, self._outer, self._assumed, self._shared_weights
        while self._held:
            self._release(next(iter(self._held)))

    def _pause(self, until_first: bool) -> None:
        """Let the others run: for a round, or until all the earlier ones have ended."""
        raise NotImplementedError

    def _keep_weights(self) -> _core.Graph:
        """An empty graph that holds the version of the weights which its own graph reads."""
        raise NotImplementedError

    def pause(self, until_first: bool = False) -> None:
        has_stepped, latest = self.own_step != _core.last_own_step(), _Changes.latest
        self._pause(until_first)
        self.own_step = -1 if has_stepped else _core.last_own_step()
        if latest == _Changes.latest:
            return
        self._paused_at += _stack()
        assumed, self._assumed = self._assumed, {}
        for (_, name), (owner, value) in assumed.items():
            setattr(owner, name, value)

    def graph_to_follow(self) -> _core.Graph | None:
        """The graph whose version of the weights it sees, unless it has changed them itself."""
        return self.graph if self.own_step == _core.last_own_step() else None

    def see_own_step(self) -> None:
        """Its graph reads the newest weights until it ends. The others then get theirs back."""
        if not hasattr(self, "graph") or self.own_step == _core.last_own_step():
            return
        if self._outer is not None:
            self._outer.see_own_step()
        if self._outer is None or self._outer.graph is not self.graph:
            self._shared_weights = self._shared_weights or self._keep_weights()
            self.graph._renew_weights()
        self.own_step, self.changed = _core.last_own_step(), self.changed or "the weights"

    def before_setting(self, owner: object, name: str, value: object) -> None:
        key = id(owner), name
        if key in self._held or id(owner) in self._made or not self.has_company:
            return
        is_flag = isinstance(owner, _core.Handle)
        if _value_of(owner, name) is value and not _is_held(key):
            self._assumed[key] = owner, value
            return
        self._assumed.pop(key, None)
        if self.changed is None and not is_flag:  # A parameter is frozen only for a moment.
            self.pause(until_first=True)
        with _Changes.lock:
            if (attribute := _Changes.attributes.get(key)) is None:
                reference = weakref.ref(owner, lambda _: _Changes.attributes.pop(key, None))
                attribute = _Changes.attributes[key] = _Attribute(reference)
            if attribute.is_held or self._may_be_stale(attribute, owner, name):
                raise RuntimeError(
                    f"[map] expected examples that run together not to set the same attribute, got "
                    f"two that set {type(owner).__name__}.{name}; keep the value in a local "
                    "variable, or run one example at a time, with a batch of 1 on one thread"
                )
            attribute.is_held = True
        self._held[key] = owner, _value_of(owner, name)
        self.changed = f"{type(owner).__name__}.{name}"

    def _may_be_stale(self, attribute: _Attribute, owner: object, name: str) -> bool:
        """Whether it may have read the attribute before another example changed it."""
        if attribute.changed_at <= self._started:
            return False
        if attribute.thread != _core.thread_number():
            return True
        if any(_first_read(code, name) < offset for code, offset in self._paused_at):
            return True
        # A method may have read it and returned.
        running = {code for code, _ in (*self._paused_at, *_stack())}
        members = [one for kind in type(owner).__mro__ for one in vars(kind).values()]
        methods = [one.fget if isinstance(one, property) else one for one in members]
        codes = {one.__code__ for one in methods if inspect.isfunction(one)} - running
        return any(_first_read(code, name) < len(code.co_code) for code in codes)

    def release_if_restored(self, owner: object, name: str, value: object) -> None:
        if self._held.get(key := (id(owner), name), (None, _ABSENT))[1] is value:
            self._release(key)
            self.changed = self.changed if self._held or self._shared_weights else None

    def _release(self, key: _Key) -> None:
        owner, old = self._held.pop(key)
        attribute = _Changes.attributes[key]
        if _value_of(owner, key[1]) is not old:
            attribute.changed_at = _Changes.latest = next(_Changes.clock)
            attribute.thread = _core.thread_number()
        attribute.is_held = False


def current_example() -> Isolation | None:
    entry = _core.example_stream.get()
    if entry is None or entry[1] != _core.thread_number() or not hasattr(entry[2], "graph"):
        return None
    example: Isolation = entry[2]
    return example


def _is_held(key: _Key) -> bool:
    return (attribute := _Changes.attributes.get(key)) is not None and attribute.is_held


def _value_of(owner: object, name: str) -> object:
    if isinstance(owner, _core.Handle):
        return _core.requires_grad(owner)
    return vars(owner).get(name, _ABSENT)


def _stack() -> _Stack:
    frames, frame = [], inspect.currentframe()
    while frame and (frame := frame.f_back):
        frames.append((frame.f_code, frame.f_lasti))
    return frames


@functools.lru_cache(1024)
def _first_read(code: CodeType, name: str) -> int:
    """Where the code first reads an attribute of that name, or else where it ends."""
    instructions = dis.get_instructions(code) if name in (*code.co_names, *code.co_consts) else ()
    reads = (one for one in instructions if one.argval == name and one.opname != "STORE_ATTR")
    return next((one.offset for one in reads), len(code.co_code))


def set_requires_grad(parameter: _core.Handle, value: bool) -> None:
    example = current_example()
    if example is not None and value != _core.requires_grad(parameter):
        example.before_setting(parameter, "requires_grad", value)
    _core.set_requires_grad(parameter, value)
    if example is not None:
        example.release_if_restored(parameter, "requires_grad", value)
