"""Whole programs on the public API, which the command line runs, and the models that they train."""

from plait import _base
from plait.recipes._tagger.tagger import Tagger

__all__ = ["Tagger"]

_base.publish(globals())
