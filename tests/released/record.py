"""Records a release, for test_released.py. Run it with that release's plait, in its checkout:

    PYTHONPATH=tests python tests/released/record.py tests/released/NAME

First give the new folder a stored.py, with the latest release's cases and one for each new format.
"""

import importlib
import inspect
import json
import pickle
import re
import runpy
import sys
from pathlib import Path

import typer.main

PACKAGES = "cluster dynet dynet_config io memory nn optim pretrained profiling pserver recipes"
PACKAGES += " testing torch"
MODULES = ["plait", *(f"plait.{name}" for name in PACKAGES.split()), "pytest_plait"]
RUNNABLE_BLOCK = re.compile(r"^(<!-- not run.*-->\n+)?```python\n((?s:.*?))^```", re.M)


def public_names():
    """Everything in an `__all__`, or in the root package's `dir`, by its dotted path."""
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in map(importlib.import_module, MODULES)
        for name in (dir(module) if module.__name__ == "plait" else module.__all__)
    }


def arguments(thing):
    """What a call may rely on: the order of arguments, their names and their defaults."""
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return None
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    plain = int | float | str | tuple | None
    found = {
        "order": [p.name for p in named if p.kind != p.KEYWORD_ONLY],
        "keywords": [p.name for p in named if p.kind == p.KEYWORD_ONLY],
        "required": [p.name for p in named if p.default is p.empty],
        "defaults": {p.name: repr(p.default) for p in named if isinstance(p.default, plain)},
    }
    return {key: value for key, value in found.items() if value}


def commands_and_flags(path, command):
    for option in command.params:
        flags = [*option.opts, *option.secondary_opts]
        yield from (f"{path} {flag}" for flag in flags if flag.startswith("-"))
    for name, child in getattr(command, "commands", {}).items():
        yield f"{path} {name}"
        yield from commands_and_flags(f"{path} {name}", child)


def surface():
    """Each public name, member, command and flag, with its arguments if it takes any."""
    found = {}
    for path, thing in public_names().items():
        found[path] = arguments(thing)
        for member in dir(thing) if inspect.isclass(thing) else ():
            if not member.startswith("_") and not hasattr(Exception, member):
                found[f"{path}.{member}"] = arguments(getattr(thing, member))
    command = typer.main.get_command(importlib.import_module("plait.cli._app").app)
    return found | dict.fromkeys(commands_and_flags("plait", command))


def write_lines_of_json(path, mapping):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in mapping.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def record(folder):
    write_lines_of_json(folder / "surface.json", surface())

    for name in "stored", "manual":
        (folder / name).mkdir(exist_ok=True)
    named = {
        path: pickle.dumps(thing)
        for path, thing in public_names().items()
        if callable(thing) and path.startswith("plait.")
    }
    (folder / "stored/names.pickle").write_bytes(pickle.dumps(named))
    stored = runpy.run_path(str(folder / "stored.py"))
    stored["write"]()
    write_lines_of_json(
        folder / "expected.json", {k: case() for k, case in stored["CASES"].items()}
    )

    for page in [Path("README.md"), *Path("docs").glob("*.md")]:
        blocks = RUNNABLE_BLOCK.findall(page.read_text(encoding="utf-8"))
        if program := "\n".join(code for skipped, code in blocks if not skipped):
            (folder / f"manual/{page.stem.lower()}_page.py").write_text(program, encoding="utf-8")


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
