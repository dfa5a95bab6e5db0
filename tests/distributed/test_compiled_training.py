"""What compiled training uses today: DDP's split, gathers inside the graph, local maps, nested regions and experts."""

import functools

import pytest
import torch
import torch._inductor.config
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import local_map
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from against_one_process import assert_same_gradients, graphs_compiled, rows, seeded, whole
from compiled import assert_agrees, compiled, recording_backend
from known import known_bug
from rankwise.internals.collectives import logger
from rankwise.models import mlp

pytestmark = pytest.mark.ranks(2)
periodic = pytest.mark.periodic
# torch 2.11 has only the older name, which later versions warn of.
all_gather = getattr(collectives, "all_gather_single_autograd", collectives.all_gather_tensor_autograd)
BACKENDS = pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=periodic)])


def assert_trains_alike(run, model, plain, device, rank, *arguments, sizes=(6, 9, 14)):
    """Each rank has rows of its own, and the gradients are their mean."""
    for count in sizes:
        batches = [rows(count, device, seed) for seed in range(2)]
        expected = [plain(batch, *arguments) for batch in batches]
        output = run(batches[rank], *arguments)
        output.square().sum().backward()
        (sum(each.square().sum() for each in expected) / 2).backward()
        torch.testing.assert_close(output, expected[rank])
        assert_same_gradients(model, plain)


class Scaled(mlp.TwoMLPs):
    def forward(self, x, slope):
        for block in self.blocks:
            x = nn.functional.leaky_relu(block(x), slope) * (1 - slope) / x.shape[0]
        return x


def split_by_ddp(model, **options):
    """Each layer fills a bucket, so Dynamo cuts its graph between them."""
    torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 500  # The way round ddp-split-small-bucket.
    return torch.compile(DistributedDataParallel(model, bucket_cap_mb=0.0005), **options)


@BACKENDS
@pytest.mark.parametrize("dynamic", [False, None, True])
def test_ddp_splits_a_graph_with_changing_sizes(device, rank, backend, dynamic):
    model, plain = (seeded(Scaled, device) for _ in range(2))
    pieces = []

    def counting(graph, inputs):
        pieces.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    assert_trains_alike(split_by_ddp(model, backend=counting, dynamic=dynamic), model, plain, device, rank, 3)
    assert graphs_compiled() == {False: 3, None: 2, True: 1}[dynamic]
    assert len(pieces) > graphs_compiled()


@pytest.mark.parametrize("splits", [False, pytest.param(True, marks=known_bug("ddp-split-dynamic-float"))])
def test_ddp_splits_a_graph_with_a_changing_float(device, rank, splits):
    torch._dynamo.config.optimize_ddp = splits
    model, plain = (seeded(Scaled, device) for _ in range(2))
    run = split_by_ddp(model, backend="aot_eager")
    for slope in (0.25, 0.5, 0.75):
        assert_trains_alike(run, model, plain, device, rank, slope, sizes=[6])


@pytest.mark.parametrize("saves_products", [False, pytest.param(True, marks=known_bug("ddp-split-drops-policy"))])
def test_ddps_split_keeps_a_checkpoints_policy(device, rank, saves_products):
    keep = [torch.ops.aten.addmm.default] if saves_products else []
    policy = functools.partial(create_selective_checkpoint_contexts, keep)

    class Checkpointed(mlp.TwoMLPs):
        def forward(self, x):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False, context_fn=policy)
            return x

    model, plain = (seeded(Checkpointed, device) for _ in range(2))
    repeated = []

    def backward_compiler(graph, inputs):
        repeated.extend(graph.graph.find_nodes(op="call_function", target=torch.ops.aten.addmm.default))
        return torch._dynamo.backends.debugging.boxed_nop(graph, inputs)

    backend = torch._dynamo.backends.common.aot_autograd(
        fw_compiler=torch._dynamo.backends.debugging.boxed_nop,
        bw_compiler=backward_compiler,
        partition_fn=torch._functorch.partitioners.min_cut_rematerialization_partition,
    )
    assert_trains_alike(split_by_ddp(model, backend=backend), model, plain, device, rank, sizes=[6])
    if saves_products:
        assert not repeated, "products that the policy keeps are recomputed"
    else:
        assert len(repeated) == 2


class Gathered(nn.Module):
    """SimpleFSDP: a parametrization gathers each weight, so the collectives are part of the graph."""

    def forward(self, shard):
        return shard.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial("avg")])


def with_gathers_inside(model, mesh):
    for layer in (each for each in list(model.modules()) if isinstance(each, nn.Linear)):
        for name, parameter in list(layer.named_parameters()):
            setattr(layer, name, nn.Parameter(distribute_tensor(parameter.detach(), mesh, [Shard(0)])))
            parametrize.register_parametrization(layer, name, Gathered(), unsafe=True)
    return model


class UnderTheirOwnNames:
    def __init__(self, model):
        self.model = model

    def named_parameters(self):
        named = self.model.named_parameters()
        return [(name.replace("parametrizations.", "").removesuffix(".original"), each) for name, each in named]


@pytest.mark.parametrize("regathers", [False, True], ids=["kept", "gathered-again"])
def test_gathers_inside_the_graph(mesh, device, rank, regathers):
    model, plain = with_gathers_inside(seeded(mlp.TwoMLPs, device), mesh), seeded(mlp.TwoMLPs, device)
    lines = []
    run = functools.partial(checkpoint, model, use_reentrant=False) if regathers else model
    run = compiled(lambda x, run=run: run(x), backend=recording_backend(lines), dynamic=True)
    assert_trains_alike(run, UnderTheirOwnNames(model), plain, device, rank)
    counts = [sum(line.startswith(kind) for line in lines) for kind in ("forward: all_gather", "backward: reduce_s")]
    assert (counts, graphs_compiled()) == ([8, 8], 1)
    assert any(line.startswith("backward: all_gather") for line in lines) == regathers


PASSES = {
    "bucketed": {"bucket_all_gathers_fx": "all", "bucket_reduce_scatters_fx": "all"},
    "reordered": {
        "reorder_for_compute_comm_overlap": True,
        "reorder_for_compute_comm_overlap_passes": ["sink_waits", "raise_comms"],
    },
}


@pytest.mark.parametrize("name", ["bucketed", pytest.param("reordered", marks=periodic)])
def test_inductors_passes_over_those_gathers(mesh, device, rank, name):
    model, plain = with_gathers_inside(seeded(mlp.TwoMLPs, device), mesh), seeded(mlp.TwoMLPs, device)
    log = logger().log.collectives
    before = len(log)
    with torch._inductor.config.patch(PASSES[name]):
        run = compiled(model, backend="inductor")
        run(rows(6, device, rank))
        gathers = len(log) - before
        assert_trains_alike(run, UnderTheirOwnNames(model), plain, device, rank, sizes=[6])
    assert gathers == (1 if name == "bucketed" else 8)


@pytest.mark.parametrize("how", [None, "static", "dynamic"])
def test_local_map(mesh, how):
    def gram(local):
        return local.t().sin() @ local

    mapped = local_map(gram, out_placements=[Partial()], in_placements=([Shard(0)],), redistribute_inputs=True)

    def function(x):
        return mapped(x).full_tensor()

    function = compiled(function, dynamic=how == "dynamic") if how else function
    for placement, size in ((Shard(0), (4, 6)), (Shard(0), (8, 6)), (Shard(1), (8, 6)), (Partial(), (8, 6))):
        assert_agrees(function, gram, mesh, placement, size=size)


@known_bug("nested-region-with-a-gather")
@pytest.mark.parametrize("checkpointed", [False, True], ids=["saved", "checkpointed"])
def test_one_nested_region_with_a_collective_serves_two_blocks(mesh, device, rank, checkpointed):
    plain = [rows(mlp.WIDTH, device, seed).requires_grad_() for seed in range(2)]
    shards = [each.detach().chunk(2)[rank].clone().requires_grad_() for each in plain]
    graphs = []

    def block(shard, x):
        return (x @ all_gather(shard, 0, mesh.get_group())).tanh()

    @torch.compiler.nested_compile_region
    def region(shard, x):
        return checkpoint(block, shard, x, use_reentrant=False) if checkpointed else block(shard, x)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    batches = [rows(6, device, 2 + seed).requires_grad_() for seed in range(2)]
    expected = [((x @ plain[0]).tanh() @ plain[1]).tanh() for x in batches]
    output = compiled(lambda x: region(shards[1], region(shards[0], x)), backend=backend)(batches[rank])
    (output.sum() + sum(each.sum() for each in expected)).backward()
    torch.testing.assert_close(output, expected[rank])
    torch.testing.assert_close([each.grad for each in shards], [each.grad.chunk(2)[rank] for each in plain])
    calls = [node.args[1] for node in graphs[0].graph.nodes if "invoke_subgraph" in str(node.target)]
    assert (len(calls), len(set(calls))) == (2, 1)


@pytest.mark.parametrize("is_nested", [False, pytest.param(True, marks=known_bug("nested-region-with-dtensors"))])
def test_a_nested_region_around_a_tensor_parallel_block(mesh, device, is_nested):
    model, plain = (seeded(mlp.TwoMLPs, device) for _ in range(2))
    parallelize_module(model, mesh, mlp.TP_PLAN)

    def region(block, x):
        return block(x) * 2

    region = torch.compiler.nested_compile_region(region) if is_nested else region
    x = rows(6, device, 0).requires_grad_()
    output = compiled(lambda x: region(model.blocks[1], region(model.blocks[0], x)))(x)
    expected = plain.blocks[1](plain.blocks[0](x) * 2) * 2
    (output.square().sum() + expected.square().sum()).backward()
    torch.testing.assert_close(output, expected)
    assert_same_gradients(model, plain)


@known_bug("autograd-grad-of-dtensors")
def test_autograd_grad_inside_a_graph(mesh, device):
    model, plain = (seeded(mlp.TwoMLPs, device) for _ in range(2))
    parallelize_module(model, mesh, mlp.TP_PLAN)

    def step(model, x):
        loss = model(x).square().sum()
        return loss.detach(), torch.autograd.grad(loss, list(model.parameters()))

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        run = compiled(step)
        for count in (6, 9, 14):
            loss, gradients = run(model, rows(count, device, count))
            torch.testing.assert_close((loss, tuple(map(whole, gradients))), step(plain, rows(count, device, count)))
    assert graphs_compiled() == 2


@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=periodic)])
def test_grouped_experts_of_which_one_rank_gets_no_token(mesh, device, rank, backend):
    """Each rank has two experts, and sends all its tokens to one expert of each rank. Whole numbers are exact."""
    generator = torch.Generator().manual_seed(0)

    def whole_numbers(*size):
        return torch.randint(-2, 3, size, generator=generator).to(device, torch.bfloat16).requires_grad_()

    plain = whole_numbers(4, 16, 16)
    experts = nn.Parameter(distribute_tensor(plain.detach(), mesh, [Shard(0)]))

    def layer(x, sent, received, ends):
        arrived = collectives.all_to_all_single_autograd(x, received, sent, mesh.get_group())
        y = torch._grouped_mm(arrived * 1, experts.to_local(), ends)
        return collectives.all_to_all_single_autograd(y, sent, received, mesh.get_group()) * 1

    run = compiled(layer, backend=backend) if backend else layer
    for counts in ([[8, 16], [24, 8]], [[16, 0], [8, 0]]):
        tokens = [whole_numbers(sum(own), 16) for own in counts]
        x, received = tokens[rank].detach().requires_grad_(), [own[rank] for own in counts]
        result = run(x, counts[rank], received, torch.tensor(received, device=device).cumsum(0).int())
        expected = [
            torch.cat([part @ plain[2 * target + source] for target, part in enumerate(tokens[source].split(own))])
            for source, own in enumerate(counts)
        ]
        result.backward(torch.ones_like(result))
        torch.cat(expected).sum().backward()
        seen = result, x.grad, experts.grad.full_tensor()
        torch.testing.assert_close(seen, (expected[rank], tokens[rank].grad, plain.grad), rtol=0, atol=0)
    assert bool(graphs_compiled()) == bool(backend)
