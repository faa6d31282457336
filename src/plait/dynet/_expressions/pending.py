"""The gradients that `backward` has added and `update` has not yet taken. The core keeps them."""

from collections.abc import Iterable, Mapping
from typing import Any

from plait import _core
from plait.engine import Tensor
from plait.engine.internal import Entry


def pending_gradients(parameters: Iterable[_core.Handle], take: bool = False) -> dict[Any, Entry]:
    """Those of the parameters that have one. With `take`, they are pending no longer."""
    found = _core.pending_gradients(Tensor, tuple(parameters), take)
    return {parameter: Entry(rows, values, squares) for parameter, rows, values, squares in found}


def add_pending(entries: Mapping[Any, Entry | _core.GradientSum]) -> None:
    for parameter, entry in entries.items():
        _core.add_pending(parameter, entry)


class Pending:
    """The first release's pickles hold a collection's gradients in one of these."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        add_pending(state["_gradients"]._entries)
