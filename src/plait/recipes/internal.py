"""What the other packages of plait use of this one. None of it is public."""

from plait.recipes import _demo as demo
from plait.recipes import _python_trees as python_trees
from plait.recipes._tagger import corpus, files, multiword, scoring, tagging, training

__all__ = ["corpus", "demo", "files", "multiword", "python_trees", "scoring", "tagging", "training"]
