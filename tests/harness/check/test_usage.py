"""What a check says that a recipe sends and holds, against closed forms."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from torch import nn

from commands import rankwise
from rankwise import ParityError, assert_parity
from rankwise.internals import memory_events
from rankwise.records.errors import UsageError
from rankwise.records.results import read_results

WASTEFUL = [Path(__file__).with_name("wasteful.py"), "--mesh=tp=2"]
periodic = pytest.mark.periodic
WIDTH, LAYERS, ROWS = 64, 4, 512
# In bytes.
LAYER, ACTIVATION = 4 * WIDTH * WIDTH, 4 * ROWS * WIDTH
WEIGHTS = LAYERS * LAYER


class Layer(nn.Linear):
    def forward(self, x):
        return super().forward(x.sin()).sin()


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def usage_of(mesh, rows=(ROWS // 2, ROWS), **recipe):
    recipe = {"backend": "aot_eager", "ac": "none", "dynamic": "off", **recipe}
    calls = [torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(count)) for count in rows]
    return assert_parity(Stack, lambda: [each.clone().requires_grad_() for each in calls], mesh=mesh, **recipe).usage


def sent(usage):
    return {(each.axis, each.phase, each.op): (each.count, each.bytes) for each in usage.collectives}


@pytest.mark.ranks(dp=2)
@pytest.mark.parametrize(
    "recipe",
    [
        {},
        {"data_parallel": "fsdp1"},
        *(pytest.param(each, marks=periodic) for each in ({"backend": "inductor"}, {"ac": "full"})),
    ],
    ids=str,
)
def test_fsdp_sends_three_times_the_weights(mesh, recipe):
    usage = usage_of(mesh, **recipe)
    kinds = [("forward", "all_gather"), ("backward", "all_gather"), ("backward", "reduce_scatter")]
    assert sent(usage.parallel) == sent(usage.compiled) == {("dp", *kind): (LAYERS, WEIGHTS) for kind in kinds}
    assert usage.compiled.peak_parts["weights"] == WEIGHTS // 2


@pytest.mark.ranks(replicate=2, dp=2)
def test_each_axis_of_hsdp_has_its_own_traffic(mesh):
    usage = usage_of(mesh, backend="eager", rows=[8], dtype="bfloat16").compiled
    assert usage.by_axis() == {"dp": (3 * LAYERS, WEIGHTS // 2 * 2 + WEIGHTS), "replicate": (LAYERS, WEIGHTS // 2)}


@pytest.mark.ranks(1)
def test_what_forward_saves_and_the_peak(mesh):
    usage = usage_of(mesh)
    # Each layer keeps its input, that one's sine, and its product. The first input was there before.
    assert usage.parallel.saved_bytes == (3 * LAYERS - 1) * ACTIVATION
    assert usage.compiled.saved_bytes == usage.parallel.saved_bytes
    # Beside those: the input, the output, its gradient, and a cosine with its product.
    activations = usage.parallel.peak_parts["activations"]
    assert activations == pytest.approx(usage.parallel.saved_bytes + 5 * ACTIVATION, abs=64)
    assert (usage.parallel.peak_bytes, usage.parallel.collectives) == (activations + WEIGHTS, ())
    assert usage_of(mesh, ac="full").compiled.saved_bytes == (LAYERS - 1) * ACTIVATION


@pytest.mark.ranks(dp=2)
def test_the_peak_has_its_parts_and_with_steps_the_optimizer(mesh):
    without, first, again = (usage_of(mesh, [2], backend="eager", steps=steps) for steps in (0, 1, 1))
    parts = first.compiled.peak_parts
    assert parts["optimizer state"] == pytest.approx(2 * WEIGHTS / 2, abs=64)
    assert first.compiled.peak_bytes - without.compiled.peak_bytes == parts["optimizer state"]
    assert LAYER <= parts["gathered weights"] <= 3 * LAYER
    assert (parts["gradients"] >= LAYER, parts["activations"] < LAYER) == (True, True)
    assert again == first


@pytest.mark.ranks(dp=2)
def test_the_limit_is_held_against_the_peak(mesh):
    peak = usage_of(mesh, [8], backend="eager").compiled.peak_bytes
    assert usage_of(mesh, [8], backend="eager", max_memory=peak)
    with pytest.raises(ParityError, match="oversized in the compiled stage") as raised:
        usage_of(mesh, [8], backend="eager", max_memory=f"{peak - 1} B")
    assert raised.value.verdict.usage.compiled.peak_bytes == peak


@pytest.mark.ranks(dp=2)
def test_a_call_that_the_profiler_loses_is_no_alarm_and_proves_no_limit(mesh, rank, monkeypatch):
    in_order, recordings = memory_events._in_order, itertools.count(1)
    # Each check here records two calls in each of two stages. One rank loses the larger call.
    monkeypatch.setattr(
        memory_events, "_in_order", lambda nodes: in_order([] if rank and next(recordings) % 2 == 0 else nodes)
    )
    assert usage_of(mesh).compiled.saved_bytes == usage_of(mesh, rows=(ROWS // 2, ROWS // 2)).compiled.saved_bytes
    with pytest.raises(UsageError, match="a rank has no figures for one call"):
        usage_of(mesh, max_memory="80GiB")


@pytest.mark.ranks(dp=2)
def test_measuring_changes_no_graph_and_gives_way_to_a_profiler(mesh):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    assert usage_of(mesh, [8], backend=backend)
    measured = graphs[:]
    with torch.profiler.profile():
        assert usage_of(mesh, [8], backend=backend) is None
        with pytest.raises(UsageError, match="while torch's profiler runs"):
            usage_of(mesh, [8], max_memory="1GB")
    assert graphs == 2 * measured


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=periodic)])
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("traffic", ["forward has 2 all_gather on tp of 512.0 KiB", "wasteful.py:23: hidden = hidden.redistribute"]),
        ("memory", ["blocks.0 keeps", "wasteful.py:26: def forward"]),
    ],
)
def test_an_excess_is_named_and_stays_a_pass(command, tmp_path, backend, mistake, words):
    status, text = command(mistake, "check", *WASTEFUL, "--backend", backend, "--json", tmp_path / "out.json")
    assert (status, mistake in json.loads((tmp_path / "out.json").read_text())["usage"]["excess"]) == (0, True), text
    assert [each for each in words if each not in text] == [], text


def test_oversized_says_what_the_peak_holds(command):
    status, text = command("none", "check", *WASTEFUL, "--backend=aot_eager", "--max-memory", "100 kib")
    assert (status, "above the limit of 100.0 KiB" in text, "gathered weights 0 B" in text) == (1, True, True), text
    assert "excess" not in text


def test_a_sweep_keeps_the_usage_and_a_report_fails_on_growth(command, tmp_path):
    for mistake in ("none", "memory"):
        assert command(mistake, "sweep", *WASTEFUL, "--backend=aot_eager", "--results", tmp_path / mistake)[0] == 0
    done = rankwise("report", tmp_path / "memory", "--against", tmp_path / "none")
    assert (done.returncode, "compiled bytes saved for backward from 32." in done.stdout) == (1, True), done.stdout
    assert rankwise("report", tmp_path / "none", "--against", tmp_path / "memory").returncode == 0


def test_a_tests_result_keeps_the_usage_of_each_check(pytester):
    pytester.makepyfile("""
        import pytest, torch
        from rankwise import assert_parity

        @pytest.mark.ranks(1)
        def test_two():
            for width in (4, 8):
                assert_parity(lambda: torch.nn.Linear(width, 2), lambda: [torch.ones(3, width)], backend="eager")
    """)
    pytester.runpytest_subprocess("--ranks-results=results.jsonl").assert_outcomes(passed=1)
    (result,) = read_results(pytester.path / "results.jsonl")
    found = [(each["backend"], each["mesh"], each["compiled"]["peak_parts"]["weights"]) for each in result.usage]
    assert found == [("eager", "dp=1", 40), ("eager", "dp=1", 72)]


@pytest.mark.ranks(dp=2)
def test_ddp_sends_sparse_gradients_and_its_new_buckets_are_not_saved_activations(mesh):
    def build():
        return nn.Sequential(nn.Embedding(16, WIDTH, sparse=True), Stack())

    recipe = {
        "parallelize": lambda model, mesh: nn.parallel.DistributedDataParallel(model),
        "backend": "eager",
        "ac": "none",
    }
    usage = assert_parity(
        build, lambda: [torch.randint(16, (2,)) for _ in range(3)], mesh=mesh, **recipe
    ).usage.parallel
    assert usage.saved_bytes == 3 * LAYERS * 2 * 4 * WIDTH
    assert sent(usage) == {("dp", "backward", "all_reduce"): (2, WEIGHTS + 2 * (8 + 4 * WIDTH))}


@pytest.mark.ranks(1)
def test_an_excess_in_a_smaller_call_counts(mesh):
    class Wasteful(nn.Linear):
        def forward(self, x):
            for _ in range(4 if torch.compiler.is_compiling() and len(x) < ROWS else 0):
                x = x + 0 * x.sin().sin()
            return super().forward(x.sin())

    def inputs():
        return [torch.randn(rows, WIDTH, requires_grad=True) for rows in (ROWS, ROWS // 16)]

    usage = assert_parity(lambda: Wasteful(WIDTH, WIDTH), inputs, mesh=mesh, ac="none", backend="aot_eager").usage
    assert (usage.excess, usage.compiled.saved_bytes) == (("memory",), usage.parallel.saved_bytes)
