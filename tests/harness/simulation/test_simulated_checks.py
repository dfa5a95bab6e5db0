"""`--simulate`: it agrees with real ranks, finds what only scale shows, and refuses what it cannot know."""

import functools
import json
from pathlib import Path

import pytest

from commands import ROOT
from matrix import DEFAULT, PARALLELISM, Cell, recipe_of
from matrix_rows import check_row
from rankwise.records.mesh import MeshShape
from rankwise.records.recipe import Recipe
from rankwise.records.results import read_results
from rankwise.runner.runner import CaseRunner
from rankwise.runner.source import CaseSource

periodic = pytest.mark.periodic
AT_SCALE = [Path(__file__).with_name("at_scale.py"), "--simulate", "--backend=eager"]
UNEVEN = [ROOT / "examples" / "uneven_sequence.py", "--simulate", "--dynamic=off", "--backend=aot_eager"]
UNDER_INDUCTOR = Cell("mlp", "fsdp_tp", "full", "block", "inductor", "auto", "float32")


@pytest.mark.parametrize(
    "cell",
    [pytest.param(cell, marks=() if cell in DEFAULT[:2] else periodic) for cell in [*DEFAULT, UNDER_INDUCTOR]],
    ids="-".join,
)
def test_a_simulation_agrees_with_real_ranks(gloo_pool, cell):
    runner = CaseRunner(gloo_pool, 600, lambda text: None, lambda text: None)
    options = recipe_of(cell) | {"mesh": MeshShape.of(PARALLELISM[cell.parallelism][0])}
    real, simulated = (
        runner.call(CaseSource("builtin:mlp"), Recipe.of(**options, simulate=each), functools.partial(check_row, cell))
        for each in (False, True)
    )
    assert (real.verdict, real.simulated, simulated.verdict) == ("pass", None, "pass"), str(simulated)
    for name in ("graphs", "graph_breaks", "dynamic_shapes", "tp_parameters", "recomputed"):
        assert getattr(simulated.proof, name) == getattr(real.proof, name), name
    for stage in ("parallel", "compiled"):
        own, theirs = getattr(simulated.usage, stage), getattr(real.usage, stage)
        assert own.collectives == theirs.collectives, stage
        assert own.peak_bytes == pytest.approx(theirs.peak_bytes, rel=0.05), stage


def test_ranks_that_reuse_a_stale_graph_are_a_hang(command, monkeypatch, tmp_path):
    monkeypatch.setenv("SIZE", "small")
    status, text = command("", "check", *UNEVEN, "--mesh=dp=64,tp=8", "--json", tmp_path / "out.json")
    found = json.loads((tmp_path / "out.json").read_text())
    assert (status, found["verdict"], found["stage"], found["call"]) == (1, "hang", "compiled", 2), text
    assert (found["ranks"], found["simulated"]) == ([*range(8)], [*range(8), 504])
    assert "no values were compared" in text.splitlines()[0]
    assert "rank 7 compiled anew, while ranks 0-6 reused a graph; failed guard: " in text
    assert "a dimension of 59 is sharded on tp into 8 on ranks 0-6, and 3 on rank 7" in text
    assert "looks like a known bug (torch >=2.11): No guard checks a DTensor's global size" in text
    assert text.splitlines()[-1].endswith("uneven_sequence.py --mesh dp=2,tp=2 --dynamic off --backend aot_eager")


@periodic
def test_padding_mends_that(command, monkeypatch):
    monkeypatch.setenv("PAD", "1")
    status, text = command("", "check", *UNEVEN, "--mesh=dp=64,tp=8")
    assert (status, "simulated on 9 of 512 ranks" in text) == (0, True), text


@periodic
def test_explain_says_what_a_hang_needs(command, monkeypatch):
    monkeypatch.setenv("SIZE", "small")
    status, text = command("", "explain", *UNEVEN, "--mesh=dp=64,tp=8")
    assert (status, "needs: tensor parallelism" in text, "--mesh tp=8 " in text) == (1, True, True), text


@periodic
def test_inductor_moves_a_collective_on_a_rank_with_an_empty_shard(command):
    status, text = command("empty-shard", "check", *AT_SCALE[:2], "--mesh=tp=2", "--ac=none")
    assert (status, text.startswith("hang in the compiled stage (inductor)")) == (1, True), text
    assert "a rank whose shard is empty runs a collective of backward during forward" in text


def test_a_model_larger_than_the_machine_is_oversized(command, tmp_path):
    flags = ["--mesh=dp=131072", "--max-memory=80GiB", "--json", tmp_path / "out.json"]
    status, text = command("huge", "check", *AT_SCALE, *flags)
    usage = json.loads((tmp_path / "out.json").read_text())["usage"]["compiled"]
    assert (status, text.startswith("oversized")) == (1, True), text
    (reduced,) = (each["bytes"] for each in usage["collectives"] if each["op"] == "reduce_scatter")
    assert reduced == 2 * 4 * (2**34 + 2**17)


@pytest.mark.parametrize(
    ("mistake", "status", "words"),
    [
        ("routed", 2, "nonzero(), whose size depends on values, at "),
        ("last-rank", 1, "rank 0 issued none; rank 63 issued all_reduce of 1 × Float"),
        ("dtypes", 1, "error in the reference stage"),
        pytest.param("numpy", 2, "a simulated rank has really filled", marks=periodic),
    ],
)
def test_what_must_not_pass(command, mistake, status, words):
    found, text = command(mistake, "check", *AT_SCALE, "--mesh=dp=64", "--ac=none")
    assert (found, words in text) == (status, True), text


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--simulate --mesh=dp=16385,tp=8", "is 131080, above the limit of 64 real ranks, and of 131072 simulated"),
        ("--mesh=dp=64,tp=8", "is 512, above the limit of 64 real ranks; add --simulate"),
        ("--simulate", "--simulate needs the job's mesh"),
        ("--simulate --mesh=dp=8 --reference=joined", "compares no values"),
        ("--shapes=1x8", "--shapes applies only to hf: models"),
        ("--shapes=8192", "--shapes takes a batch size and a length for each call"),
    ],
)
def test_refusals(command, flags, words):
    status, text = command("", "check", "builtin:mlp", *flags.split())
    assert (status, words in text) == (2, True), text


@periodic
def test_a_sweep_keeps_a_simulated_cells_usage(command, tiny_llama, tmp_path):
    flags = ["--simulate", "--mesh=dp=256", "--shapes=2x512", "--backend=eager", "--compile-scope=inner"]
    results = tmp_path / "results" / "out.jsonl"
    results.parent.mkdir()
    for _ in range(2):
        status, text = command("", "sweep", tiny_llama, *flags, "--results", results, "--resume")
    (result,) = read_results(results)
    assert (status, "(earlier result)" in text, result.backend) == (0, True, "simulated"), text
    assert result.test.endswith("dp=256-compile_scope=inner-simulate=True-shapes=2x512")
    assert result.usage[0]["compiled"]["saved_bytes"] > 4 * 2 * 512 * 32
