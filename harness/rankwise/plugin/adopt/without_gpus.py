"""With `--ranks-backend gloo`: let torch's tests that ask for GPUs run on CPU ranks.

The controller and each rank install this before they import a test.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import pytest

from rankwise.internals.imports import after_import
from rankwise.plugin.marker import TORCH_HARNESS, torch_base_class

# What torch's helpers are told the machine has, unless a test asks for more. Most are written for this many.
DEVICES = 4
_pretended = [DEVICES]
_FSDP_HELPERS = "torch.testing._internal.common_fsdp"
_ASKS_FOR_GPUS = "_rankwise_asks_for_gpus"


def is_asked_for(options: Any) -> bool:
    return bool(options.ranks_adopt and options.ranks_backend == "gloo")


def asks_for_gpus(item: pytest.Item) -> bool:
    """Whether the test would have skipped for want of GPUs."""
    bases = getattr(getattr(item, "cls", None), "__mro__", ())
    is_fsdp_test = any(
        b.__module__ == _FSDP_HELPERS and b.__name__ in ("FSDPTest", "FSDPTestContinuous") for b in bases
    )
    return is_fsdp_test or hasattr(getattr(item, "function", None), _ASKS_FOR_GPUS)


def devices_for(item: pytest.Item) -> int:
    """The tests of a continuous class share their ranks, and so the largest number that any of them asks for."""
    tests = [getattr(item, "function", None)]
    if torch_base_class(item) == "MultiProcContinuousTest":
        tests += [
            each
            for base in getattr(item, "cls", object).__mro__
            for each in vars(base).values()
            if inspect.isfunction(each)
        ]
    asked: list[int] = [getattr(test, _ASKS_FOR_GPUS, 0) for test in tests]
    return max(DEVICES, *asked)


def pretend(devices: int) -> None:
    _pretended[0] = devices
    if helpers := sys.modules.get(_FSDP_HELPERS):
        _size_fsdp_tests(helpers)


def install() -> None:
    after_import("torch", _fake_device_count)
    after_import(TORCH_HARNESS, _patch_gpu_skip)
    after_import(_FSDP_HELPERS, _size_fsdp_tests)
    after_import("torch.distributed.fsdp", _let_fsdp1_use_the_cpu)


def _fake_device_count(torch: Any) -> None:
    torch.accelerator.device_count = torch.cpu.device_count = lambda: _pretended[0]
    barrier = torch.distributed.barrier

    @functools.wraps(barrier)
    def on_the_cpu(*args: Any, device_ids: object = None, **kwargs: Any) -> Any:
        return barrier(*args, **kwargs)

    torch.distributed.barrier = on_the_cpu


def _patch_gpu_skip(harness: Any) -> None:
    """Make `skip_if_lt_x_gpu` count a test's ranks in place of GPUs."""
    original = harness.skip_if_lt_x_gpu

    def skip_if_lt_x_gpu_on_cpu(gpus: int, **options: Any) -> Callable[[Any], Any]:
        def decorate(test: Any) -> Any:
            skipping = original(gpus, **options)(test)
            if options.get("allow_cpu") or isinstance(test, type):
                return skipping

            @functools.wraps(test)
            def running(self: Any, *args: Any, **kwargs: Any) -> Any:
                # A class that takes its size from the count of devices may now have too few ranks for this test.
                ranks = getattr(self, "world_size", _pretended[0])
                has_enough = ranks >= min(gpus, 2)
                return (test if has_enough else skipping)(self, *args, **kwargs)

            setattr(running, _ASKS_FOR_GPUS, gpus)
            return running

        return decorate

    # A parent has imported torch's other helpers already, and they hold the function under the same name.
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.testing._internal.") and vars(module).get("skip_if_lt_x_gpu") is original:
            vars(module)["skip_if_lt_x_gpu"] = skip_if_lt_x_gpu_on_cpu


def _size_fsdp_tests(helpers: Any) -> None:
    helpers.DEVICE_COUNT = _pretended[0]
    # On the CPU, torch 2.16 gives it one rank whatever that count is, and then nothing is sharded.
    helpers.FSDPTest.world_size = _pretended[0]
    if hasattr(helpers, "FSDPTestContinuous"):  # Older versions of torch lack it.
        helpers.FSDPTestContinuous.world_size = _pretended[0]


def _let_fsdp1_use_the_cpu(fsdp: Any) -> None:
    """Give FSDP1 `device_id="cpu"`, without which it asks for an accelerator."""
    initialise = fsdp.FullyShardedDataParallel.__init__

    @functools.wraps(initialise)
    def on_the_cpu(*args: Any, **kwargs: Any) -> None:
        initialise(*args, **kwargs | {"device_id": "cpu"})

    fsdp.FullyShardedDataParallel.__init__ = on_the_cpu
