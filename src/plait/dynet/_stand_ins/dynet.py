"""`import dynet` gives `plait.dynet`."""

import sys

IS_STAND_IN = True  # `plait.dynet` looks for this while it is being imported.

import plait.dynet  # noqa: E402
from plait.dynet.internal import init_on_import  # noqa: E402

init_on_import()
sys.modules[__name__] = plait.dynet
