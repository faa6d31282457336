"""Makes sure that the ranks' shares cover each batch once. Where they differ, rank 0's count.

Lists are compared before their loop. An iterator shows only its first item then. If that differs,
rank 0 deals out its items. If not, the rest are compared as the ranks pass over them, and a
difference is an error.
"""

import collections
import io
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from plait.cluster._training.communicator import Communicator, DisagreementError, summary
from plait.cluster._training.digests import DataPickler, Digest, digest_of

_T = TypeVar("_T")
# The line that called `shard`, how often it had done so before, and a number of items.
_Position = tuple[str, int, int]

_FIRST_WORK, _WORK_A_STEP = 1 << 18, 1 << 12
_MOST_CHECKED = 1 << 14  # Of a list, since its loop may end early.
_FIRST_WATCHED = 4
_MOST_REMEMBERED = 1 << 18
_END = -1


class _Tally:
    """A running digest. It passes over some large items, so that each step adds little work."""

    def __init__(self, digest: Callable[[object], Digest], ranks: int) -> None:
        self._digest, self._income = digest, _WORK_A_STEP / ranks
        self._credit: float = _FIRST_WORK
        self.value = 0

    def add(self, batch: object) -> None:
        self._credit += self._income
        if self._credit > 0:
            digest = self._digest(batch)
            self.value, self._credit = hash((self.value, digest)), self._credit - digest.work


class Batches:
    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._calls = collections.Counter[str]()
        self._dealing_lines: set[str] = set()
        self._unsent = collections.deque[tuple[_Position, int]]()  # Any thread appends to it.
        self._offered: list[tuple[_Position, int]] = []
        self._reported: dict[_Position, dict[int, int]] = {}  # The digests so far, by rank.
        # A loop may change its batch, say to cache features. On the other ranks it stays as it was.
        self._originals = collections.OrderedDict[Digest, Digest]()

    def share_of_list(self, batches: Sequence[_T], line: str) -> Iterator[_T]:
        """This rank's share of rank 0's list. All ranks call this together."""
        comm = self._comm
        tally = _Tally(self._digest, comm.size)
        for batch in batches[:: 1 + len(batches) // _MOST_CHECKED]:
            tally.add(batch)
        if len(set(self._gather_starts(True, hash((tally.value, len(batches))), line))) == 1:
            return self._watched(batches[comm.rank :: comm.size])
        own = {self._digest(batch): batch for batch in batches}
        order = comm.broadcast(list(own))
        # A rank keeps its own objects if it can, since the script may hold them elsewhere.
        if not comm.count(len(own) != len(batches) or own.keys() != set(order)):
            return self._watched([own[digest] for digest in order[comm.rank :: comm.size]])
        shares = self._send((batches[rank :: comm.size] for rank in range(1, comm.size)), line)
        return iter(pickle.loads(shares[comm.rank - 1]) if comm.rank else batches[:: comm.size])

    def must_deal(self, first: list[Any], line: str) -> bool:
        """Compare an iterator's first item, if it has one. All ranks call this together."""
        if len(set(self._gather_starts(False, hash(tuple(map(self._digest, first))), line))) > 1:
            self._dealing_lines.add(line)  # The next shuffles could begin alike by chance.
        return line in self._dealing_lines

    def deal(self, batches: Iterator[_T], line: str) -> tuple[list[_T], bool]:
        """This rank's item of rank 0's next round, if any, and whether that round is the last."""
        dealt = self._send(itertools.islice(batches, self._comm.size), line)
        rank, size = self._comm.rank, self._comm.size
        return [pickle.loads(data) for data in dealt[rank : rank + 1]], len(dealt) < size

    def share_of_iterator(self, batches: Iterable[_T], line: str) -> Iterator[_T]:
        """Any thread may use this, since `offer` and `compare` do the talking."""
        self._calls[line] += 1
        return self._watched(self._tallied_share(batches, line, self._calls[line]))

    def offer(self) -> int:
        """A digest, which a float holds, of what this rank has passed over since the last one."""
        self._offered = [self._unsent.popleft() for _ in range(len(self._unsent))]
        return digest_of(self._offered).value % 2**52 if self._offered else 0

    def compare(self) -> None:
        """All ranks call this if their offers differ. Some may only be ahead of others."""
        complete = []
        for rank, offered in enumerate(self._comm.gather(self._offered)):
            for position, digest in offered:
                self._reported.setdefault(position, {})[rank] = digest
                if len(self._reported[position]) == self._comm.size:
                    complete.append((self._reported.pop(position), position[0]))
        for digests, line in complete:
            _require_same(digests, line)

    def _gather_starts(self, is_list: bool, digest: int, line: str) -> list[int]:
        kinds, digests = zip(*self._comm.gather((is_list, digest)), strict=True)
        _require_same(dict(enumerate(kinds)), line)
        return list(digests)

    def _send(self, values: Iterable[object], line: str) -> list[bytes]:
        """The pickles of rank 0's values. The other ranks leave theirs unread."""
        pickles = []
        for value in values if self._comm.rank == 0 else ():
            try:
                DataPickler(file := io.BytesIO(), protocol=5).dump(value)
            except Exception as error:
                raise ValueError(
                    f"[shard] expected the same batches on every rank at {line}, got different "
                    f"ones, and rank 0's cannot be sent ({summary(error)}); use a fixed seed"
                ) from None
            pickles.append(file.getvalue())
        return self._comm.broadcast(pickles)

    def _tallied_share(self, batches: Iterable[_T], line: str, call: int) -> Iterator[_T]:
        rank, size = self._comm.rank, self._comm.size
        tally, index = _Tally(self._digest, size), -1
        for index, batch in enumerate(batches):
            tally.add(batch)
            if index % size == 0:  # At a step, every rank has come this far, and none a round more.
                self._unsent.append(((line, call, index), tally.value))
            if index % size == rank:
                yield batch
        self._unsent.append(((line, call, _END), hash((tally.value, index))))

    def _watched(self, share: Iterable[_T]) -> Iterator[_T]:
        """Note how the loop changes its batches, unless it has left the first few as they were."""
        changes = False
        for index, batch in enumerate(share):
            if index >= _FIRST_WATCHED and not changes:
                yield batch
                continue
            before = digest_of(batch)
            yield batch
            if (after := digest_of(batch)) != before:
                self._originals[after], changes = self._originals.get(before, before), True
                if len(self._originals) > _MOST_REMEMBERED:
                    self._originals.popitem(last=False)

    def _digest(self, batch: object) -> Digest:
        digest = digest_of(batch)
        return self._originals.get(digest, digest)


def _require_same(digests: dict[int, int], line: str) -> None:
    if others := [rank for rank, digest in digests.items() if digest != digests[0]]:
        raise DisagreementError(
            f"[shard] expected the same batches in the same order on every rank at {line}, but "
            f"rank {min(others)}'s differ from rank 0's; shuffle and draw with a fixed seed, as "
            "random.Random(epoch) does, or give shard a list in the thread that trains"
        )
