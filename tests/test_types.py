"""The types that the package ships: the core's stub, and what a user's type checker sees."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from shared_folder import ROOT

import plait
from plait import _core

# What stubtest says of anything that nanobind has made, and of a buffer before Python 3.12.
NOT_FAULTS = re.compile(
    r"is not a function|metaclass differs|is a disjoint base"
    r"|stub does not have \*args parameter|Block\.__(release_)?buffer__ is not present"
)


def run_mypy(module, *arguments, folder):
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_stub_has_the_names_of_the_core(tmp_path):
    # Reading NumPy and the rest of plait would take most of the time, and change nothing.
    (tmp_path / "quick.ini").write_text(
        "[mypy]\n[mypy-numpy.*,plait]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    options = ["--concise", "--mypy-config-file=quick.ini"]
    result = run_mypy("mypy.stubtest", *options, "plait._core", folder=tmp_path)
    assert result.stdout and not result.stderr
    assert [line for line in result.stdout.splitlines() if not NOT_FAULTS.search(line)] == []


def test_the_stub_has_the_arguments_of_the_core():
    """stubtest cannot read nanobind's signatures."""

    def calls_allowed(function):
        given = function.args
        named = [a.arg for a in given.args + given.kwonlyargs if a.arg != "self"]
        count = len(given.posonlyargs + given.args + given.kwonlyargs)
        defaults = given.defaults + list(filter(None, given.kw_defaults))
        return count, named, len(defaults), bool(given.vararg)

    def functions(owner, body):
        for node in body:
            if isinstance(node, ast.ClassDef):
                yield from functions(getattr(_core, node.name), node.body)
            elif isinstance(node, ast.FunctionDef):
                yield node, inspect.getattr_static(owner, node.name, None)

    stub = ast.parse(Path(plait.__file__).with_name("_core.pyi").read_text(encoding="utf-8"))
    promised, actual = {}, {}
    for node, function in functions(_core, stub.body):
        for signature, *_ in getattr(function, "__nb_signature__", ()):
            plain = re.sub(r"ndarray\[.*?\]|\\=?\d+", "...", signature)  # These are not Python.
            (real,) = ast.parse(f"{plain}: ...").body
            key = function.__qualname__
            promised[key], actual[key] = calls_allowed(node), calls_allowed(real)
    assert promised == actual and len(actual) > 40
    named = {getattr(node, "name", None) for node in stub.body}
    assert {name for name, value in vars(_core).items() if callable(value)} <= named


def test_a_users_program_gets_useful_types(tmp_path):
    """Away from the checkout, so that the package is found as it was installed."""
    program = tmp_path / "program.py"
    program.write_bytes((ROOT / "tests/typed_program.py").read_bytes())
    result = run_mypy("mypy", "--strict", "--cache-dir=/dev/null", program, folder=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
