"""Spill large tensors to memory-mapped files, which the kernel can drop from memory at any time."""

import fcntl
import os
import tempfile
from pathlib import Path

import torch

from rankwise.judge.checksum import checksum, raw_bytes
from rankwise.parity.storage.scratch import mapped, writing

# A smaller tensor is not worth a file.
_MIN_BYTES = 1 << 18


class TensorSpill:
    """A folder of spilled tensors. With no folder, it leaves every tensor in memory."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def accepts(self, tensor: torch.Tensor) -> bool:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.is_cpu
        return self.folder is not None and is_plain and tensor.nbytes >= _MIN_BYTES and tensor.is_contiguous()

    def share(self, tensor: torch.Tensor) -> torch.Tensor:
        """An equal tensor: spilled if that is accepted, and else the same one.

        The file is named by its content. So ranks with equal tensors share one, and each still has its own values.
        """
        if self.folder is None or not self.accepts(tensor):
            return tensor
        path = self.folder / checksum(tensor)
        with writing(), path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if file.seek(0, os.SEEK_END) == 0:
                file.write(raw_bytes(tensor))
        return mapped(path, tuple(tensor.shape), tensor.dtype)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """A private copy on the CPU. Its file goes when it does."""
        tensor = tensor.detach().cpu().contiguous()
        if not self.accepts(tensor):
            return tensor.clone()
        with writing(), tempfile.NamedTemporaryFile(dir=self.folder) as file:
            file.write(raw_bytes(tensor))
            file.flush()
            return mapped(Path(file.name), tuple(tensor.shape), tensor.dtype)
