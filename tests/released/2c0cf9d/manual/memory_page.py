import plait
from plait.memory import Pool, Spill

pool = Pool(min_chunk=256, max_chunk=64 << 20, limit=None, fallback=None, free_idle=False)
block = pool.alloc(1000)
memoryview(block)[:2] = b"hi"
assert (block.size, block.address % 64, pool.stats().used) == (1024, 0, 1024)
block.free()
assert pool.trim() == 64 << 20

pool = Pool(max_chunk=1 << 20, limit=2 << 20, fallback=Spill("."))
with plait.Graph(pool=pool):
    x = plait.ones(100_000)
    for _ in range(20):
        x = x + 1
    assert x[0].item() == 21 and pool.stats().fallback > 0

pool.snapshot().save("pool.svg")
