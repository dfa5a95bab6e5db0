"""A check's folder on each disk, and the shelf on which large tensors wait outside the process's own memory."""

import contextlib
import fcntl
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
from rankwise.judge.checksum import checksum, raw_bytes
from rankwise.parity.world import World
from rankwise.records.errors import UsageError
from rankwise.records.files import SCRATCH_VARIABLE

# A smaller tensor is not worth a file.
_SHELVED_BYTES = 1 << 18


def scratch_root() -> Path:
    root = Path(os.environ.get(SCRATCH_VARIABLE) or tempfile.gettempdir())
    root.mkdir(parents=True, exist_ok=True)
    return root


class Scratch:
    """The ranks that see one folder share its files. The first of them is its keeper."""

    def __init__(self, world: World) -> None:
        self.world = world
        # Two hosts never share one: a network file system would not keep their mappings coherent.
        name = f"rankwise-{world.from_rank(0, uuid.uuid4().hex[:12])}"
        self.folder = scratch_root() / f"{name}-{socket.gethostname()}"
        with writing():
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            (self.folder / f"rank.{world.rank}").touch()
        world.meet()
        self.neighbours = sorted(int(marker.suffix[1:]) for marker in self.folder.glob("rank.*"))
        self.is_keeper = world.rank == self.neighbours[0]
        keepers = sorted(set(world.everyone(self.neighbours[0])))
        self.has_several_disks = len(keepers) > 1
        self._keepers = unlisted_gloo_group(name, keepers) if self.has_several_disks and self.is_keeper else None
        self._numbers = itertools.count()

    def sum_over_disks(self, tensor: torch.Tensor) -> None:
        """In place. A collective of the keepers."""
        assert self._keepers
        self._keepers.allreduce([tensor]).wait()

    def new_folder(self) -> Path:
        """All ranks ask in the same order, and so get the same names."""
        folder = self.folder / str(next(self._numbers))
        with writing():
            folder.mkdir(exist_ok=True)
        return folder

    def discard(self, folder: Path) -> None:
        """Once every rank has opened what it needs of it. A mapping outlives its file."""
        if self.is_keeper:
            shutil.rmtree(folder, ignore_errors=True)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


@contextlib.contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write scratch files in {scratch_root()}: {error.strerror}; set TMPDIR") from error


def mapped(path: Path, shape: tuple[int, ...], dtype: torch.dtype, shared: bool = False) -> torch.Tensor:
    """Unless `shared`, writing to it makes a private copy of the page."""
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    return torch.from_file(str(path), shared, torch.Size(shape).numel(), dtype=dtype).view(shape)


class Shelf:
    """Files are named by their content, so ranks with equal tensors share one, and each still has its own values."""

    def __init__(self, folder: Path | None) -> None:
        """With no folder, it leaves every tensor where it is."""
        self.folder = folder

    def takes(self, tensor: torch.Tensor) -> bool:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.is_cpu
        return self.folder is not None and is_plain and tensor.nbytes >= _SHELVED_BYTES and tensor.is_contiguous()

    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        """An equal tensor, which is the same one unless the shelf takes it."""
        if self.folder is None or not self.takes(tensor):
            return tensor
        path = self.folder / checksum(tensor)
        with writing(), path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not file.seek(0, os.SEEK_END):
                file.write(raw_bytes(tensor))
        return mapped(path, tuple(tensor.shape), tensor.dtype)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """On the CPU, and untouched by later changes to the tensor. Its file goes when it does."""
        tensor = tensor.detach().cpu().contiguous()
        if not self.takes(tensor):
            return tensor.clone()
        with writing(), tempfile.NamedTemporaryFile(dir=self.folder) as file:
            file.write(raw_bytes(tensor))
            file.flush()
            return mapped(Path(file.name), tuple(tensor.shape), tensor.dtype)
