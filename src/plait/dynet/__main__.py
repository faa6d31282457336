"""Run a DyNet program, untouched, on plait.

usage: python -m plait.dynet SCRIPT [ARGS...]
       python -m plait.dynet -m MODULE [ARGS...]
"""

import os
import runpy
import sys

from plait.dynet import install


def main(arguments: list[str]) -> None:
    install()
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-h" | "--help"]:
            print(__doc__)
        case [script, *_] if not script.startswith("-"):
            if not os.path.exists(script):
                sys.exit(f"[plait.dynet] expected a script, got {script!r}, which does not exist")
            sys.argv = arguments
            if not sys.flags.safe_path:  # As `python SCRIPT` does, in place of the current folder.
                sys.path[0] = os.path.dirname(os.path.realpath(script))
            runpy.run_path(script, run_name="__main__")
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main(sys.argv[1:])
