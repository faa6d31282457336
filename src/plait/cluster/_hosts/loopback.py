"""Keeps Open MPI on loopback, by preloading the library that `core/preload/` builds."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from plait import _core

_VARIABLE = "PLAIT_LOOPBACK"  # While it is set, the library acts. It holds the user's LD_PRELOAD.


@contextlib.contextmanager
def confining_variables() -> Iterator[dict[str, str]]:
    """Variables under which a process on this machine listens only on loopback."""
    if sys.platform != "linux":
        yield {}
        return
    with Path(_core.__file__).with_name("_loopback.so").open("rb") as library:
        # LD_PRELOAD is cut at spaces and colons, which the library's own path may have.
        path = Path("/proc/self").resolve() / "fd" / str(library.fileno())
        own = os.environ.get("LD_PRELOAD", "")
        yield {"LD_PRELOAD": f"{own} {path}".strip(), _VARIABLE: own}


def end_confinement() -> None:
    """From now on, this process and those that it starts listen wherever they ask to."""
    if own := os.environ.get(_VARIABLE):
        os.environ["LD_PRELOAD"] = own
    elif own is not None:
        del os.environ["LD_PRELOAD"]
    os.environ.pop(_VARIABLE, None)


def with_user_variables(variables: dict[str, str]) -> dict[str, str]:
    """This process's variables and `variables`. An LD_PRELOAD among those ends no confinement."""
    merged = os.environ | variables
    if _VARIABLE in os.environ and (own := variables.get("LD_PRELOAD")) is not None:
        merged |= {"LD_PRELOAD": f"{own} {os.environ['LD_PRELOAD'].split()[-1]}", _VARIABLE: own}
    return merged
