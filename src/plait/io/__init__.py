"""Files: named arrays with metadata, lines of text, word vectors, and CoNLL-U treebanks."""

from plait import _base
from plait.io._arrays import read_arrays, write_arrays
from plait.io._conllu import Sentence, Word, conllu_columns, parse_conllu, read_conllu
from plait.io._lines import read_lines
from plait.io._vector_files import read_vectors

__all__ = [
    "Sentence",
    "Word",
    "conllu_columns",
    "parse_conllu",
    "read_arrays",
    "read_conllu",
    "read_lines",
    "read_vectors",
    "write_arrays",
]

_base.publish(globals())
