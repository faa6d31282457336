import random
import runpy
import subprocess
import sys

import pytest
from shared_folder import ROOT, public_data

SCRIPT = ROOT / "examples/tree_sentiment.py"
example = runpy.run_path(str(SCRIPT))

TREES = "(3 (2 It) (4 (2 is) (4 lovely)))\n(1 (1 naïve) (2 .))\n"


def read(tmp_path, data):
    (tmp_path / "trees.txt").write_bytes(data)
    return example["read_or_exit"](tmp_path / "trees.txt")


def test_it_learns_that_not_turns_a_phrase_around(tmp_path):
    picker = random.Random(0)

    def phrase():
        label, word = picker.choice([(0, "bad"), (0, "dull"), (1, "good"), (1, "fine")])
        first = picker.choice(["not", "very"])
        return f"({label ^ (first == 'not')} (2 {first}) ({label} {word}))\n"

    for name, count in [("train", 1500), ("dev", 50)]:
        (tmp_path / name).write_text("".join(phrase() for _ in range(count)))
    result = subprocess.run(
        [sys.executable, SCRIPT, "train", "dev"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "dev root accuracy 100.0%" in result.stdout.splitlines()[-1]


def test_it_reads_the_treebank():
    assert len(example["read_trees"](public_data("sst/dev.txt"))) == 1101


@pytest.mark.parametrize(
    "data",
    [
        TREES.encode("utf-8-sig"),
        TREES.replace("\n", "\r\n\r\n").encode(),
        TREES.replace(" (", "\n\t(").strip().encode(),
        TREES.replace("(", "( ").replace(")", " )").encode(),
    ],
)
def test_layout_makes_no_difference(tmp_path, data):
    assert read(tmp_path, data) == read(tmp_path, TREES.encode())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "expected trees, got none"),
        (b"(1 a)\n(2 (1 b)\n(1 c)", r"line 2: expected a '\)'"),
        (b"(1 a))", r"line 1: expected '\(', got '\)'"),
        (b"(NP a)", "line 1: expected a label below 1000, got 'NP'"),
        (b"(1 a (1 b))", "expected either words or phrases"),
        (b"(1 " * 5000, "at most 300 levels"),
        (TREES.encode("utf-16"), "expected UTF-8 text"),
    ],
)
def test_a_bad_file_gets_a_message(tmp_path, data, message):
    with pytest.raises(SystemExit, match=message):
        read(tmp_path, data)
