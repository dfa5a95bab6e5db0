"""What a large check will need in memory and on disk, and whether this machine has it."""

import contextlib
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil

from rankwise.parity.layout import Layout
from rankwise.parity.programs.size import Size
from rankwise.records.errors import UsageError
from rankwise.records.recipe import Recipe

_FLOAT = 4
_PER_RANK = 150 << 20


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
        layout = Layout.of(self.recipe)
        is_fsdp = layout.sharding(self.recipe) in ("fsdp1", "fsdp2")
        share = self.local_ranks / layout.shape.world_size
        model = size.parameters * _FLOAT
        # All ranks of this machine together hold the model this many times.
        copies = (layout.replicas if is_fsdp else layout.data_ranks) * share
        # FSDP gathers the parameters outside the blocks and two blocks, with buffers and gradients for each.
        gathered = 3 * _FLOAT * (size.outside_blocks + 2 * size.largest_block) * layout.data_ranks * share * is_fsdp
        # Weights and gradients; DDP's buckets; for steps, two optimizers with their weights, and the eager twin.
        per_copy = 2 + (layout.sharding(self.recipe) == "ddp") + (7 if self.recipe.steps else 0)
        running = 0 if self.on_gpus else model * copies * per_copy + gathered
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


def _gib(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB"
