"""The standard library's functions, as syntax trees labelled by the first word of the name."""

import ast
import itertools
import re
import sysconfig
import warnings
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_LIBRARY = Path(sysconfig.get_path("stdlib"))
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LABELS = {"get", "set", "is", "add", "read", "write", "close", "parse", "check", "find"}
# Only a function's first nodes in breadth-first order are kept, since they say most about it.
_MOST_NODES = 64


class Tree(NamedTuple):
    kind: str
    word: str
    children: list["Tree"]


class Example(NamedTuple):
    tree: Tree
    label: str


def source_files() -> list[Path]:
    files = []
    for entry in sorted(_LIBRARY.iterdir()):
        if entry.name not in _LEFT_OUT:
            files += sorted(entry.rglob("*.py")) if entry.is_dir() else [entry]
    return [
        file
        for file in files
        if file.suffix == ".py" and not _LEFT_OUT.intersection(file.relative_to(_LIBRARY).parts)
    ]


def _functions(file: Path) -> Iterator[tuple[str, ast.FunctionDef]]:
    """Each function and method, with the first word of its name."""
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(file.read_bytes()).body
    except (SyntaxError, ValueError, OSError):
        return  # Distributions ship templates and dead links among the modules.
    for statement in statements:
        for member in statement.body if isinstance(statement, ast.ClassDef) else [statement]:
            if isinstance(member, ast.FunctionDef) and not member.name.endswith("__"):
                yield _first_word(member.name), member


def examples(files: Iterable[Path]) -> tuple[list[Example], list[Example]]:
    """Training and held-out examples. No module is in both."""
    training: list[Example] = []
    held_out: list[Example] = []
    for file in files:
        module = file.relative_to(_LIBRARY).as_posix()
        part = held_out if zlib.crc32(module.encode()) % 5 == 0 else training
        part += [Example(_body(code), word) for word, code in _functions(file) if word in _LABELS]
    return training, held_out


def _first_word(identifier: str) -> str:
    match = _WORD.search(identifier)
    return match[0].lower() if match else ""


def _body(function: ast.FunctionDef) -> Tree:
    """The body alone, without the docstring or any use of the name, which would give it away."""
    root = Tree("Body", "", [])
    statements = function.body[ast.get_docstring(function) is not None :]
    queue: list[tuple[Tree, str, ast.AST]] = [(root, "body", node) for node in statements]
    for parent, role, node in itertools.islice(queue, _MOST_NODES):
        name = getattr(node, "id", None) or getattr(node, "attr", "")
        if isinstance(node, ast.Constant):
            name = repr(node.value) if isinstance(node.value, bool) else type(node.value).__name__
        own = name.strip("_") == function.name.strip("_")
        tree = Tree(f"{role}.{type(node).__name__}", "" if own else _first_word(name), [])
        parent.children.append(tree)
        for field, value in ast.iter_fields(node):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST) and not isinstance(child, ast.expr_context):
                    queue.append((tree, field, child))
    return root
