"""Notices `shard(range(len(data)))` when each rank has shuffled `data` in its own way.

The positions are alike, so only the caller's variables show it.
"""

from collections.abc import Mapping
from types import FrameType
from typing import Any

import numpy as np

from plait.cluster._training.communicator import Communicator, DisagreementError
from plait.cluster._training.digests import digest_of

_SAMPLES = 16


def lists_spanned_by(positions: range, caller: FrameType) -> dict[str, Any]:
    """The caller's lists and arrays that end where `positions` does, by name."""
    names = caller.f_globals.keys() & caller.f_code.co_names
    variables = {name: caller.f_globals[name] for name in names} | dict(caller.f_locals)
    return {
        name: value
        for name, value in variables.items()
        if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim)
        if abs(len(value) - positions.stop) < positions.step
    }


class Positions:
    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._unrelated: set[tuple[str, str]] = set()  # Lines, and their lists of other items.

    def require_one_order(self, lists: Mapping[str, Any], line: str) -> None:
        """Raise if the ranks have a list's items in different orders. All call this together."""
        samples = {
            name: [digest_of(item).value for item in items[:: 1 + len(items) // _SAMPLES]]
            for name, items in lists.items()
            if (line, name) not in self._unrelated
        }
        first, *others = self._comm.gather(samples)
        for name in first:
            if all(name in o for o in others) and any(o[name] != first[name] for o in others):
                self._require_other_items(name, lists[name], line)

    def _require_other_items(self, name: str, items: Any, line: str) -> None:
        digests = [digest_of(item).value for item in items]
        # Flags that each rank sets at its own positions also look like one shuffled list.
        varied = len(set(digests)) > max(2, len(digests) // 2)
        if set(self._comm.gather((varied, sum(digests)))) == {(True, sum(digests))}:
            raise DisagreementError(
                f"[shard] expected positions in one list at {line}, but the ranks have the items "
                f"of {name!r} in different orders; give shard the batches themselves, or shuffle "
                "with a fixed seed, as random.Random(epoch) does"
            )
        self._unrelated.add((line, name))
