"""Public classes and functions carry the names that users import them by."""

import builtins
import doctest
import importlib.util
import inspect
import pickle
import subprocess
import sys
import typing

import pytest

import plait
from plait._base._pickles import PRIVATE_NAMES

MODULES = [plait, *filter(inspect.ismodule, (getattr(plait, name) for name in dir(plait)))]
MODULES.append(importlib.import_module("plait.profiling"))
each_module = pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)


def exported(module):
    names = dir(module) if module is plait else module.__all__
    return list(filter(callable, (getattr(module, name) for name in names)))


@each_module
def test_each_has_a_public_module_and_pickles_by_it(module):
    for thing in exported(module):
        assert thing.__module__ in {public.__name__ for public in MODULES}, thing
        assert pickle.loads(pickle.dumps(thing)) is thing


@each_module
def test_annotations_of_classes_still_resolve(module):
    for cls in filter(inspect.isclass, exported(module)):
        assert typing.get_type_hints(cls).keys() >= inspect.get_annotations(cls).keys()


def test_a_star_import_hides_no_more_builtins_than_the_first_release_did():
    names = {}
    exec("from plait import *", names)
    del names["__builtins__"]
    assert names.keys() & vars(builtins).keys() == {"abs", "map", "max", "min", "sum"}
    assert {"all", "any", "compile"} <= set(dir(plait))


def test_the_source_of_functions_and_methods_is_found():
    assert "def tanh(" in inspect.getsource(plait.tanh)
    assert "def decode(" in inspect.getsource(plait.nn.CRF.decode)


def test_doctest_finds_classes_methods_and_functions():
    found = {test.name for test in doctest.DocTestFinder().find(plait.nn)}
    assert {"plait.nn.CRF", "plait.nn.CRF.decode", "plait.nn.Embedding.from_vectors"} <= found
    assert "plait.tanh" in {test.name for test in doctest.DocTestFinder().find(plait)}


def test_the_private_names_that_pickles_hold_are_found():
    for module, names in PRIVATE_NAMES.items():
        if "torch" in module and not importlib.util.find_spec("torch"):
            continue
        for name in names.split():
            thing = pickle.loads(f"c{module}\n{name}\n.".encode())
            assert pickle.loads(pickle.dumps(thing)) is thing
    assert b"plait._base._pickles" in pickle.dumps(plait.dynet.scalarInput(1))
    assert issubclass(pickle.loads(b"cplait.dynet._errors\nModelError\n."), ValueError)
    assert callable(pickle.loads(b"cplait.dynet._native\nfrom_core\n."))


def test_importing_plait_leaves_the_slow_packages_until_they_are_used():
    code = "import sys, plait; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "plait.engine" in loaded
    assert not {"plait.io", "plait.saving", "plait.nn", "plait.cluster"} & set(loaded)
