"""`import dynet` gives `plait.dynet`."""

import sys

import plait.dynet
from plait.dynet.internal import read_settings_again

read_settings_again()
sys.modules[__name__] = plait.dynet
