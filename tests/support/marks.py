"""Marks that several test modules share."""

from importlib.metadata import version

import pytest

on_2_13 = pytest.mark.skipif(not version("torch").startswith("2.13."), reason="the cases show bugs of torch 2.13")
