"""Values that a graph computes and that outlive it, such as caches."""

import weakref
from typing import Protocol

from plait import _core


class Dependant(Protocol):
    def _graph_has_computed(self) -> bool:
        """Gives whether it needs the graph no longer."""

    def _graph_will_close(self) -> None: ...


class Dependants:
    """Those of one graph. They hold the graph, so it holds them weakly."""

    def __init__(self) -> None:
        self._until_computed: list[weakref.ref[Dependant]] = []
        self._until_closed: weakref.WeakSet[Dependant] = weakref.WeakSet()
        self._is_hooked = False

    def add(self, graph: _core.Graph, dependant: Dependant, until_computed: bool) -> None:
        if not until_computed:
            return self._until_closed.add(dependant)
        self._until_computed.append(weakref.ref(dependant))
        if not self._is_hooked:
            self._is_hooked = True
            graph._after_computing(self._after_computing)

    def before_closing(self, graph: _core.Graph) -> None:
        if any(reference() is not None for reference in self._until_computed):
            graph._evaluate()
        for dependant in list(self._until_closed):
            dependant._graph_will_close()

    def _after_computing(self) -> None:
        waiting, unready = self._until_computed, []
        try:
            while True:  # Other threads may be adding and taking too.
                dependant = (reference := waiting.pop())()
                if dependant is not None and not dependant._graph_has_computed():
                    unready.append(reference)
        except IndexError:
            waiting += unready
