import json
import re
import shlex
import textwrap

import pytest
from typer.testing import CliRunner

from case_files import CASES, ERRORS, EXPECTED, GOOD
from commands import ROOT, assert_refused, rankwise, two_nodes, with_json
from marks import on_2_13
from rankwise.cli.main import app, main
from rankwise.cli.session import open_runner
from rankwise.parity.wording import Message, Note
from rankwise.records.findings import Reason
from rankwise.records.known_bugs import known_bugs
from rankwise.records.recipe import Recipe
from rankwise.runner.source import CaseSource
from wording import says

pytestmark = pytest.mark.usefixtures("reused_parents")
# What else a case's verdict must hold.
SIGNS = {
    "tp_unties_weights": lambda v: says(v, Message.BROKEN_TIE),
    "unused_head": lambda v: v["findings"][0]["reason"] == Reason.UNEXPECTED_ZERO_GRADIENT,
    "tp_mlp_flat": lambda v: v["proof"]["dynamic_shapes"] == "proven",
    "own_fully_shard": lambda v: v["proof"]["by_case"] == ["sharded", "compiled"] and says(v, Note.DONE_BY_CASE),
    "own_gradient_reduction": lambda v: says(v, Note.REDUCED_BY_CASE),
    "own_compile_backend": lambda v: v["proof"]["backends"] == ["careless_backend"],
    "sharded_inputs_only": lambda v: v["proof"]["tp_inputs"] and not v["proof"]["tp_parameters"],
    "replicas_seeded_by_rank": lambda v: v["findings"][0]["reason"] == Reason.REPLICAS_DIFFER,
    "positions_cast_to_bfloat16": lambda v: says(v, Message.HARMFUL_CASTS),
    "reentrant_after_frozen_embedding": lambda v: "None of the inputs have requires_grad" in " ".join(v["warnings"]),
    "stale_float_in_cached_graph": lambda v: "later call" in [pattern["kind"] for pattern in v["patterns"]],
    "healthy_token_mean_per_rank": lambda v: says(v, Note.JOINED),
}
SLOW = {
    "scaled_add_after_matmul",
    "wrong_decomposition",
    "sharded_embedding_into_block",
    "stale_float_in_cached_graph",
    "healthy_stale_float_in_cached_graph",
    "tp_mlp_flat",
    "tp_mlp_dynamic",
    "plain_dropout",
    "recomputed_dropout",
    "sequence_parallel_odd_length",
}
KNOWN = {
    "tp_mlp_dynamic": "tp-symbolic-sequence",
    "sequence_parallel_odd_length": "tp-symbolic-sequence",
    "suppressed_errors": "tp-symbolic-sequence",
    "tp_dropout_checkpointed": "checkpointed-randomness",
    "sharded_embedding_into_block": "pending-collective-input",
    "tp_unties_weights": "untied-by-tensor-parallelism",
}


def known_bugs_in(text):
    titles = {bug.title: name for name, bug in known_bugs().items()}
    return [titles[title] for title in re.findall(r"looks like a known bug .*?: (.*?\.)(?: http\S+)?\n", text)]


@pytest.fixture
def check(tmp_path):
    """`rankwise check` in this process, which spares each test the import of torch."""

    def run(*arguments):
        file = tmp_path / "verdict.json"
        done = CliRunner().invoke(app, ["check", *map(str, arguments), "--json", str(file)], catch_exceptions=False)
        verdict = json.loads(file.read_text())
        assert done.exit_code == (verdict["verdict"] != "pass")
        return verdict, done.stdout

    return run


def run_main(monkeypatch, capsys, folder, flags):
    """The exit status of `rankwise check case.py`, and its complaints."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr("sys.argv", ["rankwise", "check", "case.py", *flags.split()])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code, [line for line in capsys.readouterr().err.splitlines() if not line.startswith("...")]


@on_2_13
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.periodic] if name in SLOW else []) for name in EXPECTED]
)
def test_each_case_gets_its_verdict(check, name):
    expected = EXPECTED[name]
    verdict, text = check(CASES / f"{name}.py", *shlex.split(expected["flags"]), "--ranks-backend=gloo")
    assert (verdict["schema"], verdict["verdict"], verdict["stage"]) == (1, expected["verdict"], expected.get("stage"))
    if verdict["verdict"] == "error":
        assert ERRORS[name] in text
    elif name in SIGNS:
        assert SIGNS[name](verdict), text
    assert known_bugs_in(text) == ([KNOWN[name]] if name in KNOWN else [])


@on_2_13
def test_a_known_bug_is_named_and_is_still_a_fault(check, tmp_path):
    case = tmp_path / "case.py"
    layers = "torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(), torch.nn.Linear(16, 4))"
    case.write_text(GOOD.replace("torch.nn.Linear(4, 4)", layers))
    verdict, text = check(case, "--mesh=dp=1", "--backend=eager")
    assert verdict["verdict"] == "mismatch"
    assert known_bugs_in(text) == ["eager-backend-redraws-dropout"]


LOOKALIKES = {
    "--mesh=dp=1 --compile-scope=inner": """
        def build(): return torch.nn.Sequential(torch.nn.Linear(4, 4), Late(), torch.nn.Dropout())
        class Late(torch.nn.Module):
            def forward(self, x):
                return x.detach() + 1.5 * (x - x.detach()) if torch.compiler.is_compiling() else x
    """,
    "--mesh=tp=2 --dynamic=on --ac=none": """
        from torch.distributed.tensor import Replicate, parallel
        TP_PLAN = {"0": parallel.ColwiseParallel(output_layouts=Replicate())}
        def build(): return torch.nn.Sequential(torch.nn.Linear(4, 4))
        def forever(graph, inputs): return forever(graph, inputs)
        def parallelize(model, mesh): return torch.compile(model, backend=forever)
    """,
}


@pytest.mark.parametrize(("flags", "kind"), list(zip(LOOKALIKES, ["mismatch", "error"], strict=True)))
def test_a_new_fault_that_looks_like_a_known_bug_is_not_named_so(check, tmp_path, flags, kind):
    (tmp_path / "case.py").write_text(GOOD + textwrap.dedent(LOOKALIKES[flags]))
    verdict, text = check(tmp_path / "case.py", *flags.split(), "--backend=eager")
    assert (verdict["verdict"], verdict["stage"], known_bugs_in(text)) == (kind, "compiled", [])
    if kind == "error":
        assert verdict["message"].startswith("RecursionError")
    else:
        assert verdict["findings"][0]["factor"] == pytest.approx(1.5, rel=1e-4)


def test_a_hang_names_the_collective_at_which_the_ranks_part(check, tmp_path):
    source = """
        def parallelize(model, mesh):
            torch.distributed.all_reduce(torch.ones(2))
            if mesh.get_rank():
                torch.distributed.all_reduce(torch.ones(2))
            else:
                torch.distributed.barrier(async_op=True)
            return model
    """
    (tmp_path / "case.py").write_text(GOOD + textwrap.dedent(source))
    verdict, _ = check(tmp_path / "case.py", "--mesh=dp=2", "--backend=eager", "--timeout=4")
    assert "rank 0 is in barrier (#" in verdict["message"] and "on the checker's group" in verdict["message"]
    assert (
        "part at collective #2 on the default group: rank 0 issued barrier; rank 1 issued all_reduce"
        in verdict["message"]
    )


@pytest.mark.parametrize(
    ("name", "mesh"),
    [("own_fully_shard", "dp=2"), ("sharded_inputs_only", "dp=2,tp=2"), ("loss_parallel_soft_labels", "dp=2,tp=2")],
)
def test_the_default_mesh_has_tp_only_if_the_case_uses_it(name, mesh):
    with open_runner("gloo", False, 100) as runner:
        assert str(runner.resolve_recipe(CaseSource(str(CASES / f"{name}.py")), Recipe()).mesh) == mesh


@pytest.mark.parametrize(
    "victim", ["judge.compare.measure", "parity.evidence.compilation.leaves", "capture.live.shards_of"]
)
def test_a_bug_in_rankwise_is_not_the_models(tmp_path, monkeypatch, capsys, victim):
    module, _, name = victim.rpartition(".")
    sabotage = f"import rankwise.{module} as part\npart.{name} = None\n"
    (tmp_path / "case.py").write_text(GOOD + sabotage)
    status, lines = run_main(monkeypatch, capsys, tmp_path, "--mesh=dp=1 --backend=eager")
    assert status == 2
    assert lines[0].startswith("rankwise: internal error in rankwise, not a fault of the model: TypeError")


@pytest.mark.parametrize(("trouble", "kind"), [("os.abort()", "crash"), ("time.sleep(600)", "hang")])
def test_a_crash_or_a_hang_is_a_verdict_with_its_stage(check, tmp_path, trouble, kind):
    case = tmp_path / "case.py"
    hook = f"import os, time\ndef parallelize(model, mesh):\n    if mesh.get_rank(): {trouble}\n    return model\n"
    case.write_text(GOOD + hook)
    verdict, _ = check(case, "--mesh", "DP=2", "--backend", "eager", "--timeout", 8 if kind == "hang" else 100)
    assert (verdict["verdict"], verdict["stage"]) == (kind, "parallel")
    assert (verdict["ranks"], verdict["first_rank"]) == {"crash": ([1], 1), "hang": ([0, 1], None)}[kind]
    assert "in parallelize" in verdict["detail"]


def test_steps_draw_a_plot_from_a_file_saved_on_windows(check, tmp_path):
    case = tmp_path / "my model.py"
    case.write_bytes(b"\xef\xbb\xbf" + GOOD.replace("\n", "\r\n").encode())
    verdict, _ = check(case, "--backend", "eager", "--steps", 3, "--plot", tmp_path / "plot.png")
    assert (verdict["verdict"], verdict["recipe"]["mesh"], len(verdict["steps"])) == ("pass", "dp=2", 9)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("source", "flags", "complaint"),
    [
        (None, "", "cannot read case.py: No such file"),
        ("x = 1\ndef build(:\n", "", "case.py, line 2: syntax error"),
        ("import nowhere\n", "", "line 1: ModuleNotFoundError"),
        ("def inputs(): return [1]\n", "", "defines no build()"),
        (GOOD + "def inputs(): return []\n", "--mesh dp=1 --backend eager", "inputs() is empty"),
        (GOOD + "TP_PLAN = {'up': None}\n", "", "'up' matches no module"),
        (GOOD, "--mesh tp=2 --backend eager", "neither TP_PLAN nor parallelize"),
        (GOOD, "--backend inducter", "unknown backend 'inducter'"),
        (GOOD, "--mesh dp=two", "bad mesh"),
        (GOOD, "--mesh dp=2,pp=2", "a recipe cannot use the mesh axis 'pp'"),
        (GOOD, "--mesh dp=4096", "above the limit of 64"),
        (GOOD, "--mesh dp=1 --backend eager --ignore nothing", "'nothing' matches no tensor"),
        (GOOD, "--reference joined --eval", "eval makes none"),
        (GOOD, "--ac half", "ac must be one of"),
        (GOOD, "--plot x.png", "--plot needs --steps"),
        (GOOD, "--json case.py", "it is the input"),
        (GOOD, "--device xla --mesh dp=2", "XLA cannot run --mesh dp=2"),
        (GOOD, "--backend openxla --ac full", "XLA cannot run --ac full"),
        (GOOD, "--backend openxla", "torch_xla is not installed"),
    ],
    ids=lambda value: "" if "\n" in str(value) else None,
)
def test_a_wrong_call_gets_one_line(tmp_path, monkeypatch, capsys, source, flags, complaint):
    if source:
        (tmp_path / "case.py").write_text(source)
    status, (line,) = run_main(monkeypatch, capsys, tmp_path, flags)
    assert status == 2
    assert complaint in line


def test_nccl_without_gpus_is_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert_refused(rankwise("check", "mlp", "--ranks-backend", "nccl"), "no GPU visible")


@pytest.mark.periodic
def test_under_torchrun_on_nodes_that_share_no_disk(tmp_path, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    first, second = two_nodes("rankwise", "check", "mlp", "--backend=eager", "--calls=1", "--steps=1", disks=tmp_path)
    assert list(tmp_path.glob("*/scratch/rankwise-*")) == []
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), first.stderr
    assert first.stdout.count("pass on torch") == 1


@pytest.mark.periodic
def test_a_hugging_face_model_keeps_its_tie_and_is_reported_as_it_is(tmp_path, tiny_llama):
    command = ["check", tiny_llama, "--layers", 1, "--mesh", "tp=2", "--backend", "eager"]
    _, verdict = with_json(tmp_path, *command)
    assert (verdict["verdict"], verdict["stage"]) == ("uncompiled", "compiled")
    assert "Unsafe side effect" in verdict["message"]
    _, verdict = with_json(tmp_path, *command, "--compile-scope", "inner", "--dynamic", "off")
    assert verdict["verdict"] == "pass"


@pytest.mark.periodic
def test_the_llama_example_passes(tmp_path):
    flags = ["--mesh", "tp=2", "--compile-scope", "inner", "--dynamic", "off", "--backend", "aot_eager", "--calls", 1]
    assert with_json(tmp_path, "check", ROOT / "examples" / "llama_repaired.py", *flags)[1]["verdict"] == "pass"
