"""Tagging a stream, a batch at a time, so that memory does not grow with the text."""

import itertools
import re
import select
from collections.abc import Iterable, Iterator
from io import BufferedReader
from pathlib import Path

from plait.io import Sentence, conllu_columns, parse_conllu, read_lines
from plait.recipes._tagger.corpus import check_limits
from plait.recipes._tagger.model import WORDS_AT_ONCE
from plait.recipes._tagger.plain_text import as_conllu
from plait.recipes._tagger.tagger import Tagger

_CHARACTERS_AT_ONCE = 1_000_000
_LINES_TO_GUESS_BY = 100
_ID = re.compile(r"[0-9]+([-.][0-9]+)?")
_CONLLU = re.compile(rf"{_ID.pattern}\t.*\t|# *(sent_id|text|newdoc id|global.columns) *=")


def tag_file(tagger: Tagger, file: BufferedReader, form: str | None) -> Iterator[str]:
    """The file as CoNLL-U with the tagger's tags, in pieces. Its form is guessed unless given."""
    lines = read_lines(file)
    if form is None:
        form, lines = _guess_form(file.name, lines)
    if form != "conllu":
        tokenizer = tagger._tokenizer if form == "text" else None
        lines = as_conllu(lines, file.name, tokenizer, tagger._numbers_sentences)
    columns = None
    for batch in _batches(parse_conllu(lines, file.name), file):
        tagged = tagger.tag_all([word.form for word in words] for words, _ in batch)
        pieces: list[str] = []
        for sentence, pairs in zip(batch, tagged, strict=True):
            columns = conllu_columns(sentence.lines.values(), columns)
            pieces += _retagged(sentence, [tag for _, tag in pairs], columns)
        yield "".join(pieces)


def _guess_form(name: str, lines: Iterator[str]) -> tuple[str, Iterator[str]]:
    """Guess the format from the file's name or first lines. Also returns all the lines."""
    is_conllu, first = ".conll" in Path(name).name.lower(), []
    for line in itertools.islice(lines, _LINES_TO_GUESS_BY):
        first.append(line)
        is_conllu = is_conllu or bool(_CONLLU.match(line))
        if is_conllu or (line.strip() and not line.startswith("#")):
            break
    lines = itertools.chain(first, lines)
    return ("conllu", lines) if is_conllu else ("text", _only_prose(name, lines))


def _only_prose(name: str, lines: Iterator[str]) -> Iterator[str]:
    """Stop at a row of CoNLL-U, which the guess missed if it has no tabs or comes after a title."""
    for number, line in enumerate(lines, start=1):
        if _looks_like_a_row(line.split()):
            cause = "after other text" if line.count("\t") >= 9 else "with spaces in place of tabs"
            raise ValueError(
                f"{name}, line {number}: expected plain text or CoNLL-U, got what seems to be "
                f"CoNLL-U {cause}; if it is plain text, pass --format text"
            )
        yield line


def _looks_like_a_row(cells: list[str]) -> bool:
    """An ID, and then empty columns or a tag and a head's number where CoNLL-U has them."""
    if len(cells) < 10 or not _ID.fullmatch(cells[0]):
        return False
    upos, head, deprel = cells[3], cells[6], cells[7]
    is_parsed = len(cells) == 10 and upos.isupper() and head.isdecimal() and deprel.islower()
    return is_parsed or cells.count("_") >= 2


def _batches(sentences: Iterable[Sentence], file: BufferedReader) -> Iterator[list[Sentence]]:
    """A batch ends when it is full or no more input is ready, so interactive use never waits."""
    batch, lines, characters = [], 0, 0
    for sentence in sentences:
        for word in sentence.words:
            check_limits(word.form, int(word.id), f"{file.name}, line {word.line}")
        batch.append(sentence)
        lines += len(sentence.lines)
        characters += sum(map(len, sentence.lines.values()))
        if lines >= WORDS_AT_ONCE or characters >= _CHARACTERS_AT_ONCE or _no_input_is_ready(file):
            yield batch
            batch, lines, characters = [], 0, 0
    yield batch


def _no_input_is_ready(file: BufferedReader) -> bool:
    return file.closed or not select.select([file], [], [], 0)[0]


def _retagged(sentence: Sentence, tags: list[str], columns: list[str]) -> Iterator[str]:
    """The sentence's lines with new tags. A CoNLL-U Plus file with no UPOS column gains one."""
    tag_on_line = {word.line: tag for word, tag in zip(sentence.words, tags, strict=True)}
    for number, line in sentence.lines.items():
        row, tag = line.rstrip(), tag_on_line.get(number)
        cells, end = row.split("\t"), line[len(row) :]
        if "UPOS" in columns:
            if tag:
                cells[columns.index("UPOS")] = tag
        elif tag or (row and not row.startswith("#")):
            cells.append(tag or "_")
        elif conllu_columns([line], before=["UPOS"]) == columns:  # The line that declares them.
            cells[-1] += " UPOS"
        yield "\t".join(cells) + end
