"""Lets a file with GPU tests load where only torch, Triton, numba, Arrow and pytest are installed.

A test that needs another package is skipped there, and the others run.
"""

from unittest.mock import MagicMock

import pytest

try:
    from hypothesis import HealthCheck, given, settings
    from hypothesis import strategies as st
except ModuleNotFoundError:
    HealthCheck, st = MagicMock(), MagicMock()
    settings = MagicMock(return_value=lambda test: test)

    def given(*strategies, **named):
        return pytest.mark.skip(reason="needs hypothesis")


__all__ = ["HealthCheck", "given", "on_first_use", "settings", "st"]


def on_first_use(module, name):
    """Return a function or class of a module that is imported at the call. If it cannot be, the test is skipped."""
    return lambda *arguments, **named: getattr(pytest.importorskip(module), name)(*arguments, **named)
