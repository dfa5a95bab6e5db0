"""The global random generators of Python, NumPy and torch, behind one interface. This imports none of them."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rankwise.internals.imports import after_import


@dataclass(frozen=True)
class Generator:
    """Each function takes the imported `module` first."""

    module: str
    # The name of the module's function with which users seed it.
    seeder: str
    seed: Callable[[Any, int], object]
    get_state: Callable[[Any], Any]
    set_state: Callable[[Any, Any], object]


def _seed_torch(torch: Any, seed: int) -> None:
    # `torch.manual_seed` formats a stack trace for each kind of device, which takes milliseconds.
    torch.default_generator.manual_seed(seed)
    if torch.backends.cuda.is_built():
        torch.cuda.manual_seed_all(seed)


def _set_torch_state(torch: Any, state: tuple[int, bytes]) -> None:
    _seed_torch(torch, state[0])
    torch.set_rng_state(torch.frombuffer(bytearray(state[1]), dtype=torch.uint8))


def _numpy_state(random: Any) -> tuple[Any, ...]:
    name, key, *rest = random.get_state()
    return name, key.tolist(), *rest


PYTHON = Generator(
    "random",
    "seed",
    lambda random, seed: random.seed(seed),
    lambda random: random.getstate(),
    lambda random, state: random.setstate(state),
)
NUMPY = Generator(
    "numpy.random",
    "seed",
    lambda random, seed: random.seed(seed % 2**32),
    _numpy_state,
    lambda random, state: random.set_state(state),
)
TORCH = Generator(
    "torch",
    "manual_seed",
    _seed_torch,
    lambda torch: (torch.initial_seed(), torch.get_rng_state().numpy().tobytes()),
    _set_torch_state,
)
GENERATORS = (PYTHON, NUMPY, TORCH)


def seed_rank(seed: int, rank: int) -> None:
    """Give this process random states that no other rank has, and that the same seed gives it again."""

    def seed_one(generator: Generator, module: Any) -> None:
        digest = hashlib.sha256(f"{seed} {rank} {generator.module}".encode()).digest()
        generator.seed(module, int.from_bytes(digest[:7]))

    for generator in GENERATORS:
        after_import(generator.module, partial(seed_one, generator))
