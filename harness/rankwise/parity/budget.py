"""What a check will need in memory, on disk and on GPUs, and whether this machine has it."""

import contextlib
import shutil
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from rankwise.parity.layout import Layout, is_fsdp
from rankwise.parity.runs.size import ModelSize
from rankwise.records.errors import UsageError
from rankwise.records.recipe import Recipe

_FLOAT32_BYTES = 4
# What a rank needs besides the model.
_BYTES_PER_RANK = 150 << 20
# The references go on a GPU only if they leave this fraction of its free memory for activations.
_FOR_ACTIVATIONS = 0.2


@dataclass(frozen=True)
class Resources:
    """Bytes of memory and of disk on one machine: those that are free, or those that are needed."""

    memory: float
    disk: float
    # True for a tmpfs.
    disk_is_memory: bool = False

    @classmethod
    def here(cls, folder: Path) -> "Resources":
        """What is free on this machine, with the disk that holds `folder`."""
        memory = psutil.virtual_memory().available
        with contextlib.suppress(OSError, ValueError):  # No container, or no limit.
            memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        mounts = [each for each in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(each.mountpoint)]
        in_memory = bool(mounts) and max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype == "tmpfs"
        return cls(memory, shutil.disk_usage(folder).free, in_memory)

    def holds(self, need: "Resources") -> bool:
        return need.disk <= self.disk and need.memory + need.disk * self.disk_is_memory <= self.memory


@dataclass(frozen=True)
class Budget:
    """The memory and disk that a check needs on one machine."""

    recipe: Recipe
    calls: int
    # How many of the ranks are on this machine.
    local_ranks: int
    on_gpus: bool

    def need(self, size: ModelSize, calls: int) -> Resources:
        """What the check needs on this machine, without activations, which depend on the inputs."""
        model = size.parameters * _FLOAT32_BYTES
        # All ranks of this machine together hold the model this many times.
        copies = _fraction_on_a_rank(self.recipe) * self.local_ranks
        # For steps, two optimizers with their weights, and the eager twin.
        for_steps = 7 * model * copies if self.recipe.steps else 0
        per_rank = _held_bytes(size, self.recipe) + _gathered_bytes(size, self.recipe)
        running = 0 if self.on_gpus else per_rank * self.local_ranks + for_steps
        memory = max(2 * model, running) + _BYTES_PER_RANK * self.local_ranks
        # The weights in two dtypes and as tp shards, and for each call three sets of gradients.
        per_call = 0 if self.recipe.eval else 2 + copies + 2 * (self.recipe.reference == "joined")
        return Resources(memory, model * (5 + per_call * calls + (4 if self.recipe.steps else 0)))

    def describe(self, size: ModelSize) -> str:
        """What the check needs, in words."""
        need = self.need(size, self.calls)
        parameters = f"{size.parameters / 1e6:,.0f}M parameters"
        return f"{parameters} need about {_gib(need.memory)} of memory and {_gib(need.disk)} of disk"

    def refuse_if_too_small(self, size: ModelSize, available: Resources) -> None:
        if available.holds(self.need(size, self.calls)):
            return
        disk = "that disk is in memory too" if available.disk_is_memory else f"{_gib(available.disk)} of disk"
        raise UsageError(
            f"{self.describe(size)}, but there are {_gib(available.memory)} of memory, and {disk} (TMPDIR moves it);"
            f" {self._remedy(size, available)}"
        )

    def _remedy(self, size: ModelSize, available: Resources) -> str:
        remedies = []
        if calls := max((n for n in range(1, self.calls) if available.holds(self.need(size, n))), default=0):
            remedies.append(f"--calls {','.join(map(str, range(1, calls + 1)))}")
        fitting = (n for n in range(1, size.blocks) if available.holds(self.need(size.with_blocks(n), self.calls)))
        if blocks := max(fitting, default=0):
            remedies.append(f"{blocks} of its {size.blocks} blocks (--layers {blocks} for an hf: model)")
        if not remedies:
            return "no number of --layers or --calls fits: it takes a narrower model"
        return f"{', or '.join(remedies)} would fit"


@dataclass(frozen=True)
class FreeGpuMemory:
    """One rank's GPU, and how many bytes are free on it."""

    # The GPU's identity, which is equal for the ranks that share it.
    gpu: str
    free: float

    @classmethod
    def here(cls, device: torch.device) -> "FreeGpuMemory":
        torch.cuda.empty_cache()
        gpu = f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}"
        return cls(gpu, torch.cuda.mem_get_info(device)[0])


@dataclass(frozen=True)
class GpuBudget:
    """The bytes that a check needs on the GPUs, without activations."""

    recipe: Recipe
    size: ModelSize
    # By rank.
    free_memory: Sequence[FreeGpuMemory]

    def sharded_model(self) -> float:
        """One rank's need while the twin is built or runs beside the model. A model is whole until it is sharded."""
        model = self.size.parameters * _FLOAT32_BYTES
        held = _held_bytes(self.size, self.recipe)
        twin = max(model, held + _gathered_bytes(self.size, self.recipe))
        adamw = 2 * model * _fraction_on_a_rank(self.recipe) if self.recipe.steps else 0
        return held + twin + adamw

    def references(self, rank: int) -> float:
        """The most that a rank's references need. Each pair holds the weights in float64, and twice in float32."""
        layout, recipe = Layout.of(self.recipe), self.recipe
        if layout.batch_owner(rank) != rank:
            return 0
        is_joined = recipe.reference == "joined"
        # A second pair runs without randomness, or without FSDP's casts.
        has_second = is_joined or bool(layout.case_axes) or recipe.dtype != "float32"
        pairs = 1 + has_second + (is_joined and rank == 0)
        # One more copy in float64 is for nudged weights, or for gradients.
        return self.size.parameters * _FLOAT32_BYTES * (4 * pairs + 2)

    def refuse_if_too_small(self) -> None:
        need, free = self._tightest(with_references=False)
        if need > free:
            raise UsageError(
                f"{self._needs(need)} even with the references on the CPU, but {_gib(free)} are free;"
                " use more GPUs, or fewer layers (--layers for an hf: model)"
            )

    def shortage(self) -> str | None:
        """Why the references should not run on the GPUs, if so."""
        need, free = self._tightest(with_references=True)
        if need <= free * (1 - _FOR_ACTIVATIONS):
            return None
        return f"{self._needs(need)} with the references, before activations, and {_gib(free)} are free"

    def _needs(self, need: float) -> str:
        return f"{self.size.parameters / 1e6:,.0f}M parameters need about {_gib(need)} on one GPU"

    def _tightest(self, with_references: bool) -> tuple[float, float]:
        """The need and the free bytes of the GPU that has the least to spare."""
        needs: dict[str, float] = {}
        free: dict[str, float] = {}
        for rank, available in enumerate(self.free_memory):
            own = self.sharded_model() + (self.references(rank) if with_references else 0)
            needs[available.gpu] = needs.get(available.gpu, 0) + own
            free[available.gpu] = min(free.get(available.gpu, available.free), available.free)
        gpu = max(needs, key=lambda gpu: needs[gpu] / max(free[gpu], 1))
        return needs[gpu], free[gpu]


def _fraction_on_a_rank(recipe: Recipe) -> float:
    """The fraction of the sharded model that one rank holds."""
    layout = Layout.of(recipe)
    copies = layout.dp_replicate if is_fsdp(layout.sharding(recipe)) else layout.data_ranks
    return copies / (layout.data_ranks * layout.tp)


def _held_bytes(size: ModelSize, recipe: Recipe) -> float:
    """One rank's weights and gradients, and DDP's buckets."""
    copies = 3 if Layout.of(recipe).sharding(recipe) == "ddp" else 2
    return _FLOAT32_BYTES * size.parameters * _fraction_on_a_rank(recipe) * copies


def _gathered_bytes(size: ModelSize, recipe: Recipe) -> float:
    """What FSDP gathers on one rank: two blocks and all outside the blocks, with their buffers and gradients."""
    layout = Layout.of(recipe)
    if not is_fsdp(layout.sharding(recipe)):
        return 0
    return 3 * _FLOAT32_BYTES * (size.outside_blocks + 2 * size.largest_block) / layout.tp


def _gib(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 / 10 else f"{count / 2**20:,.1f} MiB"
