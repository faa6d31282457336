import gzip
import itertools
import re
import subprocess
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest
from concurrency import on_linux, run_script, unsanitized
from shared_folder import public_data

from plait.recipes import Tagger
from plait.recipes._tagger import vocabulary

TAG = [sys.executable, "-m", "plait", "tagger", "tag"]
SEEMS = "expected plain text or CoNLL-U, got what seems to be CoNLL-U"
CONLLU = (
    "# text = they fish\r\n"
    "1-2\ttheyfish\t_\t_\t_\t_\t_\t_\t_\t_\r\n"
    "1\tthey\tthey\t{}\tPRP\tCase=Nom\t2\tnsubj\t_\t_\r\n"
    "2\tice skate\t_\t{}\t_\t_\t0\troot\t_\tNote=[bold]é\r\n"
    "2.1\tfish\t_\tKEPT\t_\t_\t_\t_\t0:root\t_\r\n"
    "\r\n"
    "\r\n"
    "# A last comment, with no line end"
)


def without_tags(data):
    return re.sub(rb"(?m)^(\d+\t[^\t]*\t[^\t]*\t)[^\t]*", rb"\1_", data)


def column(conllu, number):
    return [line.split("\t")[number - 1] for line in conllu.splitlines() if "\t" in line]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_only_the_upos_column_changes(tagger, model, tmp_path, pack):
    (path := tmp_path / "input").write_bytes(pack(CONLLU.format("_", "WRONG").encode()))
    assert tagger("tag", model, path).stdout_bytes == CONLLU.format("PRON", "VERB").encode()


def test_the_formats_own_valid_files_pass_through(tagger, model):
    paths = sorted(public_data("conllu-valid").glob("*.conllu"))
    assert paths
    for path in paths:
        tagged = tagger("tag", model, path).stdout_bytes
        assert without_tags(tagged) == without_tags(path.read_bytes()), path


def test_plain_text_becomes_conllu(tagger, model, tmp_path):
    (path := tmp_path / "input.txt").write_text("they ice skate a famous duck slowly.\n\n# a\n")
    tagged = tagger("tag", model, path).stdout
    assert column(tagged, 2) == [
        "they",
        "ice skate",
        "a",
        "famous",
        "duck",
        "slowly",
        ".",
        "#",
        "a",
    ]
    assert column(tagged, 4)[:7] == ["PRON", "VERB", "DET", "ADJ", "NOUN", "ADV", "PUNCT"]
    assert column(tagged, 10)[4:7] == ["_", "SpaceAfter=No", "_"]
    assert column(tagger("tag", model, path, "--format", "words").stdout, 2) == (
        path.read_text().split()
    )
    path.write_text(tagged)
    assert tagger("tag", model, path).stdout == tagged


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            "ID FORM UPOS HEAD\n1|they|_|2\n2|fish|X|0",
            "ID FORM UPOS HEAD\n1|they|PRON|2\n2|fish|VERB|0",
        ),
        ("form upos\r\nthey|_\r\nfish|_\r\n", "form upos\r\nthey|PRON\r\nfish|VERB\r\n"),
        (
            "ID FORM\n# A note\n1-2|theyfish\n1|they\n2|fish\n\n",
            "ID FORM UPOS\n# A note\n1-2|theyfish|_\n1|they|PRON\n2|fish|VERB\n\n",
        ),
    ],
    ids=["in the middle", "last", "absent"],
)
def test_conllu_plus_gets_tags_in_its_own_upos_column(tagger, model, tmp_path, given, expected):
    def file(text):
        declaration, _, rows = text.replace("|", "\t").partition("\n")
        return f"# global.columns = {declaration}\n{rows.rstrip()}\n\n{rows}".encode()

    (path := tmp_path / "input").write_bytes(file(given))
    assert tagger("tag", model, path).stdout_bytes == file(expected)


def test_prose_that_starts_with_a_number_is_prose(tagger, model, tmp_path):
    (path := tmp_path / "input").write_text("1 cup of sugar and then 2 eggs go in\n")
    assert len(column(tagger("tag", model, path).stdout, 2)) == 10
    path.write_text("1 they _ _ _ _ _ _ _ _\n")
    assert len(column(tagger("tag", model, path, "--format", "text").stdout, 2)) == 10


def test_the_python_call_tags_text_and_words(model):
    tagger, words = Tagger.load(str(model)), ["they", "ice skate", "a", "duck", "slowly", "."]
    expected = list(zip(words, ["PRON", "VERB", "DET", "NOUN", "ADV", "PUNCT"], strict=True))
    assert tagger.tag("they ice  skate a duck slowly.\n") == tagger.tag(words) == expected
    assert list(tagger.tag_all([words, "", [], " ".join(words)])) == [expected, [], [], expected]
    assert next(tagger.tag_all(itertools.repeat(words))) == expected
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(tagger.tag, [words] * 6)) == [expected] * 6


@pytest.mark.parametrize(
    ("method", "argument", "complaint"),
    [
        ("tag", [["they"]], "for several sentences, call tag_all"),
        ("tag", None, "expected text or its words, got None"),
        ("tag_all", "they fish", "for one sentence, call tag"),
        ("tag_all", ["they", ["fish", ""]], "sentence 2: expected words, got an empty string"),
        ("tag", itertools.repeat("a"), "a sentence of at most 10,000 words"),
    ],
)
def test_mistakes_in_the_python_call(model, method, argument, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        list(getattr(Tagger.load(model), method)(argument))


def test_both_ways_to_type_an_accent_are_one_word():
    composed, decomposed = (unicodedata.normalize(form, "Việt") for form in ["NFC", "NFD"])
    assert vocabulary.features(composed) == vocabulary.features(decomposed)
    assert vocabulary.letters(composed) == vocabulary.letters(decomposed)


def test_standard_input_is_answered_before_it_ends(model):
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [*TAG, model], stdin=pipe, stdout=pipe, stderr=pipe, text=True
    ) as process:
        for verb in ["fish", "duck"]:
            print("they", verb, "a park .", file=process.stdin, flush=True)
            answer = "".join(process.stdout.readline() for _ in range(8))
            assert column(answer, 4) == ["PRON", "VERB", "DET", "NOUN", "PUNCT"]
        process.stdout.close()  # As `| head` does.
        print("they fish", file=process.stdin, flush=True)
        assert process.stderr.read() == ""


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("# sent_id = 1\n1 they _ _\n", "line 2: expected 10 columns"),
        ("1 they _ _ _ _ _ _ _ _\n", f"line 1: {SEEMS} with spaces in place of tabs"),
        ("# A note\n1  I  I  PRON  PRP  Case=Nom  2  nsubj  2:nsubj  _\n", f"line 2: {SEEMS} with"),
        ("A title\n1\tthey" + "\t_" * 8, f"line 2: {SEEMS} after other text"),
        ("fine\n\n" + "a" * 10_001, "line 3: expected a word of at most 10,000 characters"),
        ("fine\n" + "a " * 10_001, "line 2: expected a sentence of at most 10,000 words"),
        ("fine\n\0", "line 2: expected UTF-8 text"),
    ],
    ids=["malformed", "spaces", "aligned", "title", "long word", "long sentence", "binary"],
)
def test_bad_input_is_reported_with_its_line(tagger, model, tmp_path, text, complaint):
    (path := tmp_path / "input").write_text(text)
    assert tagger("tag", model, path, status=1).stderr.startswith(f"{path}, {complaint}")


def test_the_longest_word_and_sentence_are_tagged(tagger, model, tmp_path):
    (path := tmp_path / "input").write_text("a " * 9_999 + "b" * 10_000)
    assert len(column(tagger("tag", model, path).stdout, 4)) == 10_000


@on_linux
@unsanitized
def test_ten_times_the_text_takes_no_more_memory(model, tmp_path):
    def peak_kilobytes(lines):
        # Every line has new words, which a cache would keep.
        path = tmp_path / "input.txt"
        path.write_text("".join(f"they w{n} the x{n} y{n} .\n" for n in range(lines)))
        status = run_script(f"""
            import contextlib, os
            from plait.cli._app import app
            with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
                app(["tagger", "tag", {str(model)!r}, {str(path)!r}], standalone_mode=False)
            print(open("/proc/self/status").read())
        """)
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1])

    # The margin is two huge pages. Keeping the new words alone would take more.
    assert peak_kilobytes(30_000) < peak_kilobytes(3_000) + 4_200
