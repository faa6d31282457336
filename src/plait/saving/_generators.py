"""Python's and NumPy's random generators. Their state is a plain value, and is loaded in place."""

import functools
import random
import sys
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from plait._base import Call


class Generator(NamedTuple):
    state: Callable[[], Any]
    set_state: Callable[[Any], None]


def as_generator(part: Any) -> Generator | None:
    """The modules `random` and `np.random` stand for their own generators."""
    has_state = isinstance(part, random.Random) and not isinstance(part, random.SystemRandom)
    if has_state or part is random:
        return Generator(part.getstate, part.setstate)
    if "numpy.random" not in sys.modules:  # It is slow to import.
        return None
    if part is np.random or isinstance(part, np.random.RandomState):
        return Generator(functools.partial(part.get_state, legacy=False), part.set_state)
    if isinstance(part, np.random.Generator):
        bits = part.bit_generator
        return Generator(lambda: bits.state, functools.partial(setattr, bits, "state"))
    return None


def plan_state(name: str, part: Any, state: object) -> Call:
    """The call that gives the generator this state, which is tried on a copy first."""
    generator = as_generator(part)
    if part is random or part is np.random:  # A module cannot be copied.
        part = random.Random() if part is random else np.random.RandomState()
    copy = as_generator(deepcopy(part))
    assert generator is not None and copy is not None
    try:
        copy.set_state(state)
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise ValueError(
            f"[load] expected {name} to hold the state of such a generator as it is loaded into, "
            f"got another value ({error})"
        ) from None
    return generator.set_state, state
