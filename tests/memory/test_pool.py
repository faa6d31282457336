import gc
from pathlib import Path

import numpy as np
import pytest
from concurrency import on_linux

import plait
from plait.memory import Pool, Spill

KIB = 1 << 10


def is_mapped(address):
    spans = (
        line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines()
    )
    return any(int(start, 16) <= address < int(end, 16) for start, end in spans)


def test_a_new_pool_has_taken_nothing():
    assert not any(Pool().stats())


def test_blocks_are_aligned_rounded_and_writable():
    pool = Pool(min_chunk=192, max_chunk=64 * KIB)
    blocks = [pool.alloc(size) for size in (0, 1, 192, 193, 100 * KIB)]
    assert [block.size for block in blocks] == [192, 192, 192, 384, 102_528]
    assert all(block.address % 64 == 0 for block in blocks)
    memoryview(blocks[1])[:5] = b"plait"
    assert bytes(blocks[1])[:5] == b"plait"


def test_the_smallest_hole_that_fits_is_taken_and_then_the_lowest():
    pool = Pool(max_chunk=64 * KIB)
    blocks = [pool.alloc(size * KIB) for size in (4, 1, 2, 1, 2, 1)]
    large, lower, higher = (blocks[index].address for index in (0, 2, 4))
    del blocks[::2]
    again = [pool.alloc(2 * KIB) for _ in range(4)]
    assert [block.address for block in again] == [lower, higher, large, large + 2 * KIB]


def test_a_freed_block_merges_with_both_neighbours():
    pool = Pool(max_chunk=3 * KIB)
    left, middle, right = (pool.alloc(KIB) for _ in range(3))
    left.free()
    right.free()
    assert pool.stats().largest_free == KIB
    middle.free()
    assert pool.stats().largest_free == 3 * KIB


def test_a_huge_block_comes_from_the_system_and_goes_straight_back():
    pool = Pool(max_chunk=4 * KIB)
    block = pool.alloc(10 * KIB)
    assert pool.stats()[:2] == (10 * KIB, 10 * KIB)
    block.free()
    assert pool.stats()[:3] == (0, 0, 10 * KIB)


def test_idle_chunks_make_way_for_a_huge_block_under_a_limit():
    pool = Pool(max_chunk=4 * KIB, limit=12 * KIB)
    blocks = [pool.alloc(4 * KIB) for _ in range(3)]
    del blocks
    assert pool.alloc(12 * KIB).size == 12 * KIB


def test_a_full_pool_gives_the_request_and_the_figures():
    pool = Pool(max_chunk=4 * KIB, limit=4 * KIB)
    block = pool.alloc(3 * KIB)
    figures = r"no room for 2048 bytes: the limit is 4096 .*used 3072, reserved 4096.* 1024"
    with pytest.raises(MemoryError, match=figures):
        pool.alloc(2 * KIB)
    block.free()
    assert pool.alloc(2 * KIB).size == 2 * KIB


@pytest.mark.parametrize(("free_idle", "chunks_kept"), [(False, 10), (True, 2)])
def test_idle_chunks_go_back_on_trim_or_as_they_are_freed(free_idle, chunks_kept):
    pool = Pool(max_chunk=4 * KIB, free_idle=free_idle)
    blocks = [pool.alloc(4 * KIB) for _ in range(10)]
    del blocks
    assert pool.stats().reserved == pool.trim() == chunks_kept * 4 * KIB
    assert pool.stats().reserved == 0


@on_linux
def test_a_view_outlives_its_pool_and_then_the_chunk_goes_back():
    pool = Pool(max_chunk=64 << 20)
    block = pool.alloc(KIB)
    array, inside = np.frombuffer(block, np.uint8), block.address + (32 << 20)
    del pool, block
    gc.collect()
    array[:] = 7
    assert array.sum() == 7 * KIB and is_mapped(inside)
    del array
    assert not is_mapped(inside)


def test_exported_arrays_outlive_their_graph_their_parameter_and_trim():
    pool, parameter = Pool(max_chunk=64 * KIB), plait.Parameter(np.full(1000, 3.0))
    with plait.Graph(pool=pool) as graph:
        doubled, weights = np.from_dlpack(parameter * 2), parameter.numpy()
    graph.close()
    del parameter
    assert pool.trim() > 0
    plait.memory.default_pool().trim()
    litter = [plait.tensor(np.zeros(1000)) for _ in range(10)]
    assert (doubled == 6).all() and (weights == 3).all() and litter


@pytest.mark.parametrize(
    ("size", "error", "words"),
    [
        (-1, ValueError, "expected a size from 0 to .* got -1"),
        (1 << 60, MemoryError, "expected a size from 0 to"),
        (10**100, MemoryError, "expected a size from 0 to"),
        (1.5, TypeError, "whole bytes, got 1.5"),
        ("1", TypeError, "whole bytes, got '1'"),
    ],
)
def test_a_bad_size_is_refused(size, error, words):
    pool = Pool()
    with pytest.raises(error, match=words):
        pool.alloc(size)
    assert not any(pool.stats())


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"min_chunk": 2048, "max_chunk": 1024}, ValueError, "min_chunk at most max_chunk"),
        ({"max_chunk": 4096, "limit": 4095}, ValueError, "a limit of at least max_chunk"),
        ({"min_chunk": 0}, ValueError, "positive multiple of 64"),
        ({"min_chunk": 100}, ValueError, "positive multiple of 64"),
        ({"max_chunk": -5}, ValueError, "expected max_chunk from 0"),
        ({"limit": "1 GB"}, TypeError, "whole bytes"),
        ({"fallback": "scratch"}, TypeError, r"such as Spill\(folder\)"),
    ],
)
def test_bad_settings_are_refused(settings, error, words):
    with pytest.raises(error, match=words):
        Pool(**settings)


def test_a_spill_folder_must_be_a_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="expected a folder that exists"):
        Spill(tmp_path / "missing")
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        Spill(tmp_path / "file")


@pytest.mark.parametrize(
    "use", [memoryview, lambda b: b.address, lambda b: b.size, lambda b: b.free()]
)
def test_a_freed_block_cannot_be_used_or_freed_again(use):
    pool = Pool()
    block = pool.alloc(100)
    block.free()
    successor = pool.alloc(100)
    with pytest.raises(ValueError, match="the block has been freed"):
        use(block)
    assert pool.stats().used == successor.size


def test_a_block_cannot_be_freed_under_a_view():
    block = Pool().alloc(100)
    with memoryview(block), pytest.raises(BufferError, match="still uses it"):
        block.free()
    block.free()
