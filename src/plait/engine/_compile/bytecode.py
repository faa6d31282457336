"""The names that a function's code reads. Code that may do more than read is refused."""

import dis
import functools
from types import CodeType
from typing import NamedTuple

Path = tuple[str, ...]  # A variable, and the attributes that are read from it in turn.

_VARIABLE_OPCODES = {*dis.haslocal, *dis.hasfree}
_REFUSED = {
    "PUSH_EXC_INFO": "it has a `try` or `with` block",
    "MATCH_CLASS": "it matches a class",
    "STORE_ATTR": "it sets the attribute {}",
    "STORE_GLOBAL": "it sets the global {}",
}


class Untraceable(Exception):
    """Says why a trace could differ from the function."""


class Reads(NamedTuple):
    """What some code reads, together with the functions that it defines."""

    global_paths: frozenset[Path]
    variable_paths: frozenset[Path]  # From arguments, locals and the variables of a closure.
    assigned: frozenset[str]
    other_attributes: frozenset[str]  # Those of objects that no variable names.


@functools.lru_cache(1024)
def reads_of(code: CodeType) -> Reads:
    global_paths: list[list[str]] = []
    variable_paths: list[list[str]] = []
    assigned: set[str] = set()
    others: list[str] = []
    cells = {*code.co_cellvars, *code.co_freevars}
    path = others  # Where the name of an attribute that is loaded next belongs.
    for instruction in dis.get_instructions(code):
        kind, name = instruction.opname, instruction.argval
        if instruction.is_jump_target:
            path = others
        if kind in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(name)
        elif kind == "LOAD_SUPER_ATTR":
            (path := others).append(name)
        elif kind == "LOAD_GLOBAL":
            global_paths.append(path := [name])
        elif kind in _REFUSED or instruction.opcode in dis.hasname:
            raise Untraceable(_REFUSED.get(kind, f"it has the instruction {kind}").format(name))
        elif kind != "EXTENDED_ARG":
            path = others
            names = name if isinstance(name, tuple) else (name,)
            for variable in names if instruction.opcode in _VARIABLE_OPCODES else ():
                path = others
                if "STORE" in kind or "DELETE" in kind:
                    assigned.add(variable)
                # A cell is only handed to an inner function, unless its contents are loaded.
                elif variable not in cells or "DEREF" in kind:
                    variable_paths.append(path := [variable])

    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            reads = reads_of(inner)
            global_paths += map(list, reads.global_paths)
            assigned |= reads.assigned & set(inner.co_freevars)
            others += reads.other_attributes
            for variable, *attributes in reads.variable_paths:
                if variable in inner.co_freevars:
                    variable_paths.append([variable, *attributes])
                else:
                    others += attributes
    return Reads(
        frozenset(map(tuple, global_paths)),
        frozenset(map(tuple, variable_paths)),
        frozenset(assigned),
        frozenset(others),
    )
