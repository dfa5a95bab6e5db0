"""Collectives on the pretend devices: Gloo carries the same memory, seen as the CPU's."""

import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# Its kernels are registered for as long as it lives.
_library = torch.library.Library("c10d", "IMPL")
_in_messages = []


def _host_view(tensor):
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device("cpu"), memory.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _through_gloo(name, *args, **kwargs):
    tensors = {id(leaf): leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
    if len(devices := {str(tensor.device) for tensor in tensors.values()}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {sorted(devices)}")
    views = {key: _host_view(tensor) for key, tensor in tensors.items()}
    operator = getattr(torch.ops.c10d, name).default
    on_host = tree_map_only(torch.Tensor, lambda tensor: views[id(tensor)], args)
    # Straight to the CPU's kernel: what watches the dispatcher must see one collective, as on a GPU.
    result = operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *on_host, **kwargs)
    # A view does not keep the memory alive. But to wait for a send or a receive could deadlock.
    if name.startswith(("send", "recv")):
        _in_messages.extend(tensor.untyped_storage() for tensor in tensors.values())
    else:
        for work in (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.ScriptObject)):
            torch.distributed.Work.unbox(work).wait()
    originals = {id(view): tensors[key] for key, view in views.items()}
    return tree_map_only(torch.Tensor, lambda view: originals[id(view)], result)


def install():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That kernels are overridden.
        for operator in torch._C._dispatch_get_all_op_names():
            namespace, _, name = operator.partition("::")
            if namespace == "c10d" and torch._C._dispatch_has_kernel_for_dispatch_key(operator, "CUDA"):
                _library.impl(name, functools.partial(_through_gloo, name), "CUDA", allow_override=True)
