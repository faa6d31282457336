import operator

import dynet_programs as programs
import pytest
from shared_folder import shared

import plait.dynet as dy

# These have a default for an argument that DyNet requires.
MORE_LENIENT = ("update_epoch", "Parameters.populate")


@pytest.fixture
def names():
    return shared("dynet/names.txt").read_text().split()


def test_every_name_is_there_and_exported(names):
    for name in names:
        operator.attrgetter(name)(dy)
    assert {name for name in names if "." not in name} == set(dy.__all__) - {"install"}


def test_arguments_have_dynets_names_and_defaults(oracle, names):
    compared = [name for name in names if not name.endswith(MORE_LENIENT)]
    assert programs.signatures(dy, compared) == oracle.run(programs.signatures, compared)
