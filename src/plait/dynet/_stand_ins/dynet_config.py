"""`import dynet_config` gives `plait.dynet_config`."""

import sys

import plait.dynet_config

sys.modules[__name__] = plait.dynet_config
