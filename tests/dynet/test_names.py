"""`names.txt` lists the public names and methods of DyNet 2.2."""

import operator
from pathlib import Path

import dynet_programs as programs

import plait.dynet as dy

# These have a default for an argument that DyNet requires.
MORE_LENIENT = ("update_epoch", "Parameters.populate")
WITH_MORE_ARGUMENTS = ("load", "load_generator", "renew_cg")
MODULES = {"dynet_config", "np", "os", "pickle", "sys"}  # Which DyNet's `import *` brings too.
NAMES = Path(__file__).with_name("names.txt").read_text().split()


def test_every_name_is_there_and_exported():
    for name in NAMES:
        operator.attrgetter(name)(dy)
    assert {name for name in NAMES if "." not in name} == set(dy.__all__) - {"install"} - MODULES


def test_arguments_have_dynets_names_and_defaults(oracle):
    compared = [
        name
        for name in NAMES
        if not name.endswith(MORE_LENIENT) and name not in WITH_MORE_ARGUMENTS
    ]
    assert programs.signatures(dy, compared) == oracle.run(programs.signatures, compared)
