import importlib.util

import pytest
from dynet_oracle import Oracle

import plait.dynet as dy


@pytest.fixture(scope="session")
def oracle():
    if importlib.util.find_spec("_dynet") is None:
        pytest.skip("needs the real DyNet: pip install dynet38")
    child = Oracle()
    yield child
    child.close()


@pytest.fixture(autouse=True)
def fresh_graph():
    dy.renew_cg()
    yield
    dy.renew_cg()


@pytest.fixture
def pc():
    return dy.ParameterCollection()
