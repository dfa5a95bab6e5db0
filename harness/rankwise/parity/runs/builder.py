"""Call `build()` on the ranks without ever holding a large model more than twice on one machine."""

import contextlib
import fcntl
import os
import select
import signal
import warnings
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from rankwise.internals.allocator import release_memory
from rankwise.parity.case import Case
from rankwise.parity.errors import is_out_of_memory
from rankwise.parity.runs.blocks import blocks
from rankwise.parity.runs.random_fills import CachedRandomFills
from rankwise.parity.runs.size import ModelSize
from rankwise.parity.storage.scratch import Scratch
from rankwise.parity.storage.spill import TensorSpill
from rankwise.records.errors import UsageError

# A model is large if its parameters, once for each rank, are more than this.
LARGE = 30_000_000
_BUILDS_AT_ONCE = 2
# How long `build()` gets on the meta device.
_META_SECONDS = 30


class _TooLarge(BaseException):
    """Stops `build()`. It is no Exception, which that might catch."""


def size_of(model: nn.Module) -> ModelSize:
    def count(module: nn.Module) -> int:
        return sum(p.numel() for p in module.parameters() if not isinstance(p, nn.UninitializedParameter))

    in_blocks = [count(owner.get_submodule(name)) for _, owner, name in blocks(model)]
    return ModelSize(count(model), len(in_blocks), max(in_blocks, default=0), max(count(model) - sum(in_blocks), 0))


def build_if_small(case: Case, ranks: int) -> nn.Module | None:
    """The model, or None if it is large. `build()` is stopped as soon as it has made too many parameters."""
    made = 0

    def count(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        nonlocal made
        made += 0 if parameter is None or isinstance(parameter, nn.UninitializedParameter) else parameter.numel()
        if made * ranks > LARGE:
            raise _TooLarge

    try:
        with register_module_parameter_registration_hook(count):
            model = case.new_model()
    except _TooLarge:
        return None
    except UsageError as error:
        if error.__cause__ and is_out_of_memory(error.__cause__):
            return None
        raise
    return model if size_of(model).parameters * ranks <= LARGE else None


def size_without_building(case: Case) -> ModelSize | None:
    """The size of the model on the meta device, if `build()` works there.

    It runs in a fork, or it could leave meta tensors in caches.
    """
    reading_end, writing_end = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About threads, which the child has no use for.
        if (pid := os.fork()) == 0:
            try:
                os.dup2(writing_end, 1)
                os.closerange(2, os.sysconf("SC_OPEN_MAX"))  # It must not talk to this rank's peers.
                with contextlib.redirect_stdout(None), contextlib.redirect_stderr(None), torch.device("meta"):
                    os.write(1, b"\n" + size_of((case.build_on_meta or case.build)()).as_text().encode())
            finally:
                os._exit(0)
    os.close(writing_end)
    with open(reading_end, "rb") as pipe:
        text = pipe.read1().decode(errors="replace") if select.select([pipe], [], [], _META_SECONDS)[0] else ""
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    return ModelSize.parse(text.rpartition("\n")[2])


class Builder:
    """Builds the model. All ranks build a small one at once. They take turns at a large one, and spill its weights."""

    def __init__(self, case: Case, scratch: Scratch) -> None:
        """A collective."""
        self.case = case
        self.scratch = scratch
        self.world = scratch.world
        # A model that is built and untouched, and serves for the next build.
        self._spare = None if self.world.is_simulated else build_if_small(case, self.world.size)
        # A simulation's weights take no memory.
        self.is_large = not self.world.is_simulated and any(self.world.all_gather(self._spare is None))
        self.spill = TensorSpill(scratch.new_folder() if self.is_large else None)
        if self.is_large:
            self._spare = None

    def build_on_batch_owners(self) -> nn.Module | None:
        """The model on the batch owners, and None elsewhere. All build a small one, which may call collectives."""
        if self.is_large and not self.world.owns_batch:
            return None
        model = self.build(self.world.data_rank)
        return model if self.world.owns_batch else None

    def build(self, place_in_line: int | None = None) -> nn.Module:
        if self._spare is not None:
            model = self._spare
            self._spare = None
            return model
        if not self.is_large:
            return self.case.new_model()
        with self._build_slot(self.world.rank if place_in_line is None else place_in_line):
            with CachedRandomFills(self.spill):
                model = self.case.new_model()
            for parameter in model.parameters():
                parameter.data = self.spill.share(parameter.data)
            release_memory()
        return model

    def reuse(self, model: nn.Module | None) -> None:
        """Keep an untouched model for the next build."""
        self._spare = model

    @contextlib.contextmanager
    def _build_slot(self, place_in_line: int) -> Iterator[None]:
        """Wait until this rank may build."""
        with (self.scratch.folder / f"building.{place_in_line % _BUILDS_AT_ONCE}").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
