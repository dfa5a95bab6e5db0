"""The part of `torch.cuda` that a CPU build lacks."""

import contextlib
import os
import struct
from types import SimpleNamespace

import torch

from pretend_cuda.native import library, state, visible_devices

# The process that has initialised CUDA.
_owner = None
_resize_on_cpu = torch.UntypedStorage.resize_


def _lazy_init():
    global _owner
    if _is_in_bad_fork():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    if not device_count():
        raise RuntimeError("No CUDA GPUs are available")
    _owner = os.getpid()


def is_initialized():
    return _owner == os.getpid()


def _is_in_bad_fork():
    return _owner not in (None, os.getpid())


def device_count():
    if _owner is None:
        state.device_count = visible_devices()
    return state.device_count


def is_available():
    return device_count() > 0


def current_device():
    _lazy_init()
    return library.get_device()


def set_device(device):
    _exchange_device(torch.cuda._get_device_index(device))


def _exchange_device(index):
    if index < 0:
        return -1
    before = current_device()
    if index >= state.device_count:
        raise RuntimeError("CUDA error: invalid device ordinal")
    library.set_device(index)
    return before


def _maybe_exchange_device(index):
    return _exchange_device(index)


def synchronize(device=None):
    _lazy_init()
    if state.is_lost:
        raise RuntimeError("CUDA error: device-side assert triggered")


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, torch.device("cuda", current_device()))


class Event(torch.Event):
    def __new__(cls, **options):
        return super().__new__(cls, torch.device("cuda", current_device()))


def current_stream(device=None):
    return Stream()


def default_stream(device=None):
    return Stream()


def stream(stream):
    return contextlib.nullcontext()


def set_stream(stream):
    """There is only one."""


def is_current_stream_capturing():
    return False


def manual_seed(seed):
    state.seed, state.offset = seed, 0


def manual_seed_all(seed):
    manual_seed(seed)


def get_rng_state(device="cuda"):
    _lazy_init()
    return torch.frombuffer(bytearray(struct.pack("QQ", state.seed, state.offset)), dtype=torch.uint8)


def set_rng_state(new_state, device="cuda"):
    with torch.utils._python_dispatch._disable_current_modes():
        state.seed, state.offset = struct.unpack("QQ", bytes(new_state.tolist()))


def mem_get_info(device=None):
    _lazy_init()
    return state.capacity - state.allocated, state.capacity


def memory_allocated(device=None):
    return state.allocated


def memory_reserved(device=None):
    return state.allocated


def max_memory_allocated(device=None):
    return state.peak


def reset_peak_memory_stats(device=None):
    state.peak = state.allocated


def empty_cache():
    """Nothing is cached."""


def is_bf16_supported(including_emulation=True):
    return True


def get_device_properties(device=None):
    _lazy_init()
    index = torch.cuda._get_device_index(device, optional=True)
    return SimpleNamespace(
        name="pretend", uuid=f"pretend-{index}", major=8, minor=0, total_memory=state.capacity, multi_processor_count=1
    )


def _resize_storage(storage, size):
    if storage.device.type != "cuda":
        return _resize_on_cpu(storage, size)
    if not library.resize_storage(storage._cdata, size):
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
    return storage


def install():
    """Each function here replaces its namesake in `torch.cuda`."""
    for name, value in globals().items():
        if getattr(value, "__module__", None) == __name__ and hasattr(torch.cuda, name):
            setattr(torch.cuda, name, value)
    torch.UntypedStorage.resize_ = _resize_storage
    torch._C._cuda_getDeviceCount = lambda: device_count()
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    # rankwise counts no GPU without it. NCCL itself is still missing.
    torch.distributed.is_nccl_available = lambda: True
