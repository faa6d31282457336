"""Tagging a stream, a batch at a time, so that memory does not grow with the text."""

import itertools
import re
import select
from collections.abc import Iterable, Iterator
from io import BufferedReader
from pathlib import Path

from plait.io import Sentence, parse_conllu, read_lines
from plait.recipes._tagger.corpus import check_limits
from plait.recipes._tagger.model import WORDS_AT_ONCE, Tagger
from plait.recipes._tagger.plain_text import as_conllu

_UPOS = 3
_CHARACTERS_AT_ONCE = 1_000_000
_LINES_TO_GUESS_BY = 100
_CONLLU = re.compile(r"[0-9]+([-.][0-9]+)?\t.*\t|# *(sent_id|text|newdoc id|global.columns) *=")


def tag_file(model: Tagger, file: BufferedReader, form: str | None) -> Iterator[str]:
    """The file as CoNLL-U with the model's tags, in pieces. Its form is guessed unless given."""
    lines = read_lines(file)
    if form is None:
        form, lines = _guess_form(file.name, lines)
    if form != "conllu":
        lines = as_conllu(lines, file.name, known=model.vocabulary if form == "text" else None)
    for batch in _batches(parse_conllu(lines, file.name), file):
        tags = model.tag([[word.form for word in words] for words, _ in batch if words])
        remaining = itertools.chain.from_iterable(tags)
        yield "".join(_retagged(sentence, remaining) for sentence in batch)


def _guess_form(name: str, lines: Iterator[str]) -> tuple[str, Iterator[str]]:
    """Guess the format from the file's name or first lines. Also returns all the lines."""
    is_conllu, first = ".conll" in Path(name).name.lower(), []
    for line in itertools.islice(lines, _LINES_TO_GUESS_BY):
        first.append(line)
        is_conllu = is_conllu or bool(_CONLLU.match(line))
        if is_conllu or (line.strip() and not line.startswith("#")):
            break
    return "conllu" if is_conllu else "text", itertools.chain(first, lines)


def _batches(sentences: Iterable[Sentence], file: BufferedReader) -> Iterator[list[Sentence]]:
    """A batch ends when it is full or no more input is ready, so interactive use never waits."""
    batch, lines, characters = [], 0, 0
    for sentence in sentences:
        for word in sentence.words:
            check_limits(word.form, int(word.id), file.name, word.line)
        batch.append(sentence)
        lines += len(sentence.lines)
        characters += sum(map(len, sentence.lines.values()))
        if lines >= WORDS_AT_ONCE or characters >= _CHARACTERS_AT_ONCE or _no_input_is_ready(file):
            yield batch
            batch, lines, characters = [], 0, 0
    yield batch


def _no_input_is_ready(file: BufferedReader) -> bool:
    return file.closed or not select.select([file], [], [], 0)[0]


def _retagged(sentence: Sentence, tags: Iterator[str]) -> str:
    lines = dict(sentence.lines)
    for word in sentence.words:
        columns = lines[word.line].split("\t")
        columns[_UPOS] = next(tags)
        lines[word.line] = "\t".join(columns)
    return "".join(lines.values())
