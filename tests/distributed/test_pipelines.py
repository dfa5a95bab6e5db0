"""Pipeline schedules, alone and with FSDP2 and TP, against one process."""

import pytest
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module

from against_one_process import assert_same_gradients, graphs_compiled, rows, seeded
from known import known_bug
from rankwise.models import mlp

# Each schedule, and how many stages it gives a rank.
SCHEDULES = {
    "gpipe": (pipelining.ScheduleGPipe, 1),
    "1f1b": (pipelining.Schedule1F1B, 1),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, 2),
    "zero_bubble": (pipelining.ScheduleInterleavedZeroBubble, 2),
}
MESHES = {"pp": {}, "fsdp": {"dp": 2}, "tp": {"tp": 2}, "fsdp_tp": {"dp": 2, "tp": 2}}
BY_DEFAULT = [
    "gpipe-pp-uncompiled",
    "1f1b-fsdp_tp-uncompiled",
    "interleaved-fsdp-aot_eager",
    "zero_bubble-pp-uncompiled",
]
BY_DEFAULT += ["zero_bubble-fsdp-uncompiled", "zero_bubble-fsdp-uncompiled-workaround"]


class Chain(nn.Module):
    """With `only`, a stage of the same model, whose parameters keep their names."""

    def __init__(self, count, only=None):
        super().__init__()
        blocks = {str(number): mlp.MLPBlock(16) for number in range(count)}
        self.blocks = nn.ModuleDict(blocks if only is None else {str(only): blocks[str(only)]})

    def forward(self, x):
        for block in self.blocks.values():
            x = x + block(x)
        return x


def rows_of(schedule, layout, backend):
    bugs = []
    if schedule == "zero_bubble":
        bugs += ["zero-bubble-donated-buffers"] if backend else []
        bugs += ["zero-bubble-resharded-weights"] if "fsdp" in layout and not backend else []
    for workaround in (False, True) if bugs else (False,):
        name = f"{schedule}-{layout}-{backend or 'uncompiled'}{'-workaround' if workaround else ''}"
        marks = [pytest.mark.ranks(pp=2, **MESHES[layout]), *([] if workaround else map(known_bug, bugs))]
        marks += [] if name in BY_DEFAULT else [pytest.mark.periodic]
        yield pytest.param(schedule, backend, workaround, id=name, marks=marks)


@pytest.mark.parametrize(
    ("schedule", "backend", "workaround"),
    [row for s in SCHEDULES for m in MESHES for b in (None, "aot_eager") for row in rows_of(s, m, b)],
)
def test_pipeline(mesh, device, monkeypatch, schedule, backend, workaround):
    kind, per_rank = SCHEDULES[schedule]
    count, axes = 2 * per_rank, mesh.mesh_dim_names
    if workaround:
        monkeypatch.setattr("torch._functorch.config.donated_buffer", False)
    parts = {n: seeded(lambda n=n: Chain(count, n), device) for n in range(mesh["pp"].get_local_rank(), count, 2)}
    for number, part in parts.items():
        if "tp" in axes:
            parallelize_module(part, mesh["tp"], mlp.TP_PLAN)
        if backend:
            # A stage's buffers have one size, so the symbolic sizes meet no second one.
            part.blocks[str(number)].compile(backend=backend, dynamic=True)
        for module in (part.blocks[str(number)], part) if "dp" in axes else ():
            fully_shard(module, mesh=mesh["dp"], reshard_after_forward=False if workaround else None)
    stages = [pipelining.PipelineStage(p, n, count, device, group=mesh["pp"].get_group()) for n, p in parts.items()]
    runner = kind(stages if per_rank > 1 else stages[0], 4, loss_fn=nn.functional.mse_loss)

    plain = seeded(lambda: Chain(count), device)
    for step in range(2):
        x, y = batch = rows(48, device, step).chunk(2)
        nn.functional.mse_loss(plain(x), y).backward()
        x, y = (each.chunk(2)[mesh["dp"].get_local_rank()] if "dp" in axes else each for each in batch)
        runner.step(*([x] if 0 in parts else []), target=y if count - 1 in parts else None)
        model = nn.Module()
        model.blocks = nn.ModuleDict({name: block for part in parts.values() for name, block in part.blocks.items()})
        assert_same_gradients(model, plain)
        model.zero_grad(), plain.zero_grad()
    assert bool(graphs_compiled()) == bool(backend)
