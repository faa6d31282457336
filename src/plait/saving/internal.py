"""What the other packages of plait use of this one. None of it is public."""

from plait.saving._int8 import stored_arrays
from plait.saving._loading import OPTIONAL_PREFIX, LoadPlan, load_state
from plait.saving._parts import Checkpointed, Inventory
from plait.saving._plain_values import decode_value, encode_value
from plait.saving._sources import Source

__all__ = [
    "OPTIONAL_PREFIX",
    "Checkpointed",
    "Inventory",
    "LoadPlan",
    "Source",
    "decode_value",
    "encode_value",
    "load_state",
    "stored_arrays",
]
