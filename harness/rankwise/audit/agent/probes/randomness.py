"""Read random states, and notice draws that replay does not reach."""

import contextlib
import gc
import pickle
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rankwise.audit.trace.events import NUMPY, PYTHON, TORCH, RandomState
from rankwise.judge.checksum import raw_bytes

_MAX_GENERATORS = 32


def random_state() -> RandomState:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return tuple(bytes(raw_bytes(state)) for state in states)


def set_random_state(state: RandomState) -> None:
    for setter, content in zip((torch.set_rng_state, torch.cuda.set_rng_state), state, strict=False):
        setter(torch.frombuffer(bytearray(content), dtype=torch.uint8))


def global_states() -> dict[str, int]:
    """A checksum of each library's global random state."""
    states = {TORCH: zlib.crc32(b"".join(random_state())), PYTHON: hash(random.getstate()[1])}
    if numpy_random := sys.modules.get("numpy.random"):
        states[NUMPY] = zlib.crc32(pickle.dumps(numpy_random.get_state(legacy=False)))
    return states


class OtherDraws:
    """The libraries that have drawn outside the places that the agent accounts for."""

    def __init__(self) -> None:
        self._generators: deque[Any] = deque(maxlen=_MAX_GENERATORS)
        # By the library, and the id of the generator or 0 for the global one.
        self._states: dict[tuple[str, int], int] = {}
        self._seed = 0
        self._moved: set[tuple[str, int]] = set()

    def make_generator(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        generator = original(*args, **kwargs)
        self._generators.append(generator)
        return generator

    def start(self) -> None:
        if not self._states:
            self._seed = torch.initial_seed()
            self._states = self._read()

    def find_generators(self) -> None:
        """Also watch NumPy's generators that were made in other ways."""
        self._look()
        numpy_random = sys.modules.get("numpy.random")
        kinds = (numpy_random.Generator, numpy_random.RandomState) if numpy_random else ()
        self._generators.extend(thing for thing in gc.get_objects() if type(thing) in kinds)
        self._states = self._read()

    @contextlib.contextmanager
    def accounted_for(self, libraries: tuple[str, ...] = (TORCH, NUMPY, PYTHON)) -> Iterator[None]:
        """What these libraries draw in here does not count."""
        self._look()
        try:
            yield
        finally:
            if self._states:
                self._states |= {key: state for key, state in self._read().items() if key[0] in libraries}

    def take(self) -> dict[str, int]:
        """For each library, a checksum of the generators that have drawn. One that stands still may differ by rank."""
        self._look()
        states = [(key[0], state) for key, state in self._states.items() if key in self._moved]
        moved = {name: hash(frozenset(state for own, state in states if own == name)) for name, _ in states}
        self._moved.clear()
        return moved

    def _look(self) -> None:
        if not self._states:
            return
        states = self._read()
        moved = {key for key, state in states.items() if state != self._states.get(key, state)}
        # A generator that is made anew for each step has drawn by the time that it is first seen.
        moved |= states.keys() - self._states.keys() - {(NUMPY, 0)}
        was_seeded = torch.initial_seed() != self._seed
        self._moved |= moved - {(TORCH, 0)} if was_seeded else moved
        self._seed = torch.initial_seed()
        self._states = states

    def _read(self) -> dict[tuple[str, int], int]:
        states = {(name, 0): state for name, state in global_states().items()}
        for generator in self._generators:
            own = generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state()
            states[NUMPY, id(generator)] = zlib.crc32(pickle.dumps(own))
        return states
