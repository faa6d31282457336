import random

import pytest
import regex

from plait.recipes._tagger.corpus import Example, MultiwordToken
from plait.recipes._tagger.multiword import MultiwordTokens
from plait.recipes._tagger.plain_text import Tokenizer
from plait.recipes._tagger.vocabulary import Vocabulary


def example(token):
    """A sentence of one token. "du=de+le" is a multiword token."""
    form, _, parts = token.partition("=")
    words = parts.split("+") if parts else [form]
    return Example(words, ["X"] * len(words), [MultiwordToken(form, 0, len(words))] * bool(parts))


TREEBANK = ["Mr.", "l'", "học sinh", "no.", "didn't=did+n't", "Ann's=Ann+'s", "dell'=di+l'"]
TREEBANK += ["du=de+le", "al=a+el", "Al", "its", "its", "its=it+s", "des", *["des=de+les"] * 2]
TREEBANK += ["no", "U.S.A.", "a-b-c-d-e-f", "nfr(.t)"]
EXAMPLES = list(map(example, TREEBANK))
TOKENIZER = Tokenizer(Vocabulary.of(EXAMPLES), MultiwordTokens.of(EXAMPLES))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I know, Mr. O'Neil...", "I|know|,|Mr.|O'Neil|..."),
        ("(1,000.50 at https://example.org/a?b=1)", "(|1,000.50|at|https://example.org/a?b=1|)"),
        ("l'eau l\u2019eau học sinh हिन्दी no.", "l'|eau|l\u2019|eau|học sinh|हिन्दी|no|."),
        ("A-b-c-d-e-f a-b-c nfr(.t), U.S.A.", "A-b-c-d-e-f|a|-|b|-|c|nfr(.t)|,|U.S.A."),
        ("du Du DU des its Its al Al", "de+le|De+le|DE+LE|de+les|its|Its|a+el|Al"),
        ("didn't DIDN'T didn\u2019t", "did+n't|DID+N'T|did+n\u2019t"),
        ("don't Bob's dell'acqua", "do+n't|Bob+'s|di+l'|acqua"),
        ("hi👨\u200d👩\u200d👧you ❤\ufe0fit", "hi|👨\u200d👩\u200d👧|you|❤\ufe0f|it"),
        ("🇫🇷🇩🇪 👍👍🏽👍🏽 #\ufe0f\u20e3 =\u0338", "🇫🇷|🇩🇪|👍|👍🏽👍🏽|#\ufe0f\u20e3|=\u0338"),
    ],
)
def test_text_is_cut_as_the_treebank_has_it(text, expected):
    assert "|".join("+".join(token.words) for token in TOKENIZER(text)) == expected


def test_no_character_is_cut_or_lost():
    draw, alphabet = (
        random.Random(0),
        "nlt's.1 \u0301\u200d\ufe0f\u20e3\u0600\u0e33👍🏽🇫🇷❤\u1100\u1161",
    )
    for _ in range(2000):
        text = "".join(draw.choices(alphabet, k=draw.randrange(10)))
        whole = [one for part in text.split() for one in regex.findall(r"\X", part)]
        assert [one for form, _ in TOKENIZER(text) for one in regex.findall(r"\X", form)] == whole


def test_a_trained_model_writes_multiword_tokens_and_sentence_ids(tagger, tmp_path):
    rows = [("1", "Vin", "NOUN"), ("2-3", "du", "_"), ("2", "de", "ADP"), ("3", "le", "DET")]
    sentence = "".join(f"{n}\t{form}\t_\t{tag}" + "\t_" * 6 + "\n" for n, form, tag in rows)
    (treebank := tmp_path / "train.conllu").write_text((sentence + "\n") * 4)
    tagger("train", treebank, "--out", tmp_path / "m", "--width", 8, "--epochs", 1)
    (path := tmp_path / "input").write_text("\nVin du.\n")

    def tagged(*options):
        lines = tagger("tag", tmp_path / "m", path, *options).stdout.splitlines()
        return [" ".join(line.split("\t")[:2] + line.split("\t")[9:]) for line in lines]

    comments = ["# sent_id = 2", "# text = Vin du."]
    words = ["1 Vin _", "2-3 du SpaceAfter=No", "2 de _", "3 le _", "4 . _"]
    assert tagged() == [*comments, *words, ""]
    assert tagged("--format", "words") == [*comments, "1 Vin _", "2 du. _", ""]


def test_an_email_address_stays_whole_and_a_byte_order_mark_goes():
    forms = [form for form, _ in TOKENIZER("\ufeffTo jane-doe@my-site.org.")]
    assert forms == ["To", "jane-doe@my-site.org", "."]


def test_a_rare_spelling_does_not_outvote_the_common_one():
    slip, plain = example("Its=It+s"), example("its")
    assert MultiwordTokens.of([slip]).expansions == {"Its": ["It", "s"]}
    assert MultiwordTokens.of([slip, plain, plain]).expansions == {}


def test_a_word_that_only_held_out_sentences_have_stays_whole():
    multiword = MultiwordTokens.of([*EXAMPLES, example("e-mail")], TOKENIZER.vocabulary)
    tokens = Tokenizer(TOKENIZER.vocabulary, multiword)("E-mail, e-mail")
    assert [token.words for token in tokens] == [["E-mail"], [","], ["e-mail"]]
