"""Which weights a cache is computed from, so that it is never mixed with others."""

import weakref

from plait import _core
from plait.engine import Parameter, Tensor
from plait.engine.internal import NarrowParameter, is_pure
from plait.nn._members.walk import walk
from plait.nn._module import Module


class Lineage:
    """Stands for one module with one list of parameters, and keeps none of them alive."""

    def __init__(self, owner: weakref.ref[object]) -> None:
        self.owner = owner


class Sources(_core.CacheSources):
    """The parameters under some parts of a module, as they were when it was made.

    Attributes:
        contents: The attributes and items of all that is there, and the methods of its classes.
        is_all_plait_s: Whether no code of the user's is there, which might read anything else.
    """

    def __init__(self, owner: object, parts: tuple[object, ...], earlier: "Sources | None") -> None:
        found = [member.value for member in walk(parts)]
        parameters = [each for each in found if isinstance(each, Parameter)]
        super().__init__(parameters)
        self.parts, self.is_narrow = parts, any(isinstance(p, NarrowParameter) for p in parameters)

        others = [each for each in found if not isinstance(each, Tensor)]
        kinds = set(map(type, others)) - {list, tuple, dict}
        holders = [x if isinstance(x, list | dict) else getattr(x, "__dict__", ()) for x in others]
        holders += [vars(kind).values() for kind in kinds]
        self.contents = tuple(
            (each, dict.copy(each) if isinstance(each, dict) else tuple(each)) for each in holders
        )
        attributes = [x for each in holders if isinstance(each, dict) for x in each.values()]
        self.is_all_plait_s = all(map(_is_plait_s_layer, kinds)) and all(
            isinstance(each, Module | Parameter | list | int | float | None) for each in attributes
        )

        self._addresses: list[int] = list(map(id, parameters))  # `contents` keeps them alive.
        if earlier and earlier._addresses == self._addresses:
            self.lineage: Lineage = earlier.lineage
        else:
            key, known = id(owner), _known
            self.lineage = Lineage(weakref.ref(owner, lambda _: known.pop(key, None)))


def _is_plait_s_layer(kind: type) -> bool:
    """A class whose `__call__` the user has replaced is not."""
    call = vars(kind).get("__call__")
    is_own = call is None or getattr(call, "__globals__", {}).get("__name__") == kind.__module__
    return kind.__module__.startswith("plait.") and (is_own or is_pure(call))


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
