"""Run a DyNet program, untouched, on plait. It takes whatever `python` takes.

usage: python -m plait.dynet SCRIPT [ARGS...]
       python -m plait.dynet -m MODULE [ARGS...]
       python -m plait.dynet -c CODE [ARGS...]
"""

import itertools
import os
import re
import sys

from plait.dynet._install import STAND_INS

_SWITCHES = re.compile(r"-[bBdEiIOPqRsSuvx]+")  # Python's options that take no value.


def _own_options(argument_count: int) -> list[str]:
    """What came before `-m plait.dynet`, such as `-u` or `-W error`."""
    *options, last = sys.orig_argv[1 : len(sys.orig_argv) - argument_count]
    if last == "plait.dynet":
        last = options.pop()
    switches = last.removesuffix("plait.dynet").removesuffix("m")
    return options if switches == "-" else [*options, switches]


def main(arguments: list[str]) -> None:
    """Become Python itself, with the stand-ins on its path and on that of its children."""
    if arguments in (["-h"], ["--help"]):
        return print(__doc__)
    switches = list(itertools.takewhile(_SWITCHES.fullmatch, arguments))
    options, environment = _own_options(len(arguments)) + switches, dict(os.environ)
    # -E and -I would hide the stand-ins, so their effect is brought about in another way.
    for at, option in enumerate(options):
        if _SWITCHES.fullmatch(option) and not set(option).isdisjoint("EI"):
            environment = {k: v for k, v in environment.items() if not k.startswith("PYTHON")}
            options[at] = option.replace("I", "sP").replace("E", "")
    path = [STAND_INS, environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    options = [option for option in options if option != "-"]
    os.execve(sys.executable, [sys.executable, *options, *arguments[len(switches) :]], environment)


if __name__ == "__main__":
    main(sys.argv[1:])
