"""Checks the rules of the tree that import-linter cannot. `make lint` runs both.

- No folder holds more than 16 modules.
- A package of plait uses another only through that package's `__all__`, or its `internal.py`'s.
- A folder of core/ includes only from its own row of `CORE_LAYERS` and from the rows below it.
"""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

MOST_MODULES = 16
SOURCE_SUFFIXES = {".py", ".pyi", ".h", ".cpp", ".cu", ".cuh"}

# Highest first. A subfolder belongs to its parent's row, unless it has a row of its own.
CORE_LAYERS = [
    ["bindings"],
    ["tables"],
    ["schedule"],
    ["passes"],
    ["ops"],
    ["graph"],
    ["values"],
    ["backend/cpu", "backend/cuda"],
    ["backend"],
    ["memory"],
    ["base"],
    ["preload"],
]
# These lie above every package that `plait` exports names from, so they may `import plait`.
USERS_OF_THE_ROOT = {"cli", "recipes"}


def sources(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix in SOURCE_SUFFIXES)


def crowded_folders(root: Path) -> Iterator[str]:
    """A header and its source count as one module."""
    modules = defaultdict(set)
    for top in "src", "core", "tests", "benchmarks":
        for path in sources(root / top):
            modules[path.parent].add(path.stem)
    for folder, names in modules.items():
        if len(names) > MOST_MODULES:
            yield f"{folder}: expected at most {MOST_MODULES} modules, got {len(names)}; split it"


def core_row(path: str) -> int | None:
    rows = {folder: row for row, folders in enumerate(CORE_LAYERS) for folder in folders}
    folders = (parent.as_posix() for parent in Path(path).parents)
    return next((rows[folder] for folder in folders if folder in rows), None)


def upward_includes(root: Path) -> Iterator[str]:
    core = root / "core"
    for path in sources(core):
        if (own_row := core_row(path.relative_to(core).as_posix())) is None:
            yield f"{path}: expected a folder that is listed in CORE_LAYERS"
            continue
        for header in re.findall(r'(?m)^\s*#\s*include "(.+?)"', path.read_text(encoding="utf-8")):
            if (row := core_row(header)) is None:
                yield f"{path}: expected a header's path from core/, got {header}"
            elif row < own_row:
                yield f"{path}: expected headers from its own layer or a lower one, got {header}"


def exported(file: Path) -> list[str]:
    for node in ast.parse(file.read_bytes()).body if file.exists() else ():
        if re.match(r"__all__(: .*)? = ", ast.unparse(node)):
            return ast.literal_eval(node.value)
    return []


def used_names(tree: ast.Module) -> Iterator[tuple[int, list[str]]]:
    """The line and the dotted path of all that is imported, or reached as `module.name`."""
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                imported[alias.asname or alias.name] = path = (prefix + alias.name).split(".")
                yield node.lineno, path
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            path = imported.get(node.value.id, [])
            if len(path) == 2 and not node.attr.startswith("__"):
                yield node.lineno, [*path, node.attr]


def private_imports(root: Path) -> Iterator[str]:
    plait = root / "src/plait"

    def is_allowed(user: str, package: str = "", *inner: str) -> bool:
        if package in (user, "_core") or (plait / f"{package}.py").exists():
            return True
        if not package or not (plait / package).is_dir():
            return user in USERS_OF_THE_ROOT
        match inner:
            case () | ("internal",):
                return True
            case ("internal", name):
                return name in exported(plait / package / "internal.py")
            case (name,):
                return name in exported(plait / package / "__init__.py")
        return False

    for file in sorted(plait.glob("*/**/*.py")):
        user = file.relative_to(plait).parts[0]
        for line, path in used_names(ast.parse(file.read_bytes())):
            if path[0] == "plait" and not is_allowed(user, *path[1:]):
                yield (
                    f"{file}:{line}: expected a name that a package's __init__.py or internal.py "
                    f"exports, got {'.'.join(path)}"
                )


def faults(root: Path) -> list[str]:
    return [*crowded_folders(root), *upward_includes(root), *private_imports(root)]


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).resolve().parent.parent)) or None)
