import re
import subprocess
import sys

import pytest
from concurrency import PATIENCE
from shared_folder import ROOT, public_data


def command(name, *arguments):
    return [sys.executable, ROOT / "examples" / name, *map(str, arguments)]


def run(name, *arguments):
    return subprocess.run(
        command(name, *arguments), capture_output=True, text=True, timeout=PATIENCE
    )


def test_the_ensemble_beats_its_average_member():
    *members, ensemble = map(
        float, re.findall(r"\d\.\d+", run("ensemble.py", "--steps", 40).stdout)
    )
    assert len(members) == 4 and ensemble < sum(members) / 4 - 0.02 and max(members) < 4.2


def conllu(*words):
    return "".join(
        f"{position}\t{form}\t_\t{tag}\t_\t_\t{head}\t{label}\t_\t_\n"
        for position, (form, tag, head, label) in enumerate(words, start=1)
    )


SENTENCE = conllu(
    ("Cats", "NOUN", 2, "nsubj"), ("eat", "VERB", 0, "root"), ("fish", "NOUN", 2, "obj")
)


def test_the_parser_learns_a_file_as_windows_saves_it(tmp_path):
    path = tmp_path / "cats.conllu"
    text = "# text = Cats eat fish\n1-2\tCatseat" + "\t_" * 8 + "\n" + SENTENCE
    path.write_text(f"{text}\n{text}", encoding="utf-8-sig", newline="\r\n")
    output = run("parser.py", path, path, "--epochs", 20).stdout
    assert output == "6 words: 100.0% right heads, 100.0% right heads and labels\n"


def test_the_parser_learns_real_sentences(tmp_path):
    sentences = public_data("ud/en_ewt-dev.conllu").read_text(encoding="utf-8").split("\n\n")
    for name, part in [("train", sentences[::8]), ("dev", sentences[1::40])]:
        (tmp_path / name).write_text("\n\n".join(part), encoding="utf-8")
    output = run("parser.py", tmp_path / "train", tmp_path / "dev", "--epochs", 2).stdout
    assert float(re.search(r"([\d.]+)% right heads,", output)[1]) > 55


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", ": expected sentences, got none"),
        (
            SENTENCE.replace("\t", " "),
            ", line 1: expected 10 columns between tabs, got 1; "
            "it seems to have spaces in place of tabs",
        ),
        (SENTENCE * 2, ", line 4: expected word 4 or a blank line, got the ID '1'"),
        (SENTENCE.replace("\t0\t", "\t_\t"), ", line 2: expected a head's number, got '_'"),
    ],
    ids=["empty", "spaces", "no blank line", "no head"],
)
def test_the_parser_names_what_is_wrong_with_a_file(tmp_path, text, complaint):
    path = tmp_path / "bad.conllu"
    path.write_text(text)
    assert run("parser.py", path, path).stderr == f"{path}{complaint}\n"
