"""Start N processes, join them in a group, watch them, and say how they ended."""
