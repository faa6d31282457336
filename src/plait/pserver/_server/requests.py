"""Reading and checking what a request pushes and pulls. Nothing here changes a table."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from plait import _core
from plait._base import Array, describe
from plait.pserver._errors import ProtocolError, non_finite, non_finite_weights, too_large
from plait.pserver._server.storage import Parts, Storage
from plait.pserver._server.updates import LARGEST_FLOAT32, Change, Push
from plait.pserver._wire import ASSIGN, DELETE, DROP, WHOLE, Message, Payload, field

# It takes a table's name, how often that name had been dropped before it, and a part.
FindTable: TypeAlias = Callable[[str, int, int], Storage]

# A table, the ids or `None` for all of a dense block, and the number of rows.
Selection: TypeAlias = tuple[Storage, Array | None, int]


def read_push(message: Message, payload: Payload, find: FindTable, summed: int) -> Push:
    """An entry is the arguments of `find`, a number of rows, and an `Action`.

    Args:
        summed: How many trainers' gradients a round may add up without dividing them.
    """
    push, decays = [], field(message, "decays", dict) if "decays" in message else None
    for name, drops, part, rows, action in entries(message, "push", 5):
        table, ids, rows = _select(name, drops, part, rows, payload, find)
        if action == DROP or (action == DELETE and table.spec.sparse):
            push.append(Change(table, action, ids, payload.floats(0, 0)))
            continue
        values = payload.floats(rows, table.spec.width)
        norm = _core.euclidean_norm(values)
        if not math.isfinite(norm):
            raise non_finite_weights("assign", name) if action == ASSIGN else non_finite(name)
        if action == ASSIGN:
            push.append(Change(table, action, ids, values))
            continue
        growth = summed * max(_checked_rate(action), 1)
        bound = norm if ids is None else norm * math.sqrt(len(ids))
        if bound * growth >= LARGEST_FLOAT32:  # Rare, so it can afford a closer look.
            bound = _largest_sum(ids, values)
            if bound * growth >= LARGEST_FLOAT32:
                raise too_large(name, bound)
        decay = _checked_rate(decays[name]) if decays and name in decays else None
        push.append(Change(table, action, ids, values, bound, decay))
    if len(push) > 1 and len({(c.table, type(c.action)) for c in push}) != len(push):
        raise ProtocolError("[push] expected each table once in a push")
    return push


def read_pulls(message: Message, payload: Payload, find: FindTable, limit: int) -> list[Selection]:
    pulls, size = [], 0
    for name, drops, part, rows in entries(message, "pull", 4):
        table, _, rows = selection = _select(name, drops, part, rows, payload, find)
        pulls.append(selection)
        size += 4 * rows * table.spec.width
    if size > limit:
        raise ValueError(
            f"[pull] expected at most max_frame={limit:,} bytes from one shard, got {size:,}"
        )
    return pulls


def read_stores(message: Message, payload: Payload, find: FindTable) -> list[Selection]:
    """The rows that a trainer pulls from another copy, which this one must store too."""
    return [_select(n, d, p, rows, payload, find) for n, d, p, rows in entries(message, "store", 4)]


def read_rates(message: Message, parts: Parts) -> list[tuple[Storage, float]]:
    """The learning rates that a trainer has set since its last request, of tables that exist."""
    rates = []
    for name, drops, lr in entries(message, "rates", 3):
        for tables in parts.values():
            if type(name) is str and name in tables and tables.drops[name] == drops:
                rates.append((tables[name], _checked_rate(lr)))
    return rates


def read_order(message: Message, streams: int) -> list[list[int]]:
    order = entries(message, "order", 2)
    for place, step in order:
        if type(place) is not int or type(step) is not int or not 0 <= place < streams:
            raise ProtocolError(f"[pserver] expected an order of commits, got {describe(order)}")
    return order


def read_cut(message: Message, streams: int) -> list[int]:
    cut = field(message, "cut", list)
    if [*map(type, cut)] != [int] * streams:
        raise ProtocolError(f"[pserver] expected {streams} numbers in a cut, got {describe(cut)}")
    return cut


def _select(
    name: object, drops: int, part: object, rows: object, payload: Payload, find: FindTable
) -> Selection:
    if type(name) is not str or type(part) is not int or type(rows) is not int:
        got = describe([name, part, rows])
        raise ProtocolError(f"[pserver] expected a name, a part and a count, got {got}")
    table, ids = find(name, drops, part), None if rows == WHOLE else payload.ids(rows)
    table.check(ids)
    return table, ids, table.rows if ids is None else rows


def entries(message: Message, name: str, length: int) -> list[list[Any]]:
    if type(listed := message.get(name, [])) is not list:
        raise ProtocolError(f"[pserver] expected {name} as list, got {describe(listed)}")
    for entry in listed:
        if type(entry) is not list or len(entry) != length:
            raise ProtocolError(f"[{name}] expected {length} fields, got {describe(entry)}")
    return listed


def _checked_rate(lr: object) -> float:
    if type(lr) is not float or not 0 <= lr < math.inf:
        raise ProtocolError(f"[push] expected a learning rate, got {describe(lr)}")
    return lr


def _largest_sum(ids: Array | None, values: Array) -> float:
    """The most that any weight's gradients can come to, while repeated rows are added up."""
    sizes = np.abs(values).max(axis=1, initial=0)
    if ids is not None:
        sizes = np.bincount(np.unique(ids, return_inverse=True)[1], sizes)
    return float(sizes.max(initial=0))
