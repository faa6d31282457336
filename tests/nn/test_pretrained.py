import bz2
import gzip
import io
import lzma
import struct
import tempfile
import zipfile

import numpy as np
import pytest
from layer_checks import kernel_calls, vectors

import plait
from plait import nn

# Words such as the published files have. As a float, 1e-19 has the bytes of a space in it.
VECTORS = {
    "the": [0.5, -1, 1.3563156426940112e-19],
    "1990": [1, 2, 3],
    "#": [0, 0, 0],
    '"': [4, 5, 6],
    "né\xa0e": [7, 8, 9],
    "\x85": [-1e-05, 1, 1],
}
GLOVE = "".join(f"{word} {' '.join(map(str, row))}\n" for word, row in VECTORS.items())
FASTTEXT = "6 3\n" + GLOVE.replace("\n", " \n")


def word2vec(end=b"\n"):
    records = [f"{word} ".encode() + struct.pack("<3f", *row) for word, row in VECTORS.items()]
    return b"6 3\n" + end.join(records) + end


FILES = {
    "glove.txt": GLOVE.encode(),
    "fasttext.vec": FASTTEXT.encode(),
    "fasttext.vec.gz": gzip.compress(FASTTEXT.encode()),
    "fasttext.vec.bz2": bz2.compress(FASTTEXT.encode()),
    "glove.xz": lzma.compress(GLOVE.encode()),
    "word2vec.bin.bz2": bz2.compress(word2vec()),
    "word2vec.bin.xz": lzma.compress(word2vec()),
    "windows.txt": FASTTEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac.txt": f"{FASTTEXT}\n".replace("\n", "\r").encode(),
    "indented.txt": f"\n{GLOVE}".replace("\n", "\n  ").encode(),
    "tabs.tsv": GLOVE.replace(" ", "\t").rstrip("\n").encode(),
    "loose.txt": f"\n{GLOVE}\n\nthe 9 9 9\n".replace(" ", "  ").encode(),
    "word2vec.bin": word2vec(),
    "news.bin.gz": gzip.compress(word2vec(end=b"")),
}


def assert_holds(found, words):
    assert list(found) == list(words)
    for word, vector in found.items():
        assert vector.dtype == np.float32 and np.array_equal(vector, np.float32(VECTORS[word]))


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file(name, tmp_path):
    path = tmp_path / name
    path.write_bytes(FILES[name])
    assert_holds(nn.read_vectors(path), VECTORS)
    assert_holds(nn.read_vectors(path, ["\x85", "absent", "1990"]), ["1990", "\x85"])
    assert_holds(nn.read_vectors(str(path), limit=2), ["the", "1990"])

    with zipfile.ZipFile(io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(path, name)
        with archive.open(name) as member:
            assert_holds(nn.read_vectors(member), VECTORS)
            assert not member.closed


def test_a_binary_file_longer_than_a_buffer():
    rows = vectors(3000, 5)
    records = [f"word{i} ".encode() + row.astype("<f4").tobytes() for i, row in enumerate(rows)]
    found = nn.read_vectors(io.BytesIO(b"3000 5\n" + b"\n".join(records)), binary=True)
    assert list(found) == [f"word{i}" for i in range(3000)]
    assert np.array_equal(list(found.values()), rows)


def test_words_with_spaces_and_other_encodings():
    data = "a 1 2\n. . . 3 4\nat né.com 5 6\n".encode("latin-1")
    assert list(nn.read_vectors(io.BytesIO(data), encoding="latin-1")) == [
        "a",
        ". . .",
        "at né.com",
    ]
    assert nn.read_vectors(io.BytesIO(data), [". . ."], errors="replace")[". . ."][0] == 3


ODD_WORDS = ["apollo 11", "web 2.0", "area 51 base", "chen nan", "", " ", "\u3000", "BZh", "1 2"]


@pytest.mark.parametrize("first", ODD_WORDS)
@pytest.mark.parametrize("header", ["", "19 2\n"])
def test_phrases_and_blank_words_keep_the_width(first, header):
    others = [word for word in ODD_WORDS if word != first]
    words = [first, "apollo", *(f"w{n}" for n in range(9)), *others]
    data = (header + "".join(f"{word} {n}.125 -0.5\n" for n, word in enumerate(words))).encode()
    for wanted in [None, ["apollo"], *([word] for word in ODD_WORDS)]:
        found = nn.read_vectors(io.BytesIO(data), wanted, width=None if header else 2)
        assert {word: vector.tolist() for word, vector in found.items()} == {
            word: [words.index(word) + 0.125, -0.5] for word in wanted or words
        }


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_words_that_differ_only_in_white_space_stay_apart(end):
    words = ["a  b", "a\tb", "a b", "\rc", " c", "c\r", "\r", "c"]
    data = "".join(f"{word} {n}.5 1{end}" for n, word in enumerate(words)).encode()
    for wanted in [None, *([word] for word in words)]:
        found = nn.read_vectors(io.BytesIO(data), wanted)
        assert {word: int(row[0]) for word, row in found.items()} == {
            word: words.index(word) for word in wanted or words
        }


def test_a_blank_first_word_does_not_set_the_width():
    found = nn.read_vectors(io.BytesIO(b" 0.5 1\na 2 3\n"))
    assert {word: vector.tolist() for word, vector in found.items()} == {"": [0.5, 1], "a": [2, 3]}


@pytest.mark.parametrize("options", [{}, {"words": ["apollo"]}, {"limit": 1}])
@pytest.mark.parametrize(
    "data",
    [
        b"apollo 11 0.3 0.4\nb 0.5 0.6\n",
        b"apollo 0.3 0.4\nb 11 0.5 0.6\n",
        b"2 2\napollo 0.3 0.4\nb 0.25 0.5 0.6\n",
        b"2 2\napollo 1 2 3\nb 4 5 6\n",
        b"2 2\napollo 0.3 0.4\nb 0.1 0.2 c 0.5 0.6\n",
    ],
    ids=["first line", "no header", "one too many", "wrong header", "joined lines"],
)
def test_a_line_that_may_have_another_width_is_refused_unless_it_is_given(data, options):
    with pytest.raises(ValueError, match=r"line \d: expected a word and \d numbers.*pass width="):
        nn.read_vectors(io.BytesIO(data), **options)
    assert [len(vector) for vector in nn.read_vectors(io.BytesIO(data), width=2).values()] == [2, 2]


@pytest.mark.parametrize("name", ["fasttext.vec", "word2vec.bin"])
def test_a_given_width_must_be_the_headers(name):
    with pytest.raises(ValueError, match="expected a width of 2, got 3 in the header"):
        nn.read_vectors(io.BytesIO(FILES[name]), width=2, binary=name.endswith("bin"))


@pytest.mark.parametrize(
    ("name", "data", "complaint"),
    [
        ("a.txt", b" \n", "got an empty file"),
        ("a.txt", b"a,1,2\n", "line 1: expected a word and its numbers"),
        ("a.txt", b"a 1 2\n\nb 1\n", "line 3: expected a word and 2 numbers"),
        ("a.txt", b"a 1 2\nb 1 2 3\n", "line 2: expected a word and 2 numbers"),
        ("a.txt", b"a 1 2\nb 1 0,5\n", "line 2: expected 2 numbers.*0,5"),
        ("a.txt", b"a 1 2\nb 1e99 2\n", "line 2: expected finite float32 numbers, got 1e99"),
        ("a.txt", b"a" * 1_000_001, "line 1: expected at most 1,000,000 characters"),
        ("a.vec", b"3 2\na 1 2\n", "the 3 vectors that the header promises, got 1"),
        ("a.txt", GLOVE.encode("utf-16"), "pass encoding="),
        ("a.gz", FILES["fasttext.vec.gz"][:-9], "a whole gzip file"),
        ("a.bz2", FILES["fasttext.vec.bz2"][:12] + bytes(99), "a whole bzip2 file"),
        ("a.xz", FILES["glove.xz"][:30] + b"?" * 99, "a whole xz file"),
        (
            "a.bin",
            b"2 2\nnew york %b\nb %b\n" % (bytes(8), bytes(8)),
            "vector 2: .* word has a space",
        ),
        ("a.zip", b"PK\x03\x04", "a zip archive"),
        ("a.bin", struct.pack("<2i", 793712314, 12), "a fastText model"),
        ("a.w2v", word2vec(), "binary=True"),
        ("a.bin", GLOVE.encode(), "binary=False"),
        ("a.bin", b"1 2\na 0.1 0.25\n", "binary=False"),
        ("a.bin", b"1 99999999999\na ", "a width of up to 100,000"),
        ("a.bin", word2vec()[:-3], "vector 6: .* cut short"),
        ("a.bin", b"1 1\n" + bytes(50_000), "vector 1: expected a word of up to 10,000 bytes"),
        ("a.bin", b"1 1\na " + struct.pack("<f", np.nan), "vector 1: expected finite numbers"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(name, data, complaint, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name}: .*{complaint}"):
        nn.read_vectors(tmp_path / name)


def test_missing_words_start_at_the_scale_of_the_others():
    plait.seed(0)
    given = 5 * vectors(2, 2000)
    table = nn.Embedding.from_vectors([given[0], None, given[1]]).weight.numpy()
    assert np.array_equal(table[::2], given)
    assert table[1].std() == pytest.approx(5, rel=0.1)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_frozen_table_is_saved_and_not_trained_until_it_is_unfrozen(freeze, tmp_path):
    class Model(nn.Module):
        def __init__(self, table):
            self.embed, self.head = nn.Embedding.from_vectors(table, freeze=freeze), nn.Linear(3, 1)

    table = vectors(4, 3)
    model, other = Model(table), Model(0 * table)
    with plait.Graph():
        optimizer = plait.optim.SGD(model.parameters(), lr=1)
        optimizer.step(plait.grad(model.head(model.embed(2)).sum()))
    assert np.array_equal(model.embed.weight, table) == freeze
    plait.save(model, tmp_path / "model")
    plait.load(other, tmp_path / "model")
    assert np.array_equal(other.embed([2, 0]), model.embed([2, 0]))
    model.unfreeze()
    with plait.Graph():
        optimizer.step(plait.grad(model.embed(3).sum()))
    assert np.allclose(model.embed(3), table[3] - 1)
    assert kernel_calls(lambda xs: other.embed(len(xs)), 3, [1, 2, 3]) <= 2


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: nn.read_vectors(3), "a path or a binary file"),
        (lambda: nn.read_vectors("a.txt", "the"), "a list of words"),
        (lambda: nn.Embedding.from_vectors([None]), "at least one vector"),
        (lambda: nn.Embedding.from_vectors({"a": [1.0]}), r"a list such as \[vectors.get"),
        (lambda: nn.Embedding.from_vectors(np.ones(3)), r"vectors of shape \(count, width\)"),
        (lambda: nn.Embedding.from_vectors([None, [1], [np.nan]]), "finite vectors, .* row 2"),
    ],
)
def test_mistakes(call, complaint):
    with pytest.raises((TypeError, ValueError), match=f"expected {complaint}"):
        call()


def test_an_open_temporary_file_is_read():
    with tempfile.NamedTemporaryFile() as file:
        file.write(b"cat 0.5 0.25\n"), file.seek(0)
        assert plait.io.read_vectors(file)["cat"].tolist() == [0.5, 0.25]
