"""Writes docs/reference.md from the docstrings of plait's public names."""

import ast
import importlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import plait

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference.md"
INTRODUCTION = """# Reference

`python tools/make_reference.py` writes this page from the docstrings. A `TensorLike` is a tensor,
an array, a list or a number, and an `Array` is NumPy's. `plait.dynet` has DyNet's own names: see
[Moving from DyNet](dynet.md).
"""
WIDTH = 96
MODULE, NAME, MEMBER = 2, 3, 4  # The first two are levels of headings.


class Entry(NamedTuple):
    level: int
    name: str
    signature: str
    docstring: str


def modules() -> list[ModuleType]:
    exported = [getattr(plait, name) for name in dir(plait) if name != "dynet"]
    inner = [*filter(inspect.ismodule, exported), importlib.import_module("plait.profiling")]
    return [plait, *sorted(inner, key=lambda module: module.__name__)]


def public_names(module: ModuleType) -> list[str]:
    """The root package keeps a few names out of its `__all__`, and lists them in its `dir`."""
    return dir(module) if module is plait else list(module.__all__)


def entries() -> Iterator[Entry]:
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules()
        for name in public_names(module)
    }
    seen: list[Any] = []
    for module in modules():
        yield Entry(MODULE, module.__name__, "", own_docstring(module))
        for name in sorted(public_names(module), key=lambda name: (name.islower(), name.lower())):
            thing = getattr(module, name)
            if inspect.ismodule(thing) or any(thing is other for other in seen):
                continue
            seen.append(thing)
            path = f"{module.__name__}.{name}"
            if inspect.isclass(thing):
                yield from class_entries(path, thing, public)
            else:
                yield Entry(NAME, path, signature(name, thing), own_docstring(thing))


def class_entries(path: str, cls: type, public: dict[str, Any]) -> Iterator[Entry]:
    """With what it inherits from private classes. Public ones have entries of their own."""
    own = [c for c in cls.__mro__ if c.__module__.partition(".")[0] == "plait"]
    bases = ((name, c) for c in cls.__mro__[1:] for name, other in public.items() if c is other)
    base_name, base = next(bases, ("", None))
    makers = (vars(c).get(name) for c in own for name in ("__init__", "__new__"))
    maker = next((function for function in makers if definition(function)), None)
    docstring = own_docstring(cls)
    if docstring and "Attributes:" not in docstring:
        docstring += fields(cls)
    if docstring and (base or issubclass(cls, Exception)):
        names = [base_name] if base else [parent.__name__ for parent in cls.__bases__]
        docstring += f"\n\nDerives from `{'`, `'.join(names)}`."
    yield Entry(NAME, path, signature(cls.__name__, maker, returns=False), docstring)

    members: dict[str, Any] = {}
    for owner in reversed(own):
        if not base or owner not in base.__mro__:
            members |= vars(owner)
    for name, member in members.items():
        function = member.fget if isinstance(member, property) else member
        if (name == "__call__" or not name.startswith("_")) and definition(function):
            if not own_docstring(function) and base and hasattr(base, name):
                continue
            shown = signature(name, function, is_property=isinstance(member, property))
            yield Entry(MEMBER, f"{path}.{name}", shown, own_docstring(function))


def definition(function: Any) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    """From the source, where annotations are as they were written, whatever the Python."""
    function = inspect.unwrap(function)
    if not inspect.isfunction(function) or function.__code__.co_filename.startswith("<"):
        return None
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    return node if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else None


def signature(name: str, function: Any, returns: bool = True, is_property: bool = False) -> str:
    if not (node := definition(function)):
        return ""
    result = ast.unparse(node.returns).strip("'") if node.returns and returns else ""
    if is_property:
        return f"{name}: {result}"
    show_named_defaults(node.args, inspect.unwrap(function))
    first = node.args.posonlyargs or node.args.args
    if first and first[0].arg in ("self", "cls"):
        del first[0]
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg) and isinstance(argument.annotation, ast.Constant):
            argument.annotation = ast.Name(str(argument.annotation.value))
    arguments = re.sub(r"(: [^=]+)=", r"\1 = ", ast.unparse(node.args))
    prefix = "async " if isinstance(node, ast.AsyncFunctionDef) else ""
    return f"{prefix}{name}({arguments})" + (f" -> {result}" if result else "")


def show_named_defaults(arguments: ast.arguments, function: Any) -> None:
    """A default such as `AdamRule.lr` names something private, so its number takes its place."""
    for nodes, values in [
        (arguments.defaults, function.__defaults__ or ()),
        (
            arguments.kw_defaults,
            [(function.__kwdefaults__ or {}).get(one.arg) for one in arguments.kwonlyargs],
        ),
    ]:
        for at, value in enumerate(values):
            if isinstance(nodes[at], ast.Name | ast.Attribute) and isinstance(
                value, int | float | tuple
            ):
                nodes[at] = ast.Name(repr(value))


def wrapped(signature: str) -> str:
    """If it is too long for a line, it breaks between arguments."""
    kept_together = re.sub(r"(?<!,) | (?!\*|/|\w+: )", "\0", signature)
    lines = textwrap.fill(kept_together, WIDTH, subsequent_indent="    ", break_long_words=False)
    return lines.replace("\0", " ")


def class_body(cls: type) -> list[ast.stmt]:
    """A public class's `__module__` does not lead to its source, so this searches the modules."""
    for name, module in list(sys.modules.items()):
        defines_it = name.startswith("plait.") and vars(module).get(cls.__name__) is cls
        if defines_it and module is not plait._core:
            for node in ast.parse(inspect.getsource(module)).body:
                if isinstance(node, ast.ClassDef) and node.name == cls.__name__:
                    return node.body
    return []


def fields(cls: type) -> str:
    """The annotated attributes in a class's body, each with the string that follows it."""
    body = class_body(cls)
    lines = []
    for node, following in zip(body, [*body[1:], None], strict=False):
        if isinstance(node, ast.AnnAssign) and not ast.unparse(node).startswith("_"):
            note = following.value.value if isinstance(following, ast.Expr) else ""
            lines.append(f"- `{ast.unparse(node)}` {' '.join(note.split())}".rstrip())
    return "\n\nAttributes:\n\n" + "\n".join(lines) if lines else ""


def own_docstring(thing: Any) -> str:
    """Not one that was inherited, or that `NamedTuple` or `dataclass` made up."""
    docstring = inspect.cleandoc(thing.__doc__ or "")
    return "" if docstring.startswith(f"{getattr(thing, '__name__', '')}(") else docstring


def markdown(docstring: str) -> str:
    """The lines under `Args:` or `Attributes:` become a list."""

    def bullets(section: re.Match[str]) -> str:
        items = re.findall(r"^    (\S.*?): (.*(?:\n {5,}.*)*)", section[2], re.MULTILINE)
        return f"{section[1]}:\n\n" + "".join(
            f"- `{names.replace(', ', '`, `')}`: {' '.join(text.split())}\n"
            for names, text in items
        )

    return re.sub(r"(?m)^(Args|Attributes):\n((?:    .*\n?)+)", bullets, docstring).rstrip()


def page() -> str:
    links = [f"[{m.__name__}](#{m.__name__.replace('.', '')})" for m in modules()]
    parts = [INTRODUCTION, " · ".join(links) + "\n"]
    previous = MODULE
    for level, name, shown, docstring in entries():
        if level == MEMBER and previous != MEMBER:
            parts.append("Members:\n")
        previous = level
        if level == MEMBER:
            parts.append(f"- `{shown}`\n\n{textwrap.indent(markdown(docstring), '  ')}\n")
        else:
            block = f"```py\n{wrapped(shown)}\n```\n\n" if shown else ""
            parts.append(f"{'#' * level} `{name}`\n\n{block}{markdown(docstring)}\n")
    return "\n".join(parts)


def undocumented() -> list[str]:
    return [entry.name for entry in entries() if not entry.docstring]


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    if missing := undocumented():
        sys.exit(f"These have no docstring: {', '.join(missing)}")
