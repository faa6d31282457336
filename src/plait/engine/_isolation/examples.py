"""What keeps the examples of `plait.map` and `Batcher` from changing each other's results.

Examples take turns at their reads. One that changes something that others can see, such as a
module's attribute, does so as it would in a loop: once the earlier examples have ended, and with no
more pauses until its own end.
"""

import dis
import functools
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

from plait import _core
from plait._base import Lock
from plait.engine._isolation.blame import may_change
from plait.engine._isolation.containers import Watch, Watched, note_containers

_ABSENT = object()
_Key = tuple[int, str]  # The `id` of an object, and the name of an attribute.
_Values = Mapping[_Key, tuple[object, object]]  # Each attribute's owner, and a value.
_NO_VALUES: _Values = {}
_Frame = tuple[CodeType, int]  # Its code, and how far it has got.


@dataclass
class _Attribute:
    """One that some example has set, or changed in place."""

    owner: "weakref.ref[Any]"
    is_held: bool = False  # By an example that is still running.
    changed_at: int = -1
    thread: int = 0

    def note_change(self) -> None:
        self.changed_at = Changes.latest = next(Changes.clock)
        self.thread = _core.thread_number()


class Changes:
    """Those that examples have made, on any thread."""

    attributes: dict[_Key, _Attribute] = {}  # noqa: RUF012
    clock = itertools.count()
    latest = -1
    lock = Lock()


class Company:
    """What the examples of one thread have in common.

    Args:
        outer: The example that has called this `map`, if one has.
    """

    def __init__(
        self, function: Callable[[Any], Any], batch: int, threads: int, outer: "Isolation | None"
    ) -> None:
        self.function, self.is_batched, self.outer = function, batch > 1, outer
        self.began_alone = threading.active_count() == 1
        # Of `may_change`. Each keeps its owner alive, so that no other gets that id.
        self.verdicts: dict[tuple[int, str, bool], tuple[bool, object]] = {}
        self.has_threads: bool = threads > 1 or bool(outer and outer.company.has_threads)
        self.is_alone: bool = batch == threads == 1 and (outer is None or outer.company.is_alone)
        made = list(outer.made.values()) if outer and outer.made else ()
        self.watch = Watch(function, made, self.is_alone)


class Isolation:
    """One example's part in that. A subclass says how it pauses."""

    __slots__ = (
        "_assumed",
        "_held",
        "_paused_at",
        "_shared_weights",
        "_started",
        "argument",
        "changed",
        "company",
        "graph",
        "made",
        "own_step",
    )
    argument: Any

    def begin(self, graph: _core.Graph, company: Company) -> None:
        self.graph, self.company, self._started = graph, company, Changes.latest
        self.own_step = _core.last_own_step()  # It differs from that once the example has stepped.
        # What it has changed that others would see if it paused.
        self.changed: str | None = company.watch.changed and company.watch.count_example()
        # Most examples change nothing, so these start as shared empty values, and are replaced.
        self._held: _Values = _NO_VALUES  # With the value that each had before.
        self._assumed: _Values = _NO_VALUES  # Set to the value that they had.
        self._paused_at: Sequence[_Frame] = ()  # Where it was while others changed attributes.
        self._shared_weights: _core.Graph | None = None
        self.made: weakref.WeakValueDictionary[int, Any] | None = None  # Its own modules, by `id`.

    def end(self) -> None:
        if self.changed or self.made or self._assumed:
            self._give_up_changes()
        del self.graph, self.company

    def _give_up_changes(self) -> None:
        outer = self.company.outer
        if outer is not None and self.changed:
            outer.changed = self.changed
        if self._shared_weights is not None:
            self.graph._share_weights_of(self._shared_weights, open=False)
        for module in list(self.made.values()) if self.made else ():
            outer.note_made(module) if outer else note_containers(module)
        self._assumed, self._shared_weights, self.made = {}, None, None
        for key in self._held:
            self._release(key)
        self.company.watch.refresh()

    def note_made(self, module: object) -> None:
        if self.made is None:
            self.made = weakref.WeakValueDictionary()
        self.made[id(module)] = module

    def has_made(self, module: object) -> bool:
        return self.made is not None and id(module) in self.made

    def _is_first(self) -> bool:
        """Whether all the earlier examples of its thread have ended."""
        raise NotImplementedError

    def wait_for_memory(self) -> None:
        """A pool has refused it. Let the example that holds the most go first, before a retry."""
        raise NotImplementedError

    def _let_earlier_ones_end(self) -> None:
        raise NotImplementedError

    def _keep_weights(self) -> _core.Graph:
        """An empty graph that holds the version of the weights which its own graph reads."""
        raise NotImplementedError

    def resumed(self, own_step: int, latest: int) -> None:
        """After a pause, before which `last_own_step` and `Changes.latest` had these values."""
        self.own_step = _core.last_own_step() if self.own_step == own_step else -1
        if latest != Changes.latest:
            self._catch_up(latest)

    def _wait_until_first(self) -> None:
        before = _core.last_own_step(), Changes.latest
        self._let_earlier_ones_end()
        self.resumed(*before)

    def _catch_up(self, since: int) -> None:
        """Others have changed something while it was paused."""
        self._paused_at = [*self._paused_at, *_stack()]
        assumed, self._assumed = self._assumed, {}
        for key, attribute in Changes.attributes.copy().items():
            owner, is_near = attribute.owner(), attribute.thread == _core.thread_number()
            is_new = attribute.changed_at > since and is_near and key not in assumed
            is_flag = owner is None or isinstance(owner, _core.Handle)
            if is_new and not is_flag and self._may_be_stale(attribute, owner, key[1]):
                raise _conflict(owner, key[1])
        self.changed = self.changed or (self.company.watch.changed if self._is_first() else None)
        for (_, name), (owner, value) in assumed.items():
            setattr(owner, name, value)

    def end_turn(self) -> None:
        """If it has changed a module's container, give the change its place in a loop's order."""
        company, watch = self.company, self.company.watch
        if _core.are_unchanged(watch.pairs):
            return
        if not (changes := [each for each in watch.changes() if self._is_to_blame(each)]):
            return watch.refresh()
        owner, name = changes[0].owner(), changes[0].name
        try:
            if company.has_threads:
                raise _conflict(owner, name)
            watch.note_change(f"{type(owner).__name__}.{name}")
            if not self._is_first():
                self._change_later(changes)
            self.changed = watch.changed
        finally:
            for change in changes:
                if (module := change.owner()) is not None:
                    _attribute_of(module, change.name).note_change()
            watch.refresh()

    def _is_to_blame(self, change: Watched) -> bool:
        if self.company.began_alone and threading.active_count() == 1:
            return True
        owner, verdicts = change.owner(), self.company.verdicts
        is_inside = change.container is not vars(owner).get(change.name)
        if (key := (id(owner), change.name, is_inside)) not in verdicts:
            roots = self.company.function, self.argument
            verdicts[key] = may_change(roots, owner, change.name, is_inside), owner
        return verdicts[key][0]

    def _change_later(self, changes: list[Watched]) -> None:
        """The earlier examples must not see the changes, and must not make any of their own."""
        # If it is another thread's change after all, that thread must not miss it.
        others = set(threading.enumerate()) - {threading.current_thread()}
        may_undo = all(thread.daemon for thread in others)
        redoes = [change.take_back() if may_undo else None for change in changes]
        if all(redoes):
            self.company.watch.refresh()
            self._wait_until_first()
        for change, redo in zip(changes, redoes, strict=True):
            if redo is None or not (change.is_unchanged() and self._is_first()):
                raise _conflict(change.owner(), change.name)
            redo()

    def graph_to_follow(self) -> _core.Graph | None:
        """The graph whose version of the weights it sees, unless it has changed them itself."""
        return self.graph if self.own_step == _core.last_own_step() else None

    def see_own_step(self) -> None:
        """Its graph reads the newest weights until it ends. The others then get theirs back."""
        if not hasattr(self, "graph") or self.own_step == _core.last_own_step():
            return
        if (outer := self.company.outer) is not None:
            outer.see_own_step()
        if outer is None or outer.graph is not self.graph:
            self._shared_weights = self._shared_weights or self._keep_weights()
            self.graph._renew_weights()
        self.own_step, self.changed = _core.last_own_step(), self.changed or "the weights"

    def before_setting(self, owner: object, name: str, value: object) -> None:
        key = id(owner), name
        if key in self._held or self.has_made(owner) or self.company.is_alone:
            return
        is_flag = isinstance(owner, _core.Handle)
        if _value_of(owner, name) is value and not _is_held(key):
            self._assumed = {**self._assumed, key: (owner, value)}
            return
        self._assumed = {other: pair for other, pair in self._assumed.items() if other != key}
        self.end_turn()
        if self.changed is None and not is_flag:  # A parameter is frozen only for a moment.
            self._wait_until_first()
        attribute = _attribute_of(owner, name)
        with Changes.lock:
            if attribute.is_held or self._may_be_stale(attribute, owner, name):
                raise _conflict(owner, name)
            attribute.is_held = True
        self._held = {**self._held, key: (owner, _value_of(owner, name))}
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
        codes = {code for code in codes if code.co_name != "__init__"}
        return any(_first_read(code, name) < len(code.co_code) for code in codes)

    def release_if_restored(self, owner: object, name: str, value: object) -> None:
        if self._held.get(key := (id(owner), name), (None, _ABSENT))[1] is value:
            self._release(key)
            self.changed = self.changed if self._held or self._shared_weights else None

    def _release(self, key: _Key) -> None:
        owner, old = self._held[key]
        self._held = {other: pair for other, pair in self._held.items() if other != key}
        attribute = Changes.attributes[key]
        if _value_of(owner, key[1]) is not old:
            attribute.note_change()
        attribute.is_held = False


def current_example() -> Isolation | None:
    entry = _core.example_stream.get()
    if entry is None or entry[1] != _core.thread_number() or not hasattr(entry[2], "graph"):
        return None
    example: Isolation = entry[2]
    return example


def _attribute_of(owner: object, name: str) -> _Attribute:
    key = id(owner), name
    reference = weakref.ref(owner, lambda _: Changes.attributes.pop(key, None))
    return Changes.attributes.setdefault(key, _Attribute(reference))


def _conflict(owner: object, name: str) -> RuntimeError:
    return RuntimeError(
        f"[map] expected examples that run together not to share state, got one that changes "
        f"{type(owner).__name__}.{name} while another uses it; keep the value in a local "
        "variable, or run one example at a time, with a batch of 1 on one thread"
    )


def _is_held(key: _Key) -> bool:
    return (attribute := Changes.attributes.get(key)) is not None and attribute.is_held


def _value_of(owner: object, name: str) -> object:
    if isinstance(owner, _core.Handle):
        return _core.requires_grad(owner)
    return vars(owner).get(name, _ABSENT)


def _stack() -> list[_Frame]:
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
