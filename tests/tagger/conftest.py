import random

import pytest
from typer.testing import CliRunner

from plait.cli._app import app

# Each stem is a noun or a verb by its place alone. The other open words are known by their endings.
STEMS = ["fish", "duck", "watch", "park", "train", "ice skate"]


def toy_sentence(draw):
    def coined(ending):
        return "".join(draw.choices("bdgkmptaeiou", k=4)) + ending

    def noun_phrase():
        adjectives = [(coined("ous"), "ADJ") for _ in range(draw.randrange(2))]
        return [(draw.choice(["the", "a"]), "DET"), *adjectives, (draw.choice(STEMS), "NOUN")]

    verb = [("they", "PRON"), (draw.choice(STEMS), "VERB")]
    last = draw.choice([(coined("ly"), "ADV"), (coined("").title(), "PROPN")])
    return [*verb, *noun_phrase(), last, (".", "PUNCT")]


def toy_treebank(sentences, seed):
    draw, lines = random.Random(seed), []
    for number in range(sentences):
        lines.append(f"# sent_id = {number}\n")
        for position, (word, tag) in enumerate(toy_sentence(draw), start=1):
            lines.append(f"{position}\t{word}\t_\t{tag}\t_\t_\t0\tdep\t_\t_\n")
        lines.append("\n")
    return "".join(lines)


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A folder with train.conllu and dev.conllu, in a language that is learnt in a moment."""
    folder = tmp_path_factory.mktemp("toy")
    (folder / "train.conllu").write_text(toy_treebank(120, seed=0))
    (folder / "dev.conllu").write_text(toy_treebank(40, seed=1))
    return folder


@pytest.fixture(scope="session")
def tagger():
    """Runs `plait tagger` in this process. An exception that it lets out fails the test."""

    def tagger(*arguments, status=0):
        result = CliRunner().invoke(app, ["tagger", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return tagger


@pytest.fixture(scope="session")
def model(toy, tagger):
    path = toy / "toy.model"
    tagger("train", toy / "train.conllu", "--out", path, "--width", 16, "--epochs", 12)
    return path
