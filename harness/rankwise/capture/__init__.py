"""Read a live model: its tensors as shards, what flows between its modules, and where their code is.

An audit imports this package and `judge` in the user's own Python, so both need only torch.
"""
