"""What NumPy computes from trainable weights while no graph is open.

Such a result is mostly printed or plotted, so it must be an array. It carries a mark, which NumPy's
work on it passes on, and `grad` raises if a loss depends on a marked array.
"""

import numbers
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from plait import _core
from plait._base import calling_frames, describe_line

Line = tuple[str, int]


class FromWeights(np.ndarray[Any, Any]):
    """An array that no gradient can pass through, though it depends on trainable weights."""

    line: Line  # The user's, where NumPy was given the weights.

    def __array_finalize__(self, source: Any) -> None:
        self.line = getattr(source, "line", ("", 0))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        result = getattr(ufunc, method)(*_plain(args), **_plain(kwargs))
        return marked(result, self.line)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any
    ) -> Any:
        result = super().__array_function__(function, (np.ndarray,), _plain(args), _plain(kwargs))
        return result if function in KEEP_NO_MARK else marked(result, self.line)

    def __getitem__(self, key: Any) -> Any:
        return marked(_plain(self)[key], self.line)

    def dot(self, other: Any, out: Any = None) -> Any:
        return np.dot(self, other, out)

    def __repr__(self) -> str:
        return repr(_plain(self))

    def __str__(self) -> str:
        return str(_plain(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)


@numbers.Real.register
class _Number(FromWeights):
    """Stands for one of NumPy's scalars, whose own arithmetic would drop a subclass."""

    def __float__(self) -> float:
        note_if_listed(calling_frames())
        return float(_plain(self))

    def __round__(self, digits: int | None = None) -> Any:
        return round(_plain(self), digits)

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(_plain(self))

    def _leave_unchanged(self, other: Any) -> Any:
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _leave_unchanged


# These take only the shape of their argument.
USE_ONLY_THE_SHAPE = {np.empty_like, np.full_like, np.ones_like, np.zeros_like}
KEEP_NO_MARK = {*USE_ONLY_THE_SHAPE, np.copy}


def marked(result: Any, line: Line | None = None) -> Any:
    """`result`, with the mark on each of its arrays and scalars of floats."""
    if isinstance(result, list | tuple):
        return getattr(result, "_make", type(result))([marked(each, line) for each in result])
    is_plain = type(result) is np.ndarray or isinstance(result, np.generic)
    if not is_plain or result.dtype.kind not in "fc":
        return result
    array = np.asarray(result).view(_Number if isinstance(result, np.generic) else FromWeights)
    array.line = line or _line_of(calling_frames()[-1])
    return array


def _plain(value: Any) -> Any:
    if isinstance(value, FromWeights):
        array = value.view(np.ndarray)
        return array[()] if type(value) is _Number else array
    if type(value) is dict:
        return {key: _plain(each) for key, each in value.items()}
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _line_of(frame: FrameType) -> Line:
    return frame.f_code.co_filename, frame.f_lineno


class _Listed(threading.local):
    """Where a call such as `np.mean([x, y])` last read weights, and after how many steps.

    NumPy gives no way to mark its result, so until the next step any float32 scalar may be that.
    """

    line: Line = "", 0
    steps = -1


_listed = _Listed()


def note_if_listed(frames: list[FrameType]) -> None:
    """NumPy calls `float` on the items of a list. `frames` start at that `__float__`."""
    if frames[1].f_globals.get("__name__", "").startswith("numpy._core."):
        _listed.line, _listed.steps = _line_of(frames[-1]), _core.steps_taken()


def how_computed(value: Any) -> str | None:
    """For an error message, if an operand may have come from trainable weights."""
    if type(value) is list and value:
        value = value[0]
    if isinstance(value, FromWeights) and value.dtype.kind == "f":
        return f"by NumPy at {describe_line(*value.line)}"
    if type(value) is np.float32 and _listed.steps == _core.steps_taken():
        return f"if it came from NumPy at {describe_line(*_listed.line)}"
    return None
