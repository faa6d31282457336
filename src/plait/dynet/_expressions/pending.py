"""The gradients that `backward` has added and `update` has not yet taken."""

import weakref
from collections.abc import Callable, Collection
from typing import Any

from plait import _core
from plait._base import Array, Lock
from plait.engine import Gradients, Tensor
from plait.engine.internal import Entry, from_entries


class Pending:
    """Accumulated gradients. A collection and all of its subcollections share one of these."""

    def __init__(self) -> None:
        self._lock, self._gradients = Lock(), Gradients()

    def add(self, gradients: Gradients) -> None:
        with self._lock:
            self._gradients = self._gradients + gradients if self._gradients else gradients

    def take(self, only: Collection[Any] | None = None) -> Gradients:
        with self._lock:
            taken = self._gradients
            if only is None:
                self._gradients = Gradients()
                return taken
            left = dict(taken._entries)
            entries = {parameter: left.pop(parameter) for parameter in only if parameter in left}
            self._gradients = from_entries(left, taken._graphs)
        return from_entries(entries, taken._graphs)

    def read(self, parameter: Any) -> Array | None:
        gradients = self._gradients
        return gradients[parameter]._read() if parameter in gradients else None

    def change(self, parameter: Any, changed: Callable[[Entry | None], Entry | None]) -> None:
        with self._lock:
            entries = dict(self._gradients._entries)
            if (entry := changed(entries.pop(parameter, None))) is not None:
                entries[parameter] = entry
            self._gradients = from_entries(entries, self._gradients._graphs)


def add_gradients_of(loss: _core.Handle) -> None:
    by_owner: dict[Pending, dict[Any, Entry]] = {}
    for parameter, rows, values, squares in _core.backward(Tensor, "grad", [loss], [None], [])[0]:
        by_owner.setdefault(parameter._pending, {})[parameter] = Entry(rows, values, squares)
    for pending, entries in by_owner.items():
        pending.add(from_entries(entries, [weakref.ref(loss._graph)]))
