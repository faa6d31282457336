import os

import pytest
from concurrency import Tagger, batches_of, on_linux, run_script, sentences

import plait
from plait.memory import Pool, Spill

CHUNK = 64 << 10


def spilling_pool(folder, **settings):
    return Pool(max_chunk=CHUNK, limit=CHUNK, fallback=Spill(folder), **settings)


def train(pool):
    model, losses = Tagger(), []
    optimizer = plait.optim.Adam(model.parameters(), lr=0.01)
    for batch in batches_of(100, sentences(100) * 5):
        with plait.Graph(pool=pool):
            loss = model.loss(batch)
            optimizer.step(plait.grad(loss))
            losses.append(loss.item())
    return losses


def test_a_graph_four_times_the_limit_trains_to_the_same_losses(tmp_path):
    limit = 2 * CHUNK
    pool = Pool(max_chunk=CHUNK, limit=limit, fallback=Spill(tmp_path))
    losses = train(pool)
    stats = pool.stats()
    assert stats.peak > 4 * limit and stats.reserved - stats.fallback <= limit
    assert losses == train(None) and losses[-1] < losses[0]


def test_the_first_tier_is_preferred_to_a_closer_fit_on_disk(tmp_path):
    pool = spilling_pool(tmp_path)
    first, spilled = pool.alloc(CHUNK), pool.alloc(CHUNK - 256)
    address = first.address
    first.free()
    assert pool.alloc(256).address == address != spilled.address


def test_an_idle_fallback_chunk_goes_back_at_once_and_no_file_shows(tmp_path):
    pool = spilling_pool(tmp_path, free_idle=True)
    blocks = [pool.alloc(CHUNK) for _ in range(3)]
    assert pool.stats().fallback == 2 * CHUNK and not list(tmp_path.iterdir())
    del blocks
    assert (pool.stats().fallback, pool.stats().reserved) == (0, CHUNK)


@on_linux
def test_many_spilled_chunks_take_few_descriptors(tmp_path):
    before, pool = len(os.listdir("/proc/self/fd")), spilling_pool(tmp_path)
    blocks = [pool.alloc(CHUNK) for _ in range(200)]
    assert len(os.listdir("/proc/self/fd")) <= before + 1
    del blocks, pool
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_folder_that_has_gone_is_named(tmp_path):
    pool = spilling_pool(tmp_path)
    tmp_path.rmdir()
    with pytest.raises(MemoryError, match=f"cannot spill to .*{tmp_path.name}: No such file"):
        pool.alloc(2 * CHUNK)


def test_a_full_disk_raises_and_keeps_what_was_spilled(tmp_path):
    # A limit on the size of files fails the same call as a full disk, and needs no privilege.
    output = run_script(f"""
        import resource
        from plait.memory import Pool, Spill
        pool = Pool(max_chunk=65536, limit=65536, fallback=Spill({str(tmp_path)!r}))
        resource.setrlimit(resource.RLIMIT_FSIZE, (4 * 65536, 4 * 65536))
        blocks = []
        try:
            for stamp in range(10):
                blocks.append(pool.alloc(65536))
                memoryview(blocks[-1])[:] = bytes([stamp]) * 65536
        except MemoryError as error:
            print(error)
        assert [set(bytes(block)) for block in blocks] == [{{stamp}} for stamp in range(5)]
        blocks.pop()
        pool.alloc(65536)
    """)
    assert f"no room for 65536 bytes: cannot spill to {tmp_path}: File too large" in output


def test_a_forked_child_does_not_share_spilled_bytes(tmp_path):
    run_script(f"""
        import os
        from plait.memory import Pool, Spill
        pool = Pool(max_chunk=4096, limit=4096, fallback=Spill({str(tmp_path)!r}))
        first, kept, freed = (pool.alloc(4096) for _ in range(3))
        memoryview(kept)[0] = memoryview(freed)[0] = 1
        parent_done, tell_child = os.pipe()
        if (child := os.fork()) == 0:
            os.read(parent_done, 1)
            later = pool.alloc(4096)
            seen = [memoryview(block)[0] for block in (kept, freed, later)]
            memoryview(kept)[0] = memoryview(later)[0] = 3
            os._exit(seen != [1, 1, 0])
        freed.free()
        pool.trim()
        later = pool.alloc(4096)
        memoryview(kept)[0] = memoryview(later)[0] = 2
        os.write(tell_child, b"x")
        assert os.waitpid(child, 0)[1] == 0
        assert memoryview(kept)[0] == memoryview(later)[0] == 2
    """)
