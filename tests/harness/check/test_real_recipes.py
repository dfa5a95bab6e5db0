"""`check` must judge what the user really runs, against a reference that shares none of its mistakes."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard

from known import known_bug
from rankwise import UsageError, assert_parity
from rankwise.models import mlp
from rankwise.parity.wording import Note
from rankwise.records.patterns import CommonFactor, WrongRows
from small_models import altering, model, one, one_call, scale_gradient, two, verdict_of
from wording import says


class InADict(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({str(number): mlp.MLPBlock(16) for number in range(3)})

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x)
        return x


@two
def test_blocks_are_found_in_a_dict_of_one_class():
    inputs_seen = []

    def counting(graph, example_inputs):
        inputs_seen.append(len(example_inputs))
        return graph

    assert verdict_of(InADict, one_call, ac="full", backend=counting).passed
    assert inputs_seen == [5]  # One block's four parameters, and its input.


@two
@pytest.mark.parametrize(
    ("sharded", "ac"),
    [(False, "full"), (True, "none"), pytest.param(True, "full", marks=known_bug("recomputed-without-the-cast"))],
)
def test_a_case_that_checkpoints_or_shards_in_mixed_precision_is_taken_as_it_is(sharded, ac):
    def parallelize(net, mesh):
        for name, layer in net.layers.items():
            policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            net.layers[name] = (
                fully_shard(layer, mesh=mesh["dp"], mp_policy=policy) if sharded else checkpoint_wrapper(layer)
            )
        return fully_shard(net, mesh=mesh["dp"]) if sharded else net

    options = {"parallelize": parallelize, "ac": ac, "dynamic": "off"}
    verdict = assert_parity(InADict, one_call, backend="eager", **options)
    assert verdict.proof.by_case == (("sharded",) if sharded else ("checkpointed",)), verdict
    assert verdict_of(InADict, one_call, backend=scale_gradient(1.05), **options).verdict == "mismatch"


@one
def test_a_compiled_function_inside_a_block_runs_with_its_own_backend():
    for factor, expected in ((1, "pass"), (2, "mismatch")):
        helper = torch.compile(lambda x: x.tanh(), backend=altering(lambda y, f=factor: y * f))
        assert verdict_of(model(lambda layer, x, h=helper: h(layer(x))), one_call).verdict == expected


@two
def test_without_data_parallelism_or_a_reduction_the_gradients_are_wrong():
    assert verdict_of(model(), one_call, data_parallel="none").verdict == "mismatch"


def seeded_by_rank():
    torch.manual_seed(dist.get_rank())
    return mlp.MLPBlock(16)


@pytest.mark.ranks(replicate=2)
def test_replicas_that_differ_are_a_mismatch_with_steps_too_unless_ddp_makes_them_equal(mesh):
    verdict = verdict_of(seeded_by_rank, one_call, mesh=mesh, steps=2)
    assert (verdict.verdict, verdict.stage, verdict.findings[0].kind) == ("mismatch", "parallel", "weight")
    assert verdict_of(seeded_by_rank, one_call, mesh=mesh, data_parallel="ddp").passed


@two
def test_time_steps_that_fsdp_rounds_are_a_mismatch():
    class Timed(mlp.MLPBlock):
        def forward(self, x, time):
            return super().forward(x) * torch.sin(time.float())[:, None].to(x.dtype)

    for dtype, expected in ((torch.float32, "mismatch"), (torch.int64, "pass")):
        inputs = lambda d=dtype: [(torch.randn(16, mlp.WIDTH), torch.randint(300, 1000, (16,)).to(d))]  # noqa: E731
        assert verdict_of(lambda: Timed(16), inputs, dtype="bfloat16").verdict == expected


@one
def test_inputs_that_are_views_of_one_storage_stay_so():
    class Aliased(nn.Linear):
        def forward(self, first, second):
            first.mul_(2)
            return super().forward(second)

    def inputs():
        base = torch.randn(5, 4)
        return [(base[:3], base[2:])]

    def parting(graph, example_inputs):
        return lambda *args: graph(*(each.clone() for each in args))

    assert verdict_of(lambda: Aliased(4, 4), inputs, backend="aot_eager").passed
    assert verdict_of(lambda: Aliased(4, 4), inputs, backend=parting).verdict == "mismatch"


@one
def test_a_float32_island_inside_autocast_has_float32s_limits(device):
    def island(layer, x):
        with torch.autocast(device.type, enabled=False):
            return layer(x), (x @ x.T).bfloat16().detach()

    options = {"context": lambda: torch.autocast(device.type, torch.bfloat16)}
    assert verdict_of(model(island), one_call, **options).passed
    assert verdict_of(model(island), one_call, backend=scale_gradient(1.003), **options).verdict == "mismatch"


@two
@pytest.mark.filterwarnings("ignore:.*all_gather is deprecated")  # Its successor is not in every supported torch.
def test_a_gather_that_drops_its_gradient_needs_the_joined_reference():
    from torch.distributed.nn.functional import all_gather

    def contrastive(gather):
        def loss(y):
            logits = y @ torch.cat(gather(y)).T
            return nn.functional.cross_entropy(logits, torch.arange(len(y), device=y.device) + len(y) * dist.get_rank())

        return loss

    def dropping(y):
        dist.all_gather(parts := [torch.empty_like(y) for _ in range(dist.get_world_size())], y.detach())
        parts[dist.get_rank()] = y
        return parts

    def keeping(y):
        return all_gather(y, group=dist.group.WORLD)

    unjoined = verdict_of(model(), one_call, loss=contrastive(dropping))
    assert unjoined.passed
    assert says(unjoined, Note.NOT_JOINED)
    assert verdict_of(model(), one_call, loss=contrastive(dropping), reference="joined").verdict == "mismatch"
    assert verdict_of(model(), one_call, loss=contrastive(keeping), reference="joined").passed


@two
def test_the_joined_reference_with_no_loss_with_dropout_and_with_a_loss_that_is_summed(rank):
    dropping = model(lambda layer, x: nn.functional.dropout(layer(x)))
    assert verdict_of(dropping, one_call, reference="joined", steps=2).passed
    summed = verdict_of(model(), one_call, reference="joined", loss=lambda y: y.square().sum())
    (pattern,) = summed.patterns
    assert (type(pattern), pattern.factor, pattern.axes[0]) == (CommonFactor, pytest.approx(0.5, rel=1e-4), ("dp", 2))
    with pytest.raises(UsageError, match=r"cannot join .* call 1 .* shapes \(2, 3, 10\), \(2, 4, 10\)"):
        verdict_of(model(), lambda: [torch.randn(2, 3 + rank, mlp.WIDTH)], reference="joined")


@one
def test_ignore_leaves_out_what_it_names_and_nothing_else():
    class Counting(mlp.MLPBlock):
        def __init__(self):
            super().__init__(16)
            self.register_buffer("counts", torch.zeros(()))

        def forward(self, x):
            self.counts += len(x)  # Recomputation counts again.
            return super().forward(x)

    options = {"ac": "full", "compile_scope": "inner"}
    assert [finding.label for finding in verdict_of(Counting, one_call, **options).findings] == ["buffer counts"]
    verdict = verdict_of(Counting, one_call, ignore="count*", **options)
    assert (verdict.verdict, verdict.ignored) == ("pass", ("buffer counts",))
    assert verdict_of(Counting, one_call, ignore="counts", backend=scale_gradient(2), **options).verdict == "mismatch"
    with pytest.raises(UsageError, match="leaves no tensor"):
        verdict_of(Counting, one_call, ignore="*")


@one
def test_an_error_in_backward_names_its_forward_line():
    def overwritten(layer, x):
        y = layer(x).exp()
        return y.add_(1)

    verdict = verdict_of(model(overwritten), one_call)
    assert verdict.message.startswith("RuntimeError: one of the variables needed for gradient computation")
    assert verdict.user_line.endswith("y = layer(x).exp() (in its backward)")


@two
def test_a_mismatch_in_some_rows_of_one_shard_says_so():
    def parallelize(net, mesh):
        net.layer.weight.register_hook(
            lambda gradient: gradient.index_fill(0, torch.tensor([8], device=gradient.device), 0)
        )
        return net

    verdict = verdict_of(model(), one_call, parallelize=parallelize, data_parallel="ddp")
    assert WrongRows("grad layer.weight", frozenset({8}), 10) in verdict.patterns


def normalised():
    return nn.Sequential(nn.Linear(mlp.WIDTH, 6), nn.BatchNorm1d(6), nn.Linear(6, 3))


@two
@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")  # It traces into the wrapper's own code.
def test_a_case_that_wraps_the_model_in_ddp_or_fsdp1(device):
    def with_ddp(net, mesh):
        return nn.parallel.DistributedDataParallel(net)

    def with_fsdp1(net, mesh):
        for name, layer in net.layers.items():
            net.layers[name] = FullyShardedDataParallel(layer, device_id=device, use_orig_params=True)
        return FullyShardedDataParallel(net, device_id=device, use_orig_params=True)

    for build, options in (
        (model(), {"parallelize": with_ddp, "ac": "full"}),
        (normalised, {"parallelize": with_ddp}),
        (InADict, {"parallelize": with_fsdp1, "compile_scope": "model"}),
    ):
        verdict = verdict_of(build, lambda: mlp.inputs()[:2], dynamic="off", **options)
        assert verdict.passed, verdict


@two
def test_a_table_that_is_seeded_by_the_rank_is_a_mismatch_and_weights_that_the_case_broadcasts_are_not(rank):
    def with_table():
        net = mlp.MLPBlock(16)
        net.register_buffer("projection", torch.randn(4, generator=torch.Generator().manual_seed(rank)))
        return net

    def broadcasting(net, mesh):
        for parameter in net.parameters():
            dist.broadcast(parameter.data, 0)
        return net

    assert [finding.label for finding in verdict_of(with_table, one_call).findings] == ["buffer projection"]
    assert verdict_of(seeded_by_rank, one_call, parallelize=broadcasting).passed


@one
def test_single_strided_elements_empty_parameters_and_buffers_that_grow():
    class Odd(nn.Linear):
        def __init__(self):
            super().__init__(mlp.WIDTH, 3)
            self.nothing = nn.Parameter(torch.zeros(0, mlp.WIDTH))
            self.register_buffer("seen", torch.zeros(0))

        def forward(self, x):
            self.remember(x)
            return super().forward(torch.cat([self.nothing, x]))[:1, 0]

        @torch.compiler.disable
        def remember(self, x):
            self.seen.resize_(2).fill_(1)

    assert verdict_of(Odd, one_call).passed
    assert verdict_of(Odd, one_call, backend=scale_gradient(1.001)).verdict == "mismatch"
