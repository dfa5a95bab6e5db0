"""Ask about CUDA without touching the driver, which would break CUDA in every later fork."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

from rankwise.internals.imports import after_import


def _in_a_fork(question: Callable[[], object]) -> bool:
    """Whether `question` is true, asked in a fork so that this process stays untouched."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About threads, and about an old driver.
        pid = os.fork()
        if pid == 0:
            try:
                os._exit(0 if question() else 1)
            finally:
                os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def _driver_was_touched() -> bool:
    """Whether this process has used the CUDA driver. Only a fork can tell."""
    import torch

    return torch.cuda.is_initialized() or _in_a_fork(torch.cuda._is_in_bad_fork)


@functools.cache
def driver_works() -> bool:
    """Whether the driver can run torch's CUDA. NVML lists the GPUs even if it is too old for that."""
    import torch

    if not torch.cuda.device_count():
        return False
    count = torch._C._cuda_getDeviceCount
    return count() > 0 if _driver_was_touched() else _in_a_fork(count)


@functools.cache
def keep_cuda_forkable() -> None:
    """Make `torch.cuda.is_available()` ask NVML in place of the driver, where both would say yes."""

    def prefer_nvml(cuda: Any) -> None:
        asked_for = cuda._nvml_based_avail
        cuda._nvml_based_avail = lambda: asked_for() or driver_works()

    after_import("torch", lambda torch: prefer_nvml(torch.cuda))


def usable_gpus() -> int:
    """How many visible GPUs NCCL could use."""
    import torch
    import torch.distributed as dist

    return torch.cuda.device_count() if dist.is_nccl_available() and driver_works() else 0


def cuda_forbids_fork() -> bool:
    import torch

    return _driver_was_touched() if torch.cuda.device_count() else torch.cuda.is_initialized()
