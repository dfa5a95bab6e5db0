"""A plugin that `verify-fix` loads: it does for `unittest.expectedFailure` what `--runxfail` does for `xfail`."""

import unittest
from typing import TypeVar

Test = TypeVar("Test")


def _unchanged(test_item: Test) -> Test:
    return test_item


# On import, since that comes before any test's. Later, torch's classes have copied the mark into their wrappers.
vars(unittest)["expectedFailure"] = vars(unittest.case)["expectedFailure"] = _unchanged
