"""Runs in a rank: one call of a program. A script carries the source of these functions, so they need only torch."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from rankwise.operators.placing import place

# What a program's text may use, besides `mesh`, `tp` and its modules.
IMPORTS = """\
import torch, torch._dynamo, torch.distributed._functional_collectives as funcol, torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils.checkpoint import checkpoint

class Blocked(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return None
"""


def values(seed: int, shape: tuple[int, ...], mesh: DeviceMesh) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(mesh.device_type)


def build_module(name: str, columns: int, mesh: DeviceMesh, distributed: bool) -> nn.Module:
    module = nn.Sequential(nn.Linear(columns, 3 * columns), nn.Tanh(), nn.Linear(3 * columns, columns))
    module.to(mesh.device_type, torch.float64)
    for seed, parameter in enumerate(module.parameters()):
        parameter.detach().copy_(values(10 + seed, parameter.shape, mesh) / columns)
        if "fsdp" in name and not distributed:
            parameter.register_hook(lambda gradient: gradient / mesh.size(0))  # FSDP averages over its ranks.
    if not distributed:
        return module
    axes = mesh.mesh_dim_names or ()
    if "tp" in name:
        parallelize_module(module, mesh[axes[-1]], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if "sp" in name:
        up = ColwiseParallel(input_layouts=Shard(0))
        down = RowwiseParallel(output_layouts=Shard(0), use_local_output=False)
        parallelize_module(module, mesh[axes[-1]], {"0": up, "2": down})
    if "fsdp" in name:
        fully_shard(module, mesh=mesh[axes[0]])
    return module


def run_call(
    function: Callable[..., tuple[torch.Tensor, ...]],
    modules: Mapping[str, nn.Module],
    mesh: DeviceMesh,
    size: tuple[int, int],
    placements: Mapping[str, list[Placement]] | None,
    backward: bool,
    around_backward: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> dict[tuple[str, str], torch.Tensor]:
    """The outputs, the input that may change, and the gradients. Without `placements`, all tensors are plain."""
    shapes = {"x": size, "y": size, "w": (size[1], size[1] + 2), "z": size}
    inputs = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        whole = values(seed, shape, mesh).requires_grad_(name != "z")
        inputs[name] = place(whole, mesh, placements[name]) if placements else whole
    with torch.set_grad_enabled(backward):
        outputs = function(*inputs.values())
    results = {("output", str(number)): output for number, output in enumerate(outputs)}
    results["buffer", "z"] = inputs.pop("z")

    roots = [output for output in outputs if backward and output.requires_grad]
    gradients = [values(5 + number, root.shape, mesh) for number, root in enumerate(roots)]
    for number, root in enumerate(roots):
        if placements and isinstance(root, DTensor):
            fitting = [Replicate() if getattr(p, "dim", -1) >= root.ndim else p for p in placements["gradient"]]
            gradients[number] = place(gradients[number], mesh, fitting)
    if roots:
        with around_backward():
            torch.autograd.backward(roots, gradients)

    leaves = {("input grad", name): tensor for name, tensor in inputs.items()}
    for name, module in modules.items():
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]
        leaves |= {("grad", path): parameter for path, parameter in module.named_parameters(name)}
    for key, leaf in leaves.items():
        # No gradient and a gradient of zeros mean the same.
        results[key] = values(0, leaf.shape, mesh) * 0 if leaf.grad is None else leaf.grad
        leaf.grad = None
    return results
