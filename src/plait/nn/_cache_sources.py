"""Which weights a cache is computed from, so that it is never mixed with others."""

import weakref

from plait import _core
from plait.engine import Parameter, Tensor
from plait.engine.internal import NarrowParameter
from plait.nn._members.walk import walk


class Lineage:
    """Stands for one module with one list of parameters, and keeps none of them alive."""

    def __init__(self, owner: weakref.ref[object]) -> None:
        self.owner = owner


class Sources(_core.CacheSources):
    """The parameters under some parts of a module, as they were when it was made."""

    def __init__(self, owner: object, parts: tuple[object, ...], earlier: "Sources | None") -> None:
        found = [member.value for member in walk(parts)]
        parameters = [each for each in found if isinstance(each, Parameter)]
        holders = [
            each if isinstance(each, list | dict) else getattr(each, "__dict__", None)
            for each in found
            if not isinstance(each, Tensor)
        ]
        super().__init__(parameters)
        self.parts, self.is_narrow = parts, any(isinstance(p, NarrowParameter) for p in parameters)
        self.contents = tuple(
            (each, tuple(each) if isinstance(each, list) else dict.copy(each))
            for each in holders
            if isinstance(each, list | dict)
        )
        self._addresses: list[int] = list(map(id, parameters))  # `contents` keeps them alive.
        if earlier and earlier._addresses == self._addresses:
            self.lineage: Lineage = earlier.lineage
        else:
            key, known = id(owner), _known
            self.lineage = Lineage(weakref.ref(owner, lambda _: known.pop(key, None)))


# By the module's id. In the module itself, they would be copied and pickled with it.
_known: dict[int, Sources] = {}


def sources_of(owner: object, parts: tuple[object, ...]) -> Sources:
    """The same object at each call, until something under the parts is replaced."""
    sources = _known.get(id(owner))
    if sources is None:
        return _known.setdefault(id(owner), Sources(owner, parts, None))
    if sources.parts != parts or not _core.are_unchanged(sources.contents):
        sources = _known[id(owner)] = Sources(owner, parts, sources)
    return sources
