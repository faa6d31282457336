"""Finding the user's line among plait's and NumPy's own."""

import inspect
import linecache
from types import FrameType
from typing import Any

_LIBRARIES = ("plait", "numpy", "copy")


def calling_frames() -> list[FrameType]:
    """The stack, from this function's caller out to the first frame of the user's own code."""
    frames: list[FrameType] = []
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        frames.append(frame)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            break
    return frames


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A copy of its local variables."""
    variables = dict(own := frame.f_locals)
    # Before Python 3.13 a function's frame keeps a copy too, which would keep their values alive.
    if type(own) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        own.clear()
    return variables


def describe_line(path: str, number: int, inside: str = "") -> str:
    text = f"{path}:{number}{f' inside {inside}' if inside else ''}"
    if code := linecache.getline(path, number).strip():
        text += f": {code}"
    return text.encode(errors="backslashreplace").decode()  # A path need not be UTF-8.


def calling_line() -> str:
    """The user's line that has led here, with its text."""
    user = calling_frames()[-1]
    return describe_line(user.f_code.co_filename, user.f_lineno)
