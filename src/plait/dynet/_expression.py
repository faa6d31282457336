"""DyNet is column-major with the batch last, so its ((r, c), B) is the core's (B, c, r)."""

from typing import Any, NoReturn

import numpy as np

from plait import _core
from plait.dynet._graph import own_graph, start_graph
from plait.engine._arrays import Array, describe
from plait.engine._gradients import from_entries, gradients_of

# The attribute that makes broadcasting pad shapes after the batch axis.
BATCH_FIRST = True


def _refuse(operation: str, value: object) -> NoReturn:
    raise TypeError(f"[{operation}] expected an Expression, got {describe(value)}")


dialect: "_core.Dialect[Expression]" = _core.Dialect(_refuse, own_graph, start_graph)
operation = dialect.operation

_scale = operation("multiply", BATCH_FIRST)


@dialect.adopt
class Expression(_core.Handle):
    __add__ = operation("add", BATCH_FIRST)
    __radd__ = operation("add", BATCH_FIRST, swapped=True)
    __mul__ = operation("column_affine", name="*", numbers=False, otherwise=_scale)
    __rmul__ = _scale

    def dim(self) -> tuple[tuple[int, ...], int]:
        return self._shape[:0:-1], self._shape[0]

    def npvalue(self) -> Array:
        values = self._read()
        return (values if len(values) > 1 else values[0]).T.astype(np.float64)

    def value(self) -> Any:
        if len(self._shape) > 2:
            return self.npvalue()
        return self._item() if self._size == 1 else self._read().ravel().tolist()

    def backward(self) -> None:
        """Add this number's gradients to those that the parameters' collections have pending."""
        gradients = gradients_of(self)
        by_owner: dict[Any, dict[Any, Any]] = {}
        for parameter, entry in gradients._entries.items():
            by_owner.setdefault(parameter._pending, {})[parameter] = entry
        for pending, entries in by_owner.items():
            pending.add(from_entries(entries, gradients._graphs))
