import operator
import os
from typing import SupportsIndex

from plait import _core
from plait._base import device_name, device_number
from plait.memory._snapshot import Chunk, Piece, Sample, Snapshot, Stats

_LARGEST_SIZE = 1 << 46


def _byte_count(name: str, value: SupportsIndex, too_large: type[Exception] = ValueError) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"[Pool] expected {name} in whole bytes, got {value!r}") from None
    if not 0 <= count <= _LARGEST_SIZE:
        kind = ValueError if count < 0 else too_large
        raise kind(f"[Pool] expected {name} from 0 to {_LARGEST_SIZE} bytes, got {count}")
    return count


class Spill:
    """A fallback tier of files in `folder`, mapped into memory.

    The files have no names, so nothing is left behind, however the process ends.

    A fork turns the chunks that have been spilled into private memory, so that parent and child do
    not share them.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = os.path.realpath(folder)
        if not os.path.isdir(self.folder):
            kind = NotADirectoryError if os.path.exists(self.folder) else FileNotFoundError
            raise kind(f"[Spill] expected a folder that exists, got {self.folder}")

    def __repr__(self) -> str:
        return f"Spill({self.folder!r})"


class Pool:
    """A best-fit buddy allocator, safe on any thread.

    Of the free pieces that are large enough, it prefers the first tier, then the smallest, then the
    lowest address. A freed block merges with its free neighbours. With `free_idle`, an idle chunk
    goes back if it is on the fallback tier, or while the free bytes exceed `2 * (used +
    max_chunk)`. A request above 2**46 bytes, or one for which no tier has room, raises
    `MemoryError`.

    Args:
        min_chunk: Sizes round up to a multiple of this, itself a multiple of 64.
        max_chunk: The pool grows by this much. A larger request goes straight to the system.
        limit: The most bytes to reserve on the first tier.
        fallback: Where chunks come from beyond the limit.
        free_idle: Give idle chunks back as blocks are freed, and not only on `trim()`.
        device: Whose memory it is. A GPU's pool always falls back on pinned host memory.
    """

    def __init__(
        self,
        min_chunk: int = 256,
        max_chunk: int = 64 << 20,
        limit: int | None = None,
        fallback: Spill | None = None,
        free_idle: bool = False,
        device: str = "cpu",
    ) -> None:
        if not isinstance(fallback, Spill | None):
            raise TypeError(f"[Pool] expected a fallback such as Spill(folder), got {fallback!r}")
        if fallback is not None and device != "cpu":
            raise ValueError(f"[Pool] expected a fallback only on 'cpu', got one on {device!r}")
        self._device = device_number("Pool", device)
        self._native = _core.make_pool(
            _byte_count("min_chunk", min_chunk),
            _byte_count("max_chunk", max_chunk),
            None if limit is None else _byte_count("a limit", limit),
            None if fallback is None else os.fsencode(fallback.folder),
            bool(free_idle),
            self._device,
        )

    @property
    def device(self) -> str:
        """Whose memory it is: `"cpu"` or `"cuda:N"`."""
        return device_name(self._device)

    def alloc(self, size: int) -> _core.Block:
        """A block of at least `size` bytes, aligned to 64, whose contents are arbitrary.

        It has an `address`, a `size` and `free()`, and on the CPU `memoryview(block)` is writable.
        """
        return self._native.alloc(_byte_count("a size", size, too_large=MemoryError))

    def stats(self) -> Stats:
        """The pool's current figures."""
        return Stats(*self._native.stats())

    def trim(self) -> int:
        """Give every idle chunk back to the system, and return how many bytes that was."""
        return self._native.trim()

    def snapshot(self) -> Snapshot:
        """The pool's current chunks and blocks, and the history of its use."""
        stats, pieces, history, stride = self._native.snapshot()
        chunks: list[Chunk] = []
        for address, size, used, starts_chunk, tier, huge in pieces:
            if starts_chunk:
                chunks.append(Chunk(address, 0, tier > 0, huge, []))
            chunks[-1].pieces.append(Piece(address, size, used))
        chunks = [chunk._replace(size=sum(p.size for p in chunk.pieces)) for chunk in chunks]
        return Snapshot(Stats(*stats), chunks, [Sample(*sample) for sample in history], stride)

    def __repr__(self) -> str:
        stats = self.stats()
        return f"<Pool using {stats.used:,} of {stats.reserved:,} bytes>"


_defaults: dict[int, Pool] = {}


def default_pool(device: str = "cpu") -> Pool:
    """The pool of parameters, gradients, optimizer state and any graph that is given no other."""
    return pool_of(device_number("default_pool", device))


def pool_of(device: int) -> Pool:
    if device not in _defaults:
        pool = Pool.__new__(Pool)
        pool._native, pool._device = _core.default_pool(device), device
        _defaults.setdefault(device, pool)
    return _defaults[device]
