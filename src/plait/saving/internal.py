"""What the other packages of plait use of this one. None of it is public."""

from plait.saving._loading import MAY_BE_UNLISTED, OPTIONAL_PREFIX, doubtful_matrices, load_state
from plait.saving._parts import Checkpointed, Inventory, KeptElsewhere
from plait.saving._plain_values import Encoder, decode_value
from plait.saving._plan import LoadPlan
from plait.saving._sources import PLAIT_LAYOUT, Source, prefixes_in_plait_layout, with_layout_of

__all__ = [
    "MAY_BE_UNLISTED",
    "OPTIONAL_PREFIX",
    "PLAIT_LAYOUT",
    "Checkpointed",
    "Encoder",
    "Inventory",
    "KeptElsewhere",
    "LoadPlan",
    "Source",
    "decode_value",
    "doubtful_matrices",
    "load_state",
    "prefixes_in_plait_layout",
    "with_layout_of",
]
