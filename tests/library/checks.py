"""Small steps whose results follow from arithmetic."""

import torch

from tests.support.plain import first_value, id_of


def x(*ids):
    return {"x": torch.tensor(ids, dtype=torch.int64)}


def first(*ids, table="item", seed=0):
    return torch.stack([first_value(seed, table, id_of(row_id), 4) for row_id in ids])


def train(tables, *ids):
    """One step in which each use of a row has a gradient of ones."""
    tables(x(*ids))["x"].sum().backward()
    tables.step()


def rows(tables, *ids):
    training = tables.training
    found = tables.eval()(x(*ids))["x"]
    tables.train(training)
    return found


def assert_close(found, expected):
    torch.testing.assert_close(found.detach(), torch.as_tensor(expected).expand_as(found), rtol=0, atol=1e-5)
