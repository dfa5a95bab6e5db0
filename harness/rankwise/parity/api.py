"""`assert_parity`, for use in a `ranks` test."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from rankwise.parity.case import Call, Case
from rankwise.parity.engine import Check, RankError
from rankwise.parity.layout import DP, Layout
from rankwise.parity.simulated import SimulatedCheck
from rankwise.records.errors import UsageError
from rankwise.records.mesh import MeshShape
from rankwise.records.recipe import Recipe
from rankwise.records.reported import VERDICTS
from rankwise.records.verdict import Verdict
from rankwise.simulation.rank import simulated_rank

__all__ = ["ParityError", "Verdict", "assert_parity"]


class ParityError(AssertionError):
    """The model does not match eager, or the check could not prove that it does."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict)
        self.verdict = verdict


def check_class(recipe: Recipe) -> type[Check]:
    return SimulatedCheck if recipe.simulate else Check


def assert_parity(
    build: Callable[[], nn.Module],
    inputs: Callable[[], Iterable[Call]],
    *,
    mesh: DeviceMesh | None = None,
    tp_plan: Mapping[str, Any] | None = None,
    parallelize: Callable[[nn.Module, DeviceMesh], nn.Module] | None = None,
    shard_inputs: Callable[[Call, DeviceMesh], Call] | None = None,
    loss: Callable[[Any], torch.Tensor] | None = None,
    context: Callable[[], AbstractContextManager[Any]] | None = None,
    data_parallel: str = "fsdp2",
    ac: str | None = None,
    compile_scope: str = "block",
    dynamic: str | None = None,
    backend: str | Callable[..., Any] | None = None,
    dtype: str = "float32",
    eval: bool = False,
    steps: int = 0,
    device: str | None = None,
    reference: str = "ranks",
    ignore: str | Sequence[str] = (),
    max_memory: int | str | None = None,
    simulate: bool | None = None,
) -> Verdict:
    """Check that the sharded, checkpointed and compiled model computes what the plain one does.

    Every rank must call it. It returns the passing verdict, and raises `ParityError` with any other.
    Without `mesh`, all ranks are data-parallel. `ac`, `dynamic` and `backend` default to full, auto and inductor.
    In a test whose marker has `simulate=True`, the check is a simulated one.
    """
    __tracebackhide__ = True
    if not dist.is_initialized():
        raise UsageError("assert_parity needs a process group: mark the test with @pytest.mark.ranks")
    is_simulated = simulated_rank() is not None
    if simulate not in (None, is_simulated):
        raise UsageError(f"simulate={simulate} needs ranks that match: give the test's marker simulate={simulate} too")
    shape = MeshShape.of({DP: dist.get_world_size()}) if mesh is None else _shape_of(mesh)
    if mesh is None:
        on_gpu = any(word in dist.get_backend() for word in ("nccl", "cuda"))
    else:
        on_gpu = mesh.device_type == "cuda"
    own_device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    case = Case(build, inputs, tp_plan, parallelize, shard_inputs, loss, context)
    if mesh is None and tp_plan:
        raise UsageError("tp_plan needs mesh=, with a tp axis; pass the test's `mesh` fixture")
    recipe = Recipe.of(
        mesh=shape,
        data_parallel=data_parallel,
        ac=ac,
        compile_scope=compile_scope,
        dynamic=dynamic,
        backend=backend,
        dtype=dtype,
        eval=eval,
        steps=steps,
        device=device,
        reference=reference,
        ignore=ignore,
        max_memory=max_memory,
        simulate=is_simulated,
    )
    try:
        verdict = check_class(recipe)(case, recipe, own_device).run()
    except RankError as error:
        raise ParityError(error.verdict) from error.__cause__
    VERDICTS.append(verdict)
    if not verdict.passed:
        raise ParityError(verdict)
    return verdict


def _shape_of(mesh: DeviceMesh) -> MeshShape:
    names = mesh.mesh_dim_names or ((DP,) if mesh.ndim == 1 else None)
    if names is None:
        raise UsageError("the mesh needs names for its axes, such as dp and tp")
    shape = MeshShape.of(dict(zip(names, mesh.shape, strict=True)))
    in_order = mesh.mesh.flatten().tolist() == list(range(dist.get_world_size()))
    expected = [name for name in Layout.of(Recipe(shape, simulate=True)).axes if name in names]
    if expected != list(names) or not in_order:
        raise UsageError(
            "the mesh must hold all ranks in order, with its axes in the order replicate, dp, ep, the rest"
        )
    return shape
