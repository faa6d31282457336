"""What a table is, and how it is divided: into as many *parts* as the job has shards."""

import dataclasses
import functools
import json
import math
import zlib
from typing import Any

import numpy as np

from plait._base import Array, describe, real_number, whole_number
from plait.optim.internal import update_rule

# A dense table is cut between rows, into blocks of at least this many elements.
_BLOCK = 1024
_MAX_NAME_LENGTH = 256
_MAX_WIDTH = 1 << 20
# An empty table whose name begins with this counts an optimizer's steps. Users never see one.
COUNTER = "\0steps "


@dataclasses.dataclass
class Spec:
    """A table's declaration, checked."""

    name: str
    sparse: bool
    shape: tuple[int, ...]  # Of a dense table, or of one row of a sparse one.
    optimizer: str
    settings: dict[str, Any]
    init_scale: float = 0.0
    seed: int = 0
    max_rows: int | None = None

    def __post_init__(self) -> None:
        owner = "sparse" if self.sparse else "dense"
        check_name(owner, self.name)
        least, what = (1, "a width") if self.sparse else (0, "a length")
        self.shape = tuple(whole_number(owner, what, length, least) for length in self.shape)
        if self.sparse and (len(self.shape) != 1 or self.width > _MAX_WIDTH):
            raise ValueError(f"[sparse] expected a width up to {_MAX_WIDTH}, got {self.shape}")
        self.init_scale = real_number(owner, "init_scale", self.init_scale, 0, 1e30)
        self.seed = whole_number(owner, "a seed", self.seed)
        if self.max_rows is not None:
            self.max_rows = whole_number(owner, "max_rows", self.max_rows, 1)
        if local := {"clip", "hogwild"} & set(self.settings):
            raise ValueError(f"[{owner}] expected settings that a shard can apply, got {local}")
        self.rule = update_rule(owner, self.optimizer, self.settings)
        self.settings = json.loads(json.dumps(self.settings, default=float))

    @functools.cached_property
    def width(self) -> int:
        return math.prod(self.shape if self.sparse else self.shape[1:])

    @property
    def rows(self) -> int:
        """Of a dense table."""
        return math.prod(self.shape[:1])

    @property
    def is_counter(self) -> bool:
        return self.name.startswith(COUNTER)

    def block(self, part: int, shards: int) -> slice:
        """The rows of a dense table that are in one part."""
        rows_per_block = -(-_BLOCK // max(self.width, 1))
        blocks = -(-self.rows // rows_per_block)
        # Each table starts on a shard of its own, so that small ones spread out.
        place = (part - zlib.crc32(self.name.encode())) % shards
        start, stop = (-(-blocks * edge // shards) * rows_per_block for edge in (place, place + 1))
        return slice(min(start, self.rows), min(stop, self.rows))

    def in_order(self, shards: int) -> list[int]:
        """The parts, in the order of a dense table's rows."""
        return sorted(
            range(shards), key=lambda p: 0 if self.sparse else self.block(p, shards).start
        )

    def cap(self, part: int, shards: int) -> int | None:
        """One part's share of `max_rows`."""
        return None if self.max_rows is None else min((self.max_rows + part) // shards, 1 << 62)

    def check_same(self, other: "Spec") -> None:
        if self._meaning() != other._meaning():
            raise self._clash(other)

    def check_same_shape(self, other: "Spec") -> None:
        if (self.sparse, self.shape) != (other.sparse, other.shape):
            raise self._clash(other)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self.settings.items())
        form = f"dense of shape {self.shape}"
        if self.sparse:
            form = f"sparse of width {self.width}, init_scale {self.init_scale}, seed {self.seed},"
            form += "" if self.max_rows is None else f" max_rows {self.max_rows},"
        return f"{form} with {self.optimizer}({settings})"

    def _clash(self, other: "Spec") -> ValueError:
        return ValueError(
            f"[pserver] expected table {self.name!r} as it was first declared, {self}, got {other}"
        )

    def _meaning(self) -> tuple[object, ...]:
        """Equal for two declarations that differ only in spelling out a default."""
        coefficients = self.rule.coefficients(1, self.rule.lr)
        values = [getattr(coefficients, name) for name in dir(coefficients) if name[0] != "_"]
        form = self.sparse, self.shape, self.init_scale, self.seed, self.max_rows
        return *form, self.rule.kernel, values


def check_name(owner: str, name: object) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME_LENGTH:
        raise ValueError(
            f"[{owner}] expected a name of 1 to {_MAX_NAME_LENGTH} characters, got {describe(name)}"
        )


def owners(ids: Array, shards: int) -> Array:
    """The part of each row of a sparse table. Hashed, since ids often share a stride."""
    return ((ids.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)) % shards
