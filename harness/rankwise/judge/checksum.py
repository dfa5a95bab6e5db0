"""A tensor's bytes, and a checksum of them."""

import ctypes
import zlib

import torch


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous tensor on the CPU, not a copy. It needs no numpy, which a user's Python may lack."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if not tensor.numel():
        return memoryview(bytearray())
    if not (tensor.is_cpu and tensor.is_contiguous() and tensor.data_ptr()):
        raise TypeError(f"not a plain, contiguous tensor on the CPU: a {type(tensor).__name__} on {tensor.device}")
    memory = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    vars(memory)["owner"] = tensor  # The view must keep the tensor alive.
    return memoryview(memory).cast("B")


def checksum(tensor: torch.Tensor) -> str:
    """The length, and a CRC of each half. It guards against accidents, at several gigabytes a second."""
    content = raw_bytes(tensor.detach().cpu().contiguous())
    middle = len(content) // 2
    return f"{len(content)}-{zlib.crc32(content[:middle]):08x}{zlib.crc32(content[middle:]):08x}"
