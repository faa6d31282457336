"""Makes DyNet's module names mean plait's, by putting a folder of stand-ins first on the path."""

import os
import sys

STAND_INS = os.path.join(os.path.dirname(__file__), "_stand_ins")

_ALIASES = {"dynet": "plait.dynet", "_dynet": "plait.dynet", "dynet_config": "plait.dynet_config"}


def install() -> None:
    """Make `import dynet`, `import _dynet` and `import dynet_config` give plait's modules.

    Call it before anything imports the real DyNet. Workers of `multiprocessing` inherit it.
    """
    for name, target in _ALIASES.items():
        if (module := sys.modules.get(name)) is not None and module.__name__ != target:
            raise RuntimeError(f"[install] expected to come before `import {name}`, got it after")
    if STAND_INS not in sys.path:
        sys.path.insert(0, STAND_INS)


def is_imported_directly() -> bool:
    """Whether a program imports `plait.dynet` by that name, and so means its flags to be read.

    The launcher's arguments are not its own, and a stand-in reads them if DyNet's module does.
    """
    if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].endswith("plait.dynet"):
        return False
    return not any(hasattr(sys.modules.get(name), "IS_STAND_IN") for name in _ALIASES)
