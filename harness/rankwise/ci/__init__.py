"""Disabled tests, comparison of runs, the dashboard and the doctor."""
