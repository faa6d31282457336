"""`import _dynet` gives `plait.dynet`, and reads no settings."""

import sys

IS_STAND_IN = True  # `plait.dynet` looks for this while it is being imported.

import plait.dynet  # noqa: E402

sys.modules[__name__] = plait.dynet
