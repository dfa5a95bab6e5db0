"""Run one case on ranks and return its verdict, hang and crash included; sweeps."""
