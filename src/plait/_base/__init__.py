"""What every other package needs: checks of arguments, locks, and facts about this process."""

from plait._base._arrays import (
    BOOL,
    DTYPES,
    FLOAT32,
    INT64,
    Array,
    as_array,
    check_size,
    describe,
    dtype_number,
    printable,
)
from plait._base._checks import axis_number, real_number, whole_number
from plait._base._dependants import Dependant, Dependants
from plait._base._devices import CPU, cuda_ordinal, device_number
from plait._base._drawing import to_dot, to_svg
from plait._base._frames import calling_frames, calling_line, describe_line, variables_of
from plait._base._locks import Call, Lock, between_commits, commit, entered_safely
from plait._base._machine import get_num_threads, instruction_set, set_num_threads
from plait._base._narrow_storage import RuinedError, encoded_storage, from_stored, narrow_arrays
from plait._base._pickles import pickle_hook
from plait._base._public import publish
from plait._base._rank import RANK_VARIABLE, SIZE_VARIABLE, announced, rank, size, weight_watchers
from plait._base._weight_formats import ENCODING, NARROW_FORMATS, SCALES, Encoding, from_version_1
from plait._core import device_name

__all__ = [
    "BOOL",
    "CPU",
    "DTYPES",
    "ENCODING",
    "FLOAT32",
    "INT64",
    "NARROW_FORMATS",
    "RANK_VARIABLE",
    "SCALES",
    "SIZE_VARIABLE",
    "Array",
    "Call",
    "Dependant",
    "Dependants",
    "Encoding",
    "Lock",
    "RuinedError",
    "announced",
    "as_array",
    "axis_number",
    "between_commits",
    "calling_frames",
    "calling_line",
    "check_size",
    "commit",
    "cuda_ordinal",
    "describe",
    "describe_line",
    "device_name",
    "device_number",
    "dtype_number",
    "encoded_storage",
    "entered_safely",
    "from_stored",
    "from_version_1",
    "get_num_threads",
    "instruction_set",
    "narrow_arrays",
    "pickle_hook",
    "printable",
    "publish",
    "rank",
    "real_number",
    "set_num_threads",
    "size",
    "to_dot",
    "to_svg",
    "variables_of",
    "weight_watchers",
    "whole_number",
]
