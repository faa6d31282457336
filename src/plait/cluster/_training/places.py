"""Where in the script a call is made. Ranks run one script, so this tells their calls apart."""

import sys
from types import FrameType
from typing import NamedTuple


class Place(NamedTuple):
    stack: int  # A digest of the line numbers of all the callers. A float holds it exactly.
    line: str  # The innermost line outside plait.


def current_place() -> Place:
    frame: FrameType | None = sys._getframe(1)
    numbers, line = [], ""
    while frame:
        numbers.append(frame.f_lineno or 0)
        if not line and not frame.f_globals.get("__name__", "").startswith("plait."):
            line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return Place(hash(tuple(numbers)) % 2**52, line)
