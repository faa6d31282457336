"""Draws a pool's snapshot as SVG."""

from collections.abc import Iterator

from plait.memory import Snapshot
from plait.memory.internal import Chunk
from plait.pictures._svg import box, document, text

_WIDTH, _LEFT, _RIGHT = 860, 150, 30
_SPAN = _WIDTH - _LEFT - _RIGHT
_PLOT_TOP, _PLOT_HEIGHT = 84, 150
_CHUNKS_TOP, _ROW = 310, 22
_MOST_ROWS = 64
_USED, _SPILLED, _FREE, _RESERVED = "#2b6cb0", "#dd6b20", "#e2e8f0", "#4a5568"


def draw(snapshot: Snapshot) -> str:
    stats = snapshot.stats
    height = _CHUNKS_TOP + _ROW * (min(len(snapshot.chunks), _MOST_ROWS + 1) + 1)
    summary = (
        f"{_size(stats.used)} used of {_size(stats.reserved)} reserved · "
        f"peak {_size(stats.peak)} · fallback {_size(stats.fallback)} · "
        f"largest free block {_size(stats.largest_free)}"
    )
    title = text(20, 30, summary, 'font-size="15"')
    return document(_WIDTH, height, [title, *_history(snapshot), *_chunks(snapshot.chunks)])


def _history(snapshot: Snapshot) -> Iterator[str]:
    yield from _heading(_PLOT_TOP - 16, "Use over time", used=_USED, reserved=_RESERVED)
    bottom, top = _PLOT_TOP + _PLOT_HEIGHT, max(snapshot.stats.peak_reserved, 1)
    for share in (0, 0.5, 1):
        y = bottom - share * _PLOT_HEIGHT
        yield box(_LEFT, y, _SPAN, 1, _FREE)
        yield text(_LEFT - 8, y + 4, _size(share * top), 'text-anchor="end"')

    def steps(values: list[int]) -> str:
        return " ".join(
            f"{_LEFT + _SPAN * edge / len(values):.1f},{bottom - _PLOT_HEIGHT * value / top:.1f}"
            for index, value in enumerate(values)
            for edge in (index, index + 1)
        )

    used = steps([sample.used for sample in snapshot.history])
    reserved = steps([sample.reserved for sample in snapshot.history])
    yield f'<polygon points="{_LEFT},{bottom} {used} {_LEFT + _SPAN},{bottom}" fill="{_USED}"/>'
    yield f'<polyline points="{reserved}" fill="none" stroke="{_RESERVED}" stroke-width="2"/>'
    count = len(snapshot.history) * snapshot.operations_per_sample
    label = f"about {count:,} allocations and frees"
    yield text(_LEFT + _SPAN, bottom + 18, label, 'text-anchor="end"')


def _chunks(chunks: list[Chunk]) -> Iterator[str]:
    yield from _heading(_CHUNKS_TOP - 16, "Chunks now", used=_USED, spilled=_SPILLED, free=_FREE)
    for row, chunk in enumerate(chunks[:_MOST_ROWS]):
        y = _CHUNKS_TOP + row * _ROW
        label = f"{'huge block' if chunk.huge else 'chunk'}, {_size(chunk.size)}"
        yield text(_LEFT - 8, y + 13, label, 'text-anchor="end"')
        yield box(_LEFT, y, _SPAN, _ROW - 5, _FREE)
        for start, end in _used_stretches(chunk):
            width = end - start - 1 if end - start > 4 else max(end - start, 0.5)
            yield box(_LEFT + start, y, width, _ROW - 5, _SPILLED if chunk.fallback else _USED)
    if len(chunks) > _MOST_ROWS:
        y = _CHUNKS_TOP + _MOST_ROWS * _ROW + 13
        yield text(_LEFT, y, f"and {len(chunks) - _MOST_ROWS:,} more")


def _used_stretches(chunk: Chunk) -> list[tuple[float, float]]:
    """Where the blocks lie, in pixels. Neighbours too thin to tell apart become one."""
    stretches: list[tuple[float, float]] = []
    for piece in chunk.pieces:
        if not piece.used:
            continue
        start = _SPAN * (piece.address - chunk.address) / chunk.size
        end = start + _SPAN * piece.size / chunk.size
        if stretches and end - stretches[-1][1] < 1:
            start = stretches.pop()[0]
        stretches.append((start, end))
    return stretches


def _heading(y: int, title: str, **legend: str) -> Iterator[str]:
    yield text(20, y, title, 'font-weight="bold"')
    for place, (name, colour) in enumerate(legend.items()):
        yield box(_LEFT + 90 * place, y - 10, 12, 12, colour)
        yield text(_LEFT + 90 * place + 17, y, name)


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} GiB"
