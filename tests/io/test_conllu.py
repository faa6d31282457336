import bz2
import gzip
import lzma
import re

import pytest
from shared_folder import public_data

from plait import io


def row(word_id, form, upos="X"):
    return "\t".join([str(word_id), form, "_", upos, *"______"]) + "\n"


TEXT = "".join(
    [
        "# text = Vámonos al mar\n",
        row("1-2", "Vámonos", "_"),
        row(1, "Vamos", "VERB"),
        row(2, "nos", "PRON"),
        row("2.1", "vamos", "VERB"),
        row(3, "#", "SYM"),
        "\n",
        row(1, "học sinh", "NOUN"),
        row(2, "100  000", "NUM"),
        row(3, "a\u2028b\x85c"),  # Unicode ends a line at these, and CoNLL-U does not.
        "\n",
    ]
)
WORDS = [
    [("Vamos", "VERB"), ("nos", "PRON"), ("#", "SYM")],
    [("học sinh", "NOUN"), ("100  000", "NUM"), ("a\u2028b\x85c", "X")],
]
FIRST, SECOND = (half + "\n\n" for half in TEXT.split("\n\n")[:2])
SAVED_AS = {
    "clean": TEXT.encode(),
    "gzip": gzip.compress(TEXT.encode()),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "joined gzips": gzip.compress(FIRST.encode()) + gzip.compress(SECOND.encode()),
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "joined marks": FIRST.encode("utf-8-sig") + SECOND.encode("utf-8-sig"),
    "Windows": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac": TEXT.replace("\n", "\r").encode(),
    "no last blank line": TEXT[:-1].encode(),
    "no last line end": TEXT[:-2].encode(),
    "spare blank lines": ("\n" + TEXT.replace("\n\n", "\n\n \t\n\n")).encode(),
    "trailing tabs": TEXT.replace("\n", "\t\n").encode(),
    "a last comment": (TEXT + "# The end\n").encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(data):
        (path := tmp_path / "treebank").write_bytes(data)
        return list(io.read_conllu(path))

    return read


@pytest.mark.parametrize("how", SAVED_AS)
def test_the_words_are_the_same_however_the_file_was_saved(read, how):
    sentences = read(SAVED_AS[how])
    assert [[(word.form, word.upos) for word in words] for words, _ in sentences] == WORDS
    assert all(word.misc == "_" for words, _ in sentences for word in words)


@pytest.mark.parametrize("how", [how for how in SAVED_AS if not re.search("zip|xz", how)])
def test_no_line_is_lost(tmp_path, how):
    (path := tmp_path / "treebank").write_bytes(SAVED_AS[how])
    with path.open("rb") as file:
        sentences = list(io.parse_conllu(io.read_lines(file), "treebank"))
    kept = "".join(line for _, lines in sentences for line in lines.values())
    assert kept == SAVED_AS[how].decode().replace("\ufeff", "")


def test_conllu_plus_is_read_by_its_declared_columns(read):
    first = "# global.columns = ID UPOS FORM PARSEME:MWE\n1-2\t_\tdu\t*\n1\tADP\tde\t*\n\n"
    second = "# global.columns = FORM UPOS\n# A note\n# text = b\tc\n#\tSYM\nb\tX\n\nc\tX\n"
    words = [word for words, _ in read((first + second).encode()) for word in words]
    assert words[0] == (3, "1", "de", "_", "ADP", *"______")
    assert [word.id + word.form + word.upos for word in words[1:]] == ["1#SYM", "2bX", "1cX"]


def test_a_word_knows_its_line(read):
    assert [word.line for words, _ in read(TEXT.encode()) for word in words] == [3, 4, 6, 8, 9, 10]


FAULTS = {
    "spaces": (
        TEXT.replace("\t", " ").encode(),
        "line 2: expected 10 columns .* spaces in place of tabs",
    ),
    "a tab in a word": (
        row(1, "a\tb").encode(),
        "line 1: expected 10 columns between tabs, got 11",
    ),
    "no blank line": ((FIRST[:-1] + SECOND).encode(), "line 7: expected word 4 or a blank line"),
    "a bad ID": (row("one", "a").encode(), "line 1: expected word 1 .* got the ID 'one'"),
    "no word": (row(1, "").encode(), "line 1: expected a word in the FORM column"),
    "Latin-1": ((row(1, "a") + row(2, "é")).encode("latin-1"), "line 2: expected UTF-8"),
    "UTF-16": (TEXT.encode("utf-16"), "line 1: expected UTF-8"),
    "cut gzip": (gzip.compress(TEXT.encode())[:-9], r"line \d+: expected a whole gzip file"),
    "cut xz": (lzma.compress(TEXT.encode())[:-9], r"line \d+: expected a whole xz file"),
    "no FORM": (b"# global.columns = ID UPOS\n", "line 1: expected global.columns .* FORM"),
    "comment or word": (b"# global.columns = FORM UPOS\n# a\tb\n", "line 2: .* may be either"),
    "a column twice": (b"# global.columns = FORM FORM\n", "line 1: expected .* distinct columns"),
    "other columns": (b"# global.columns = ID FORM\n1\ta\tX\n", "line 2: expected 2 columns"),
    "endless line": (gzip.compress(b"a" * 2_000_000), "line 1: expected at most 1,000,000"),
    "endless comments": ((b"#" * 999 + b"\n") * 6000, "line 5001: expected a sentence of at most"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_reported_with_its_file_and_line(read, tmp_path, fault):
    data, complaint = FAULTS[fault]
    with pytest.raises(ValueError, match=f"^{re.escape(str(tmp_path))}/treebank, {complaint}"):
        read(data)


def test_sentences_come_before_the_rest_is_read():
    lines = iter([row(1, "a"), "\n", "unread"])
    assert next(io.parse_conllu(lines, "stream")).words[0].form == "a"
    assert list(lines) == ["unread"]


def test_the_formats_own_valid_files():
    paths = sorted(public_data("conllu-valid").glob("*.conllu"))
    assert paths
    for path in paths:
        forms = [word.form for words, _ in io.read_conllu(path) for word in words]
        assert forms == re.findall(r"^\d+\t([^\t]+)", path.read_text("utf-8"), re.M), path
