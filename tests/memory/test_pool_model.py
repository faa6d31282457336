"""The pool against a plain model of its rules, over random sequences of operations."""

import tempfile
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from plait.memory import Pool, Spill

CHUNK = 4096
FIRST, FALLBACK = 0, 1


@dataclass
class Chunk:
    """It knows only its blocks. Free space is what lies between them, so it is always merged."""

    tier: int
    address: int
    size: int
    blocks: dict = field(default_factory=dict)

    def gaps(self):
        edge = self.address
        for address, size in [*sorted(self.blocks.items()), (self.address + self.size, 0)]:
            assert address >= edge, "blocks overlap"
            if address > edge:
                yield self.tier, address - edge, edge
            edge = address + size


class Model:
    def __init__(self, min_chunk, limit, spills, free_idle):
        self.min_chunk, self.limit, self.spills, self.free_idle = (
            min_chunk,
            limit,
            spills,
            free_idle,
        )
        self.chunks = []
        self.peak = self.peak_reserved = self.system_allocations = 0

    def gaps(self):
        return sorted(gap for chunk in self.chunks for gap in chunk.gaps())

    def used(self):
        return sum(sum(chunk.blocks.values()) for chunk in self.chunks)

    def reserved(self, tiers=(FIRST, FALLBACK)):
        return sum(chunk.size for chunk in self.chunks if chunk.tier in tiers)

    def release_idle(self, tier, wanted=lambda: True):
        for chunk in sorted(self.chunks, key=lambda chunk: chunk.address):
            if chunk.tier == tier and not chunk.blocks and wanted():
                self.chunks.remove(chunk)

    def tier_with_room(self, size):
        def too_full():
            return self.limit is not None and self.reserved([FIRST]) + size > self.limit

        if self.limit is not None and size <= self.limit:
            self.release_idle(FIRST, too_full)
        return FIRST if not too_full() else FALLBACK if self.spills else None

    def alloc(self, request, allocate):
        size = max(1, -(-request // self.min_chunk)) * self.min_chunk
        fit = next((address for _, room, address in self.gaps() if room >= size), None)
        if fit is None and (tier := self.tier_with_room(max(size, CHUNK))) is None:
            with pytest.raises(MemoryError):
                allocate(request)
            return None
        block = allocate(request)
        if fit is None:
            self.chunks.append(Chunk(tier, fit := block.address, max(size, CHUNK)))
            self.system_allocations += 1
        assert (block.address, block.size) == (fit, size)
        self.chunk_at(fit).blocks[fit] = size
        self.peak = max(self.peak, self.used())
        self.peak_reserved = max(self.peak_reserved, self.reserved())
        return block

    def free(self, address):
        chunk = self.chunk_at(address)
        del chunk.blocks[address]
        if chunk.size > CHUNK:
            self.chunks.remove(chunk)
        if self.free_idle:
            self.release_idle(FALLBACK)
            self.release_idle(
                FIRST, lambda: self.reserved() - self.used() > 2 * (self.used() + CHUNK)
            )

    def chunk_at(self, address):
        (chunk,) = [c for c in self.chunks if c.address <= address < c.address + c.size]
        return chunk


class PoolAgainstModel(RuleBasedStateMachine):
    @initialize(
        min_chunk=st.sampled_from([64, 256, 1024]),
        limit=st.sampled_from([None, CHUNK, 3 * CHUNK + 100]),
        spills=st.booleans(),
        free_idle=st.booleans(),
    )
    def start(self, min_chunk, limit, spills, free_idle):
        fallback = Spill(tempfile.gettempdir()) if spills else None
        self.pool = Pool(min_chunk, CHUNK, limit, fallback, free_idle)
        self.model = Model(min_chunk, limit, spills, free_idle)
        self.live = []

    @rule(
        sizes=st.lists(st.integers(0, 700) | st.integers(0, 2 * CHUNK), min_size=1, max_size=6),
        stamp=st.integers(0, 255),
    )
    def alloc(self, sizes, stamp):
        for size in sizes:
            if (block := self.model.alloc(size, self.pool.alloc)) is not None:
                stamp = (stamp + 1) % 256
                memoryview(block)[:] = bytes([stamp]) * block.size
                self.live.append((block, stamp))

    @precondition(lambda self: self.live)
    @rule(places=st.lists(st.integers(0, 100), min_size=1, max_size=10))
    def free(self, places):
        for place in places[: len(self.live)]:
            block, stamp = self.live.pop(place % len(self.live))
            assert bytes(block) == bytes([stamp]) * block.size
            self.model.free(block.address)
            block.free()

    @rule()
    def trim(self):
        before = self.model.reserved()
        self.model.release_idle(FIRST)
        self.model.release_idle(FALLBACK)
        assert self.pool.trim() == before - self.model.reserved()

    @invariant()
    def figures_are_exact(self):
        model = self.model
        assert self.pool.stats()._asdict() == {
            "used": model.used(),
            "reserved": model.reserved(),
            "peak": model.peak,
            "fallback": model.reserved([FALLBACK]),
            "largest_free": max((size for _, size, _ in model.gaps()), default=0),
            "peak_reserved": model.peak_reserved,
            "system_allocations": model.system_allocations,
        }

    @invariant()
    def no_two_free_pieces_are_neighbours(self):
        free = [
            (int(chunk.fallback), piece.size, piece.address)
            for chunk in self.pool.snapshot().chunks
            for piece in chunk.pieces
            if not piece.used
        ]
        assert sorted(free) == self.model.gaps()


TestPoolAgainstModel = PoolAgainstModel.TestCase
TestPoolAgainstModel.settings = settings(
    max_examples=100,
    stateful_step_count=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
