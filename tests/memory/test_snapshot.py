from xml.etree import ElementTree

from plait.memory import Pool, Spill

KIB = 1 << 10


def test_a_snapshot_lists_chunks_and_their_pieces(tmp_path):
    pool = Pool(max_chunk=4 * KIB, limit=4 * KIB, fallback=Spill(tmp_path))
    blocks = [pool.alloc(size * KIB) for size in (1, 2, 3, 8)]
    del blocks[0]
    snapshot = pool.snapshot()
    assert [
        (chunk.fallback, chunk.huge, [(piece.size // KIB, piece.used) for piece in chunk.pieces])
        for chunk in snapshot.chunks
    ] == [
        (False, False, [(1, False), (2, True), (1, False)]),
        (True, False, [(3, True), (1, False)]),
        (True, True, [(8, True)]),
    ]
    assert [sample.used // KIB for sample in snapshot.history] == [1, 3, 6, 14, 13]
    assert snapshot.stats == pool.stats()


def test_a_long_history_stays_short_and_keeps_its_peak():
    pool = Pool()
    for turn in range(5000):
        pool.alloc(100 * KIB if turn == 1234 else 1)
    snapshot = pool.snapshot()
    assert len(snapshot.history) <= 512
    assert max(sample.used for sample in snapshot.history) == 100 * KIB


def test_the_picture_draws_each_block_to_scale(tmp_path):
    pool = Pool(max_chunk=4 * KIB)
    blocks = [pool.alloc(size * KIB) for size in (1, 1, 2)]
    del blocks[1]
    pool.snapshot().save(tmp_path / "pool.svg")
    picture = ElementTree.parse(tmp_path / "pool.svg").getroot()
    chunk, *drawn = [
        (float(box.get("x")), float(box.get("width"))) for box in picture.findall("{*}rect")[-3:]
    ]
    shares = [(round((x - chunk[0]) / chunk[1], 2), round(w / chunk[1], 2)) for x, w in drawn]
    assert shares == [(0, 0.25), (0.5, 0.5)]
    assert "3 KiB used of 4 KiB reserved" in "".join(picture.itertext())


def test_an_empty_pool_and_a_crowded_one_both_draw():
    pool = Pool(max_chunk=KIB)
    assert "0 B used" in "".join(ElementTree.fromstring(pool.snapshot().to_svg()).itertext())
    blocks = [pool.alloc(KIB) for _ in range(1000)]
    assert f"and {len(blocks) - 64} more" in pool.snapshot().to_svg()
