"""The private parts of torch that an audit's agent reads or replaces, in a script that trains."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import OptState
from torch.utils import _pytree
from torch.utils._device import _device_constructors
from torch.utils.data import DataLoader
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _BaseDataLoaderIter

# Each is an owner, and the name of its function.
BACKWARD = torch.autograd, "_engine_run_backward"
MAKE_ITERATOR = _BaseDataLoaderIter, "__init__"
RESET_ITERATOR = _BaseDataLoaderIter, "_reset"
NEXT_BATCH = _BaseDataLoaderIter, "__next__"
FETCH = _MapDatasetFetcher, "fetch"
# What `nn.Module.compile` leaves on a module.
COMPILED_CALL = "_compiled_call_impl"

tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map
without_torch_function = torch._C.DisableTorchFunction
pinned: Callable[[Any], Any] = pin_memory


def from_local() -> tuple[object, str]:
    from torch.distributed.tensor import _api

    return _api._FromTorchTensor, "apply"


def remember_factories() -> None:
    """`with torch.device(...)` looks for the real functions in a table, which is made on its first use."""
    _device_constructors()


def tell_torchscript(wrapper: Callable[..., Any]) -> None:
    """Make a wrapper known to TorchScript, which knows torch's functions by their identity."""
    torch.jit._builtins._register_builtin(wrapper, f"aten::{wrapper.__name__}")


def has_no_values() -> bool:
    """Whether the compiler traces now, or a CUDA graph is being captured."""
    if torch.compiler.is_compiling() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def outside_all_modes() -> Iterator[None]:
    with (
        torch.no_grad(),
        torch._C._DisableAutocast(),
        without_torch_function(),
        torch.utils._python_dispatch._disable_current_modes(),
    ):
        yield


def replace_collate(iterator: Any, loader: DataLoader[Any], make: Callable[[Any, bool], Any]) -> Any:
    """`make` gets the iterator's collate function, and whether that takes a list of rows."""
    iterator._collate_fn = make(iterator._collate_fn, loader._auto_collation)
    return iterator._collate_fn


def children(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike torch's public methods, this and the next two give a shared member under each of its names."""
    return {name: child for name, child in module._modules.items() if child is not None}


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: each for name, each in module._parameters.items() if each is not None}


def own_buffers(module: nn.Module, only_persistent: bool) -> dict[str, torch.Tensor]:
    left_out = module._non_persistent_buffers_set if only_persistent else ()
    return {name: each for name, each in module._buffers.items() if each is not None and name not in left_out}


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's shard, unseen by autograd, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def is_flat(tensor: torch.Tensor) -> bool:
    """Whether it is one of FSDP1's flat parameters."""
    return hasattr(tensor, "_param_infos")


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def dtypes_in_backward(outputs: Sequence[Any]) -> Iterator[torch.dtype]:
    """The dtypes of all gradients that a backward from these tensors will compute."""
    pending = [getattr(output, "grad_fn", None) for output in outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield from (metadata.dtype for metadata in node._input_metadata)
            pending += [following for following, _ in node.next_functions]


def overflow_flags(scaler: Any, optimizer: torch.optim.Optimizer) -> list[torch.Tensor] | None:
    """What decides whether a scaler skips the optimizer's next step. None if it is not in use."""
    if not scaler.is_enabled() or scaler._scale is None:
        return None
    state = scaler._per_optimizer_states[id(optimizer)]
    if state["stage"] is OptState.READY:
        scaler.unscale_(optimizer)  # A fused optimizer would do it in its kernel, where nobody sees the result.
    return list(state["found_inf_per_device"].values())


def scaler_state(scaler: Any) -> dict[str, float]:
    return {"scale": scaler.get_scale(), "count of steps since its last change": scaler._get_growth_tracker()}
