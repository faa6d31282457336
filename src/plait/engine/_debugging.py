"""What tells users which of their lines went wrong."""

import inspect
import linecache
from types import FrameType
from typing import Any

_LIBRARIES = ("plait", "numpy")


def calling_frames() -> list[FrameType]:
    """The stack, from this function's caller out to the first frame of the user's own code."""
    frames: list[FrameType] = []
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        frames.append(frame)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            break
    return frames


def check_finite(made: Any) -> None:
    """What `Graph(check_finite=True)` calls with the result of each operation."""
    _, *inside_plait, user = calling_frames()
    path, line = user.f_code.co_filename, user.f_lineno
    origin = f"recorded at {path}:{line}"
    if inside_plait:
        origin += f" inside {inside_plait[-1].f_code.co_qualname.removesuffix('.__call__')}"
    if code := linecache.getline(path, line).strip():
        origin += f": {code}"
    # A path may hold bytes that are not UTF-8.
    origin = origin.encode(errors="backslashreplace").decode()
    (made[0] if isinstance(made, tuple) else made)._graph._check_finite(origin)
