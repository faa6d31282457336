"""How the launcher labels and interleaves what the ranks write."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from plait.cluster._launching import output


@pytest.fixture
def terminal(tmp_path):
    """`write(rank, data)` returns once the data is written, and `shown()` ends the output."""
    with open(tmp_path / "terminal", "wb") as file:
        writer = output.Output((file.fileno(), file.fileno()), pytest.fail)
        written = [threading.Semaphore(0) for _ in range(3)]

        def write(rank, data, stream=0):
            writer.add(rank, stream, data, written[rank].release)
            assert written[rank].acquire(timeout=10)

        def shown():
            writer.close(give_up=lambda: False)
            return (tmp_path / "terminal").read_bytes()

        yield write, shown


@pytest.mark.parametrize(
    ("writes", "expected"),
    [
        ([(0, b"a"), (0, b"b\n\n\x8a")], b"[0] ab\n[0] \n[0] \x8a\n"),
        ([(0, b"a\r"), (0, b"\nb\r\n")], b"[0] a\r\n[0] b\r\n"),
        ([(0, b"1/2\r"), (0, b"2/2\n")], b"[0] 1/2\r[0] 2/2\n"),
        ([(0, b"\r1"), (1, b"\r2"), (0, b"\r3\n")], b"[0] \r[0] 1\r[1] 2\r[0] 3\n"),
        ([(0, b"\r1"), (1, b"a\n"), (0, b"\r2")], b"[0] \r[0] 1\n[1] a\n[0] \r[0] 2\n"),
        ([(0, b"wait"), (1, b"a\n"), (0, b"ed\n")], b"[0] wait\n[1] a\n[0] ed\n"),
        ([(0, b"out"), (0, b"error\n", 1)], b"[0] out\n[0] error\n"),
    ],
    ids=["pieces", "CRLF", "a bar", "two bars", "a bar and a line", "a pause", "two streams"],
)
def test_every_line_and_every_redrawing_has_its_label(terminal, monkeypatch, writes, expected):
    monkeypatch.setattr(output, "_HOLD_SECONDS", 0.01)
    write, shown = terminal
    for arguments in writes:
        write(*arguments)
    assert shown() == expected


def test_lines_of_any_length_stay_whole_while_other_ranks_write(terminal, monkeypatch):
    monkeypatch.setattr(output, "_HOLD_SECONDS", 20)
    write, shown = terminal

    def chatter(rank):
        draw = random.Random(rank)
        lines = [b"%d" % rank * draw.choice([0, 5, 300_000]) for _ in range(20)]
        text = b"\n".join(lines) + b"\n"
        while text:
            size = draw.choice([1, 100, 16384])
            write(rank, text[:size])
            text = text[size:]
        return lines

    with ThreadPoolExecutor(3) as pool:
        written = list(pool.map(chatter, range(3)))
    lines = shown().splitlines()
    assert len(lines) == 60
    for rank in range(3):
        assert [line[4:] for line in lines if line.startswith(b"[%d] " % rank)] == written[rank]
