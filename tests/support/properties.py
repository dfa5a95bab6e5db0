"""Hypothesis settings that make a property test quick, and the same on every run."""

from hypothesis import settings

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
