"""Gather the evidence that a recipe was really in effect, so that a pass is not empty."""
