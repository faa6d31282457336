"""Where in the script a call is made. Ranks run one script, so this tells their calls apart."""

import ast
import functools
import linecache
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple, cast

from plait._base import variables_of

_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
_COUNTING = re.compile(r"(\w+\.)*(tqdm\()?(t?range|count)\(")


class Block(NamedTuple):
    """The body of a loop, or a branch."""

    first: int
    last: int
    is_loop: bool
    counter: str = ""  # The variable of a loop over a range.


class Place(NamedTuple):
    stack: int  # A digest of the line numbers of all the callers. A float holds it exactly.
    callers: list[tuple[str, int]]  # The files and lines outside plait, from the innermost.

    @property
    def line(self) -> str:
        return "{}:{}".format(*self.callers[0]) if self.callers else ""

    def blocks(self) -> list[Block]:
        """Those that the call is in, from the outermost."""
        return [block for caller in reversed(self.callers) for block in _blocks_around(*caller)]

    def is_in_loop(self) -> bool:
        return any(block.is_loop for block in self.blocks())


def current_place() -> Place:
    frame: FrameType | None = sys._getframe(1)
    numbers, callers = [], []
    while frame:
        numbers.append(number := frame.f_lineno or 0)
        if not frame.f_globals.get("__name__", "").startswith("plait."):
            callers.append((frame.f_code.co_filename, number))
        frame = frame.f_back
    return Place(hash(tuple(numbers)) % 2**52, callers)


def outer_counters() -> tuple[tuple[str, int], ...]:
    """The counters, such as an epoch's, of the script's loops around the caller's own loop."""
    loops, frame = [], cast(FrameType | None, sys._getframe(1))
    while frame:
        if not frame.f_globals.get("__name__", "").startswith("plait."):
            blocks = _blocks_around(frame.f_code.co_filename, frame.f_lineno or 0)
            loops += [(frame, block.counter) for block in reversed(blocks) if block.is_loop]
        frame = frame.f_back
    values = ((name, variables_of(frame).get(name)) for frame, name in loops[1:] if name)
    return tuple((name, value) for name, value in values if type(value) is int)


def one_has_left_a_loop(calls: Sequence[list[Block]]) -> bool:
    """Whether one call is in a loop and another beside it, with no branch to part the ranks."""
    outer = min(calls, key=len)
    depth = len(outer)
    return any(len(b) > depth and b[:depth] == outer and b[depth].is_loop for b in calls)


@functools.cache
def _blocks_around(file: str, line: int) -> list[Block]:
    return [block for block in _blocks_in(file) if block.first <= line <= block.last]


@functools.cache
def _blocks_in(file: str) -> list[Block]:
    return [block for node in syntax_of(file) for block in _blocks_of(node)]


def syntax_of(file: str) -> list[ast.AST]:
    """Its nodes, each before those in it. There are none if the source cannot be read."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    return list(ast.walk(tree))


def _blocks_of(node: ast.AST) -> Iterator[Block]:
    if isinstance(node, ast.For):
        counts = isinstance(node.target, ast.Name) and _COUNTING.match(ast.unparse(node.iter))
        counter = ast.unparse(node.target) if counts else ""
        yield _spanning(node.body, is_loop=True)._replace(counter=counter)
    elif isinstance(node, ast.While):
        yield _spanning([node.test, *node.body], is_loop=True)
    elif isinstance(node, _COMPREHENSIONS):
        yield _spanning([node], is_loop=True)
    elif isinstance(node, ast.If):
        yield from (_spanning(body, is_loop=False) for body in (node.body, node.orelse) if body)
    elif isinstance(node, ast.match_case | ast.ExceptHandler):
        yield _spanning(node.body, is_loop=False)


def _spanning(nodes: Sequence[ast.stmt | ast.expr], is_loop: bool) -> Block:
    return Block(nodes[0].lineno, nodes[-1].end_lineno or nodes[-1].lineno, is_loop)
