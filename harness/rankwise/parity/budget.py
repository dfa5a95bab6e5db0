"""What a check will need in memory, on disk and on GPUs, and whether this machine has it."""

import contextlib
import shutil
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from rankwise.parity.layout import Layout
from rankwise.parity.programs.size import Size
from rankwise.records.errors import UsageError
from rankwise.records.recipe import Recipe

_FLOAT = 4
_PER_RANK = 150 << 20
# The references go on a GPU only if they leave this share of its free memory for activations.
_FOR_ACTIVATIONS = 0.2


@dataclass(frozen=True)
class Room:
    """Bytes on one machine."""

    memory: float
    disk: float
    # True for a tmpfs.
    disk_is_memory: bool = False

    @classmethod
    def here(cls, folder: Path) -> "Room":
        memory = psutil.virtual_memory().available
        with contextlib.suppress(OSError, ValueError):  # No container, or no limit.
            memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        mounts = [each for each in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(each.mountpoint)]
        in_memory = bool(mounts) and max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype == "tmpfs"
        return cls(memory, shutil.disk_usage(folder).free, in_memory)

    def holds(self, need: "Room") -> bool:
        return need.disk <= self.disk and need.memory + need.disk * self.disk_is_memory <= self.memory


@dataclass(frozen=True)
class Budget:
    recipe: Recipe
    calls: int
    # How many of the ranks are on this machine.
    local_ranks: int
    on_gpus: bool

    def need(self, size: Size, calls: int) -> Room:
        """Without activations, which depend on the inputs."""
        model = size.parameters * _FLOAT
        # All ranks of this machine together hold the model this many times.
        copies = _share_of_a_rank(self.recipe) * self.local_ranks
        # For steps, two optimizers with their weights, and the eager twin.
        for_steps = 7 * model * copies if self.recipe.steps else 0
        per_rank = _held_bytes(size, self.recipe) + _gathered_bytes(size, self.recipe)
        running = 0 if self.on_gpus else per_rank * self.local_ranks + for_steps
        memory = max(2 * model, running) + _PER_RANK * self.local_ranks
        # The weights in two dtypes and as tp shards, and for each call three sets of gradients.
        per_call = 0 if self.recipe.eval else 2 + copies + 2 * (self.recipe.reference == "joined")
        return Room(memory, model * (5 + per_call * calls + (4 if self.recipe.steps else 0)))

    def check(self, size: Size, room: Room) -> str:
        """What the check needs, in words. It refuses one that will not fit."""
        need = self.need(size, self.calls)
        words = f"{size.parameters / 1e6:,.0f}M parameters need about {_gib(need.memory)} of memory"
        words += f" and {_gib(need.disk)} of disk"
        if room.holds(need):
            return words
        remedies = []
        if calls := max((n for n in range(1, self.calls) if room.holds(self.need(size, n))), default=0):
            remedies.append(f"--calls {','.join(map(str, range(1, calls + 1)))}")
        fitting = (n for n in range(1, size.blocks) if room.holds(self.need(size.with_blocks(n), self.calls)))
        if blocks := max(fitting, default=0):
            remedies.append(f"{blocks} of its {size.blocks} blocks (--layers {blocks} for an hf: model)")
        remedy = (
            f"{', or '.join(remedies)} would fit"
            if remedies
            else "no number of --layers or --calls fits: it takes a narrower model"
        )
        disk = "that disk is in memory too" if room.disk_is_memory else f"{_gib(room.disk)} of disk"
        raise UsageError(
            f"{words}, but there are {_gib(room.memory)} of memory, and {disk} (TMPDIR moves it); {remedy}"
        )


@dataclass(frozen=True)
class GpuRoom:
    """One rank's GPU, and how many bytes are free on it."""

    # Equal for the ranks that share it.
    gpu: str
    free: float

    @classmethod
    def here(cls, device: torch.device) -> "GpuRoom":
        torch.cuda.empty_cache()
        gpu = f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}"
        return cls(gpu, torch.cuda.mem_get_info(device)[0])


@dataclass(frozen=True)
class GpuBudget:
    """The bytes that a check needs on the GPUs, without activations."""

    recipe: Recipe
    size: Size
    # By rank.
    rooms: Sequence[GpuRoom]

    def sharded_model(self) -> float:
        """For one rank, while the eager twin is built or runs beside it. A model is whole until it is sharded."""
        model = self.size.parameters * _FLOAT
        held = _held_bytes(self.size, self.recipe)
        twin = max(model, held + _gathered_bytes(self.size, self.recipe))
        adamw = 2 * model * _share_of_a_rank(self.recipe) if self.recipe.steps else 0
        return held + twin + adamw

    def references(self, rank: int) -> float:
        """At most. Each pair holds the weights in float64, and twice in float32."""
        layout, recipe = Layout.of(self.recipe), self.recipe
        if not layout.leads(rank):
            return 0
        is_joined = recipe.reference == "joined"
        # A second pair runs without randomness, or without FSDP's casts.
        has_second = is_joined or layout.tensor_ranks > 1 or recipe.dtype != "float32"
        pairs = 1 + has_second + (is_joined and rank == 0)
        # One more copy in float64 is for nudged weights, or for gradients.
        return self.size.parameters * _FLOAT * (4 * pairs + 2)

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
        for rank, room in enumerate(self.rooms):
            own = self.sharded_model() + (self.references(rank) if with_references else 0)
            needs[room.gpu] = needs.get(room.gpu, 0) + own
            free[room.gpu] = min(free.get(room.gpu, room.free), room.free)
        gpu = max(needs, key=lambda gpu: needs[gpu] / max(free[gpu], 1))
        return needs[gpu], free[gpu]


def _share_of_a_rank(recipe: Recipe) -> float:
    """The part of the sharded model that one rank holds."""
    layout = Layout.of(recipe)
    is_fsdp = layout.sharding(recipe) in ("fsdp1", "fsdp2")
    return (layout.replicas if is_fsdp else layout.data_ranks) / layout.shape.world_size


def _held_bytes(size: Size, recipe: Recipe) -> float:
    """One rank's weights and gradients, and DDP's buckets."""
    copies = 3 if Layout.of(recipe).sharding(recipe) == "ddp" else 2
    return _FLOAT * size.parameters * _share_of_a_rank(recipe) * copies


def _gathered_bytes(size: Size, recipe: Recipe) -> float:
    """On one rank, FSDP gathers the parameters outside the blocks and two blocks, with buffers and gradients."""
    layout = Layout.of(recipe)
    if layout.sharding(recipe) not in ("fsdp1", "fsdp2"):
        return 0
    return 3 * _FLOAT * (size.outside_blocks + 2 * size.largest_block) / layout.tensor_ranks


def _gib(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 / 10 else f"{count / 2**20:,.1f} MiB"
