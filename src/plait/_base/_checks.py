"""Checks of plain arguments, with errors in plait's form."""

import math
import numbers
import operator
from typing import Any


def whole_number(owner: str, what: str, value: Any, least: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"[{owner}] expected {what} that is an integer, got {value!r}") from None
    if least is not None and number < least:
        raise ValueError(f"[{owner}] expected {what} of at least {least}, got {number}")
    return number


def real_number(
    owner: str, what: str, value: Any, least: float = 0, most: float = math.inf
) -> float:
    if type(value) not in (float, int) and not isinstance(value, numbers.Real):
        raise TypeError(f"[{owner}] expected {what} that is a number, got {value!r}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not (least <= number <= most and math.isfinite(number)):
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"[{owner}] expected {what} {bounds}, and finite, got {value}")
    return number


def axis_number(owner: str, axis: Any, shape: tuple[int, ...]) -> int:
    """An axis of `shape`, counted from the front."""
    number, rank = whole_number(owner, "an axis", axis), len(shape)
    if not -rank <= number < rank:
        raise ValueError(f"[{owner}] expected an axis of shape {shape}, got {number}")
    return number % rank
