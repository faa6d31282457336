"""`import _dynet` gives `plait.dynet`."""

import sys

import plait.dynet

sys.modules[__name__] = plait.dynet
