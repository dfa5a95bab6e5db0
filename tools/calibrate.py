"""Measure the parity rule: false alarms on healthy runs, and misses when one whole gradient is scaled.

python tools/calibrate.py [RUNS] [FIRST_SEED] [MODEL...]

Each seed draws a model, a mesh, a dtype, a backend and a gradient scale. It runs healthy, and then with one
parameter's gradient scaled by 0.1% (float32) or 2% (bfloat16). That must be caught, or listed as too noisy.
"""

import functools
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from rankwise.internals.distributed import full_tensor, plain_name, without_ddp
from rankwise.internals.dynamo import compiled_modules
from rankwise.internals.trees import tensors
from rankwise.models import bert, context, experts, llama, mlp, moco, slices
from rankwise.parity import factory
from rankwise.parity.case import Case
from rankwise.parity.engine import Check
from rankwise.parity.runs.recipe import apply_recipe
from rankwise.ranks.machine import BackendPolicy
from rankwise.ranks.rank_context import RankContext
from rankwise.records.mesh import MeshShape
from rankwise.records.recipe import Recipe
from rankwise.runner.runner import open_pool

SANDWICH_PLAN = {"0": ColwiseParallel(), "3": RowwiseParallel()}


def sandwich(width: int, hidden: int, rows: int, middle: Callable[[], nn.Module], plan: Any = SANDWICH_PLAN) -> Case:
    return Case(
        lambda: nn.Sequential(nn.Linear(width, hidden), middle(), nn.ReLU(), nn.Linear(hidden, width)),
        lambda: [torch.randn(rows, width, requires_grad=True)],
        plan,
    )


CASES = {
    "mlp": Case(mlp.build, lambda: mlp.inputs()[:1], mlp.TP_PLAN),
    "wide relu": sandwich(64, 4096, 512, nn.Identity),
    "dropout": sandwich(16, 48, 24, lambda: nn.Dropout(0.3)),
    # The first layer's bias has no effect, so its gradient is zero in exact arithmetic. So is that of BERT's key bias.
    "batch norm": sandwich(12, 24, 32, lambda: nn.BatchNorm1d(24), None),
    "bert": Case(lambda: bert.Encoder(1), lambda: bert.inputs()[1:2], bert.TP_PLAN),
    "bert with dropout": Case(lambda: bert.Encoder(1, 0.1), lambda: bert.inputs()[1:2], bert.TP_PLAN),
    "llama": Case(lambda: llama.Decoder(1), lambda: llama.inputs()[1:2], llama.TP_PLAN, llama.parallelize),  # type: ignore[arg-type]
    "moco": Case(moco.build, lambda: moco.inputs()[:2], loss=moco.loss),
    "slices": Case(lambda: slices.SlicedModel(1), lambda: slices.inputs()[:1], parallelize=slices.parallelize),
    "context": Case(
        lambda: context.ContextModel(1), lambda: context.inputs()[:1], None, context.parallelize, context.shard_inputs
    ),
    "experts": Case(lambda: experts.ExpertModel(1), lambda: experts.inputs()[:1], parallelize=experts.parallelize),
}
# Of the cases that have a layout of their own.
MESHES = {
    "slices": ["tp=2", "tp=3", "dp=2,tp=2"],
    "context": ["cp=2", "dp=2,cp=2"],
    "experts": ["ep=2", "ep=4", "dp=2,ep=2"],
}


def apply_with_fault(victim: str, factor: float, *arguments: Any) -> nn.Module:
    """In the compiled model, scale one gradient as backward makes it: before any reduction, and before it is read."""
    model = apply_recipe(*arguments)
    path, _, name = victim.rpartition(".")
    owner = {plain_name(own): module for own, module in without_ddp(model).named_modules()}[path]
    hooked: list[torch.Tensor] = []

    def hook_the_weight(*_: Any) -> None:
        weight = getattr(owner, name)  # Only now has FSDP gathered it.
        if not any(weight is other for other in hooked):
            hooked.append(weight)
            weight.register_hook(lambda gradient: gradient * factor)

    if units := [unit for _, unit in compiled_modules(model)]:
        next((unit for unit in units if owner in unit.modules()), owner).register_forward_pre_hook(hook_the_weight)
    return model


@dataclass(frozen=True)
class Run:
    seed: int
    model: str
    scale: float
    recipe: Recipe

    @classmethod
    def draw(cls, seed: int) -> "Run":
        choose = random.Random(seed)
        model = list(CASES)[seed % len(CASES)]
        meshes = ["dp=1", "dp=2", *(["tp=2", "tp=2", "dp=2,tp=2"] if CASES[model].tp_plan else [])]
        mesh = MeshShape.parse(choose.choice(MESHES.get(model, meshes)))
        with_tp = "tp" in dict(mesh.axes)
        data_parallel = choose.choice(["fsdp2", "fsdp1"] if with_tp else ["fsdp2", "fsdp1", "ddp"])
        if model == "slices":
            data_parallel = choose.choice(["fsdp2", "fsdp1", "ddp"])
        # FSDP1 would untie Llama's head: the known bug untied-by-fsdp1.
        if (model == "llama" and with_tp) or model in ("context", "experts"):
            data_parallel = "fsdp2"
        recipe = Recipe(
            mesh,
            data_parallel,
            # Recomputing BatchNorm updates its statistics twice, which is a real mismatch.
            "none" if model == "batch norm" else choose.choice(["none", "full"]),
            "inner",
            "off",
            choose.choices(["eager", "aot_eager", "aot_eager_decomp_partition", "inductor"], [4, 3, 4, 1])[0],
            choose.choice(["float32", "bfloat16"]),
        )
        return cls(seed, model, choose.choice([1e-8, 1.0, 1e3]), recipe)

    def case(self) -> Case:
        base = CASES[self.model]

        def reseeded(function: Callable[[], Any]) -> Any:
            torch.manual_seed(torch.initial_seed() + 7919 * self.seed)
            return function()

        def loss(output: Any) -> torch.Tensor:
            if base.loss:
                return self.scale * base.loss(output)
            waves = [
                (full_tensor(y).float() * torch.arange(y.numel()).view(y.shape).mul(1.7).sin()).sum()
                for _, y in tensors(output)
            ]
            return self.scale * torch.stack(waves).sum()

        is_cut = dict(self.recipe.shape.axes).keys() != {"dp"}
        build, inputs = (lambda: reseeded(base.build)), (lambda: reseeded(base.inputs))
        return replace(base, build=build, inputs=inputs, loss=loss, parallelize=base.parallelize if is_cut else None)

    def __call__(self, context: RankContext) -> None:
        context.init_process_group()
        case = self.case()
        healthy = Check(case, self.recipe, context.device).run()
        victim = random.Random(self.seed).choice([name for name, _ in case.new_model().named_parameters()])
        factor = 1.001 if self.recipe.dtype == "float32" else 1.02
        with mock.patch.object(factory, "apply_recipe", functools.partial(apply_with_fault, victim, factor)):
            planted = Check(case, self.recipe, context.device).run()
        caught = any(finding.name == victim for finding in planted.findings)
        listed = f"grad {victim}" in planted.too_noisy
        context.send((healthy, "caught" if caught else "listed as noisy" if listed else "MISSED", victim))


def main() -> int:
    runs, first = (int(word) for word in [*sys.argv[1:3], *("200", "0")[len(sys.argv) - 1 :]])
    tally: Counter[tuple[str, str]] = Counter()
    with open_pool(BackendPolicy("gloo"), None) as pool:
        drawn = map(Run.draw, range(first, first + runs))
        for run in (each for each in drawn if each.model in (sys.argv[3:] or CASES)):
            with tempfile.TemporaryDirectory() as folder:
                job_result = pool.run(run, run.recipe.shape.world_size, Path(folder), warm=["compile", "inductor"])
            healthy, planted, victim = (
                job_result.logs[0].messages[0] if not job_result.failures else (None, "not run", "")
            )
            state = "passed" if healthy and healthy.passed else "FALSE ALARM"
            tally.update([(run.recipe.dtype, f"healthy {state}"), (run.recipe.dtype, f"planted {planted}")])
            print(
                f"{run.seed} {run.model} x{run.scale:g} {run.recipe.flags()}: {state}; {victim} {planted}", flush=True
            )
            if state != "passed":
                print(healthy or job_result.failures[0].summary)
    for (dtype, what), count in sorted(tally.items()):
        print(f"{dtype}: {count} {what}")
    return int(any("FALSE" in what or "MISSED" in what for _, what in tally))


if __name__ == "__main__":
    import calibrate  # A rank loads its task by its module's name, and has another `__main__`.

    sys.exit(calibrate.main())
