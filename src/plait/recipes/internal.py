"""What the other packages of plait use of this one. None of it is public."""

from plait.recipes import _demo as demo
from plait.recipes import _python_trees as python_trees
from plait.recipes._tagger import corpus, files, scoring, tagging, training
from plait.recipes._tagger.corpus import count_words
from plait.recipes._tagger.multiword import MultiwordTokens
from plait.recipes._tagger.training import Training

__all__ = [
    "MultiwordTokens",
    "Training",
    "corpus",
    "count_words",
    "demo",
    "files",
    "python_trees",
    "scoring",
    "tagging",
    "training",
]
