"""A pytest plugin that runs a part of the tests, so that several processes can share them without pytest-xdist."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--part", default="0/1", help="I/N runs every Nth of the chosen tests, from the Ith")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    first, step = map(int, config.getoption("part").split("/"))
    items[:] = items[first::step]
