"""Seed the global random generators of Python, NumPy and torch. This imports none of them."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import Any

from rankwise.internals.imports import after_import


def _seed_torch(torch: Any, seed: int) -> None:
    # `torch.manual_seed` formats a stack trace for each kind of device, which takes milliseconds.
    torch.default_generator.manual_seed(seed)
    if torch.backends.cuda.is_built():
        torch.cuda.manual_seed_all(seed)


_SEEDERS: dict[str, Callable[[Any, int], object]] = {
    "random": lambda random, seed: random.seed(seed),
    "numpy.random": lambda random, seed: random.seed(seed % 2**32),
    "torch": _seed_torch,
}


def seed_rank(seed: int, rank: int) -> None:
    """Give this process random states that no other rank has, and that the same seed gives it again."""

    def seed_one(name: str, module: Any) -> None:
        digest = hashlib.sha256(f"{seed} {rank} {name}".encode()).digest()
        _SEEDERS[name](module, int.from_bytes(digest[:7]))

    for name in _SEEDERS:
        after_import(name, partial(seed_one, name))
