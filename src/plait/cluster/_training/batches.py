"""Makes sure that the ranks' shares cover each batch once.

Lists are compared before their loop. If they differ, rank 0's counts. An iterator cannot be put
right, so its digests are compared as the ranks pass over it, and a difference is an error.
"""

import collections
import io
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from plait.cluster._training.communicator import Communicator, DisagreementError, summary
from plait.cluster._training.digests import DataPickler, digest_of

_T = TypeVar("_T")
# The line that called `shard`, how often it had done so before, and a number of items.
_Position = tuple[str, int, int]

_CHECKED_A_ROUND = 4  # Of every `size` items, so that a rank's work does not grow with the job.
_MOST_CHECKED = 4096  # Of a list.
_MOST_REMEMBERED = 1 << 18
_END = -1


class Batches:
    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._calls = collections.Counter[str]()
        self._unsent = collections.deque[tuple[_Position, int]]()  # Any thread appends to it.
        self._offered: list[tuple[_Position, int]] = []
        self._reported: dict[_Position, dict[int, int]] = {}  # The digests so far, by rank.
        # A loop may change its batch, say to cache features. On the other ranks it stays as it was.
        self._originals = collections.OrderedDict[int, int]()

    def share_of_list(self, batches: Sequence[_T], line: str) -> Iterator[_T]:
        """This rank's share of rank 0's list. All ranks call this together."""
        comm = self._comm
        stride = max(1 + len(batches) // _MOST_CHECKED, comm.size // _CHECKED_A_ROUND)
        sample = digest_of((len(batches), hash(tuple(map(self._digest, batches[::stride])))))
        if len(set(self._gather_starts(True, sample, line))) == 1:
            return self._watched(batches[comm.rank :: comm.size])
        own = {self._digest(batch): batch for batch in batches}
        order = comm.broadcast(list(own))
        # A rank keeps its own objects if it can, since the script may hold them elsewhere.
        if not comm.count(len(own) != len(batches) or own.keys() != set(order)):
            return self._watched([own[digest] for digest in order[comm.rank :: comm.size]])
        shares = comm.broadcast(self._pickled_shares(batches, line) if comm.rank == 0 else [])
        return iter(pickle.loads(shares[comm.rank]) if comm.rank else batches[:: comm.size])

    def check_first(self, first: list[Any], line: str) -> None:
        """Compare an iterator's first item, if it has one. All ranks call this together."""
        digests = self._gather_starts(False, hash(tuple(map(self._digest, first))), line)
        _require_same(dict(enumerate(digests)), line)

    def share_of_iterator(self, batches: Iterable[_T], line: str) -> Iterator[_T]:
        """Any thread may use this, since `offer` and `compare` do the talking."""
        rank, size = self._comm.rank, self._comm.size
        call, so_far, index = self._calls[line], 0, -1
        self._calls[line] += 1
        for index, batch in enumerate(batches):
            turn = index % size
            digest = self._digest(batch) if turn < _CHECKED_A_ROUND or turn == rank else 0
            if turn < _CHECKED_A_ROUND:
                so_far = hash((so_far, digest))
            if turn == 0:  # At a step, every rank has come this far and none a round further.
                self._unsent.append(((line, call, index), so_far))
            if turn == rank:
                yield batch
                self._note_change(batch, digest)
        self._unsent.append(((line, call, _END), hash((so_far, index))))

    def offer(self) -> int:
        """A digest of what this rank has passed over since it last offered."""
        self._offered = [self._unsent.popleft() for _ in range(len(self._unsent))]
        return digest_of(self._offered) if self._offered else 0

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

    def _pickled_shares(self, batches: Sequence[Any], line: str) -> list[bytes]:
        files = [io.BytesIO() for _ in range(self._comm.size)]
        try:
            for rank, file in enumerate(files[1:], 1):
                DataPickler(file, protocol=5).dump(batches[rank :: self._comm.size])
        except Exception as error:
            raise ValueError(
                f"[shard] expected the same batches on every rank at {line}, got different ones, "
                f"and rank 0's cannot be sent ({summary(error)}); make them with a fixed seed"
            ) from None
        return [file.getvalue() for file in files]

    def _watched(self, share: Iterable[_T]) -> Iterator[_T]:
        for batch in share:
            digest = self._digest(batch)
            yield batch
            self._note_change(batch, digest)

    def _digest(self, batch: object) -> int:
        digest = digest_of(batch)
        return self._originals.get(digest, digest)

    def _note_change(self, batch: object, original: int) -> None:
        if (digest := digest_of(batch)) != original:
            self._originals[digest] = original
            if len(self._originals) > _MOST_REMEMBERED:
                self._originals.popitem(last=False)


def _require_same(digests: dict[int, int], line: str) -> None:
    if others := [rank for rank, digest in digests.items() if digest != digests[0]]:
        raise DisagreementError(
            f"[shard] expected the same batches in the same order on every rank at {line}, but "
            f"rank {min(others)}'s differ from rank 0's; shuffle and draw with a fixed seed, as "
            "random.Random(epoch) does, or give shard a list in the thread that trains"
        )
