"""What a pool reports about itself."""

import os
from typing import NamedTuple

from plait._base import to_svg


class Stats(NamedTuple):
    """A pool's exact figures at one moment. All but the last are in bytes."""

    used: int
    """In live blocks, on either tier."""
    reserved: int
    """Taken from the system, on either tier."""
    peak: int
    """The most that `used` has been."""
    fallback: int
    """The part of `reserved` that is on the fallback tier."""
    largest_free: int
    """The largest request that would need nothing from the system."""
    peak_reserved: int
    """The most that `reserved` has been."""
    system_allocations: int
    """How many chunks and huge blocks the pool has ever taken."""


class Piece(NamedTuple):
    """A block, or a free stretch between blocks."""

    address: int
    size: int
    used: bool


class Chunk(NamedTuple):
    """What one request to the system gave, and the pieces that it is now cut into."""

    address: int
    size: int
    fallback: bool
    huge: bool
    pieces: list[Piece]


class Sample(NamedTuple):
    """The most bytes that were used and reserved during one stretch of the pool's life."""

    used: int
    reserved: int


class Snapshot(NamedTuple):
    """A pool's chunks and blocks at one moment, and its use until then. Notebooks draw it."""

    stats: Stats
    chunks: list[Chunk]
    history: list[Sample]
    operations_per_sample: int

    def to_svg(self) -> str:
        """A picture of the chunks, their blocks and the use over time."""
        return to_svg(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to an SVG file."""
        with open(path, "w", encoding="utf-8") as file:
            file.write(self.to_svg())

    def _repr_svg_(self) -> str:
        return self.to_svg()
