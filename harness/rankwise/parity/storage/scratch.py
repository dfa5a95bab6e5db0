"""A check's scratch folder, of which each disk has one."""

import contextlib
import itertools
import os
import shutil
import socket
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import torch

from rankwise.internals.distributed import unlisted_gloo_group
from rankwise.parity.world import World
from rankwise.records.errors import UsageError
from rankwise.records.files import SCRATCH_VARIABLE


def scratch_root() -> Path:
    root = Path(os.environ.get(SCRATCH_VARIABLE) or tempfile.gettempdir())
    root.mkdir(parents=True, exist_ok=True)
    return root


class Scratch:
    """The scratch folder. The ranks that see it share its files, and the first of them owns it."""

    def __init__(self, world: World) -> None:
        """A collective."""
        self.world = world
        name = f"rankwise-{world.broadcast(uuid.uuid4().hex[:12])}"
        # Two hosts never share a folder: a network file system would not keep their mappings coherent.
        self.folder = scratch_root() / f"{name}-{socket.gethostname()}"
        with writing():
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            (self.folder / f"rank.{world.rank}").touch()
        world.barrier()
        self.ranks_on_disk = sorted(int(marker.suffix[1:]) for marker in self.folder.glob("rank.*"))
        self.owns_folder = world.rank == self.ranks_on_disk[0]
        owners = sorted(set(world.all_gather(self.ranks_on_disk[0])))
        self.has_several_disks = len(owners) > 1 and not world.is_simulated
        self._owners = unlisted_gloo_group(name, owners) if self.has_several_disks and self.owns_folder else None
        self._numbers = itertools.count()

    def sum_over_disks(self, tensor: torch.Tensor) -> None:
        """Sum in place. A collective of the folders' owners."""
        assert self._owners
        self._owners.allreduce([tensor]).wait()

    def new_folder(self) -> Path:
        """A new subfolder. All ranks ask in the same order, and so get the same names."""
        folder = self.folder / str(next(self._numbers))
        with writing():
            folder.mkdir(exist_ok=True)
        return folder

    def discard(self, folder: Path) -> None:
        """Remove a subfolder, once every rank has opened what it needs of it. A mapping outlives its file."""
        if self.owns_folder:
            shutil.rmtree(folder, ignore_errors=True)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


@contextlib.contextmanager
def writing() -> Iterator[None]:
    """Turn a failure to write scratch files, as on a full disk, into advice for the user."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write scratch files in {scratch_root()}: {error.strerror}; set TMPDIR") from error


def mapped(path: Path, shape: tuple[int, ...], dtype: torch.dtype, shared: bool = False) -> torch.Tensor:
    """A file as a memory-mapped tensor. Unless it is `shared`, a write makes a private copy of the page."""
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    return torch.from_file(str(path), shared, torch.Size(shape).numel(), dtype=dtype).view(shape)
