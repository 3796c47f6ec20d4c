"""Which cases of a test `make test` runs, and which only `make test-all` does."""

import pytest


def repeats(*cases):
    """Parameters that repeat a test on another engine, database, model or input."""
    return [pytest.param(case, marks=pytest.mark.full) for case in cases]
