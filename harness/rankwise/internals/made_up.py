"""Which tensors of a simulation hold no real values, and who may read them all the same."""

import ctypes
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch

from rankwise.internals.patching import wrap
from rankwise.records.errors import MadeUpValue

# Larger tensors are hollow. Integers may be larger than floats: a mesh, a batch of tokens and its mask are computed.
_MAX_FLOAT_BYTES, _MAX_INTEGER_BYTES = 1 << 18, 1 << 23
_MARK = "_rankwise_is_made_up"
_TORCH = torch.__file__.removesuffix("__init__.py")
_INTERNALS = __file__.removesuffix("made_up.py")
# These parts of torch read values only to check themselves or to scale a number. Neither changes what a rank sends.
_HARMLESS_READERS = (
    "amp/",
    "autograd/graph.py",
    "distributed/_composable/",
    "distributed/fsdp/",
    "distributed/tensor/_collective_utils.py",
    "distributed/tensor/_ops/",
    "distributed/tensor/placement_types.py",
    "distributed/utils.py",
    "nn/modules/batchnorm.py",
    "nn/parallel/",
    "nn/utils/clip_grad.py",
    "optim/",
    "_functorch/partitioners.py",
    "_inductor/comms.py",
)


def is_floating(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def is_large(size: int, dtype: torch.dtype) -> bool:
    """Whether so many bytes are left untouched."""
    return size > (_MAX_FLOAT_BYTES if is_floating(dtype) else _MAX_INTEGER_BYTES)


def is_made_up(tensor: torch.Tensor) -> bool:
    """Whether it is large, or comes from a collective, or was computed from such a tensor."""
    storage = tensor.untyped_storage()
    return hasattr(storage, _MARK) or is_large(storage.nbytes(), tensor.dtype)


def is_hollow(tensor: torch.Tensor) -> bool:
    """Whether nothing is ever computed from it. Small integers are, made up or not, since torch checks its own."""
    storage = tensor.untyped_storage()
    return is_large(storage.nbytes(), tensor.dtype) or (is_floating(tensor.dtype) and hasattr(storage, _MARK))


def mark(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        setattr(tensor.untyped_storage(), _MARK, True)


def make_up(tensors: Iterable[torch.Tensor]) -> None:
    """Mark new tensors. Small integers become zeros, so that nothing depends on what their memory held."""
    for tensor in tensors:
        if not (is_floating(tensor.dtype) or is_hollow(tensor)):
            ctypes.memset(tensor.untyped_storage().data_ptr(), 0, tensor.untyped_storage().nbytes())
        mark([tensor])


def refuse_to_read(how: str, whoever_asks: bool = False) -> None:
    """Raise for a read of made-up values, unless a harmless part of torch is the reader."""
    place = ""
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if not file.startswith((_TORCH, _INTERNALS)) and "/torch/" not in file:
            place = f", at {file}:{line},"
            break
        if file.rpartition("/torch/")[2].startswith(_HARMLESS_READERS) and not whoever_asks:
            return
    raise MadeUpValue(
        f"{how}{place} reads a value that the simulation has made up: that of a large tensor, of a collective's"
        " result, or of what was computed from one. Code that depends on such values needs real ranks"
    )


def guard_readers_outside_the_dispatcher() -> None:
    """`tolist` and `numpy` reach no kernel. Printing a tensor must neither fail nor show numbers."""

    def holds_made_up(tensor: torch.Tensor) -> bool:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        return is_plain and tensor.is_cpu and not torch._is_functional_tensor(tensor) and is_made_up(tensor)

    def read(method: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if holds_made_up(tensor):
            refuse_to_read(f"{method.__name__}()")
        return method(tensor, *args, **kwargs)

    def show(function: Callable[..., str], tensor: torch.Tensor, indent: int) -> str:
        return f"<made up, of shape {tuple(tensor.shape)}>" if holds_made_up(tensor) else function(tensor, indent)

    wrap(torch.Tensor, "tolist", read)
    wrap(torch.Tensor, "numpy", read)
    wrap(torch._tensor_str, "_tensor_str", show)
