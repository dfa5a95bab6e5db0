"""The process groups of a simulated rank. Their collectives send nothing, and make their results up."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]
from torch.distributed import distributed_c10d as c10d
from torch.distributed.tensor import DTensor

from rankwise.internals import made_up
from rankwise.internals.hollow import tensors_in
from rankwise.internals.patching import never_compile, wrap

# c10d's operators whose first argument is sent and overwritten, and those that only fill it.
_IN_PLACE = ("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_")
_GATHERING = ("allgather_", "allgather_coalesced_", "_allgather_base_", "allgather_into_tensor_coalesced_", "gather_")
_SCATTERING = ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_")
_FILLING = (*_GATHERING, *_SCATTERING, "scatter_", "alltoall_", "alltoall_base_", "recv_", "recv_any_source_")
_libraries: list[torch.library.Library] = []


def join(rank: int, world_size: int) -> None:
    """Make the default group. Every later group is fake too, whichever backend it asks for."""

    def new_group(make: Callable[..., Any], size: int, own: int, ranks: Any, _: Any, *rest: Any, **options: Any) -> Any:
        return make(size, own, ranks, dist.Backend("fake"), *rest, **options | {"backend_options": None})

    wrap(c10d, "_new_process_group_helper", new_group)
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=world_size)
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # That they take the place of others.
        for name in (*_IN_PLACE, *_FILLING):
            kernel = functools.partial(_issue, name, len(getattr(torch.ops.c10d, name).default._schema.returns) > 1)
            library.impl(name, kernel, "CPU", allow_override=True)
    never_compile(_issue)


def _issue(name: str, returns_tensors: bool, *args: Any) -> Any:
    """The fake backend's own kernels would copy once for each of thousands of ranks."""
    results = tensors_in(args[0])
    if name in _IN_PLACE:
        made_up.mark(results)
    else:
        _fill(name, results, tensors_in(args[1]), next(each for each in args if isinstance(each, torch.ScriptObject)))
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(results)
    work = _create_work_from_future(future).boxed()
    return (args[0], work) if returns_tensors else work


def _fill(name: str, results: list[torch.Tensor], sent: list[torch.Tensor], group: Any) -> None:
    size = dist.ProcessGroup.unbox(group).size()
    given, filled = (sum(each.numel() for each in side) for side in (sent, results))
    if name in ("_allgather_base_", "_reduce_scatter_base_"):
        part, whole = (given, filled) if name in _GATHERING else (filled, given)
        if whole != size * part:
            raise RuntimeError(f"{name.strip('_')} on {size} ranks needs {size} × {part} elements, but got {whole}")
    # FSDP and DDP hold other ranks' integers against their own.
    if name in _GATHERING and len(sent) == 1 and given and not any(map(made_up.is_hollow, [*sent, *results])):
        for result in results:
            if not made_up.is_floating(result.dtype) and result.numel() % given == 0:
                result.copy_(sent[0].flatten().repeat(result.numel() // given).view(result.shape))
        made_up.mark(results)
    else:
        made_up.make_up(results)


def watch_cuts(note: Callable[[Any, int, int], None]) -> None:
    """From now on, report each cut that makes a DTensor's shard: the mesh, its axis, and the length that is cut."""

    def initialize(original: Callable[..., None], tensor: Any, local: Any, spec: Any, **options: Any) -> None:
        original(tensor, local, spec, **options)
        if not all(type(size) is int for size in spec.shape) or not (coordinates := spec.mesh.get_coordinate()):
            return
        lengths = list(spec.shape)
        # FSDP2 cuts what TP has already cut, and calls that strided.
        for axis, placement in sorted(enumerate(spec.placements), key=lambda pair: hasattr(pair[1], "split_factor")):
            if (dim := getattr(placement, "dim", None)) is not None:
                note(spec.mesh, axis, lengths[dim])
                chunk = -(-lengths[dim] // spec.mesh.size(axis))
                lengths[dim] = max(min(chunk, lengths[dim] - chunk * coordinates[axis]), 0)

    wrap(DTensor, "__init__", initialize)
