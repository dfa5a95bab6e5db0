import json
import re
import shlex
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from commands import CASES, EXPECTED, ROOT, assert_refused, rankwise, with_json
from rankwise.cli.main import app
from rankwise.internals.startup import warm_up
from rankwise.records.known_bugs import known_bugs
from test_placement import two_nodes

on_2_13 = pytest.mark.skipif(not version("torch").startswith("2.13."), reason="the cases show bugs of torch 2.13")
GOOD = "import torch\ndef build(): return torch.nn.Linear(4, 4)\ndef inputs(): return [torch.randn(3, 4)]\n"


@pytest.fixture
def check(tmp_path):
    """`rankwise check` in this process, which spares each test the import of torch."""
    warm_up("compile")

    def run(*arguments):
        file = tmp_path / "verdict.json"
        done = CliRunner().invoke(app, ["check", *map(str, arguments), "--json", str(file)], catch_exceptions=False)
        verdict = json.loads(file.read_text())
        assert done.exit_code == (verdict["verdict"] != "pass")
        return verdict, done.stdout

    return run


@on_2_13
@pytest.mark.parametrize("name", EXPECTED)
def test_each_case_gets_its_verdict(check, name):
    expected = EXPECTED[name]
    verdict, text = check(CASES / f"{name}.py", *shlex.split(expected["flags"]), "--ranks-backend=gloo")
    assert (verdict["schema"], verdict["verdict"], verdict["stage"]) == (1, expected["verdict"], expected.get("stage"))
    words = {
        "tp_unties_weights": "tie between",
        "unused_head": "None in eager",
        "tp_mlp_flat": "dynamic shapes: proven",
    }
    assert words.get(name, "next: rankwise") in text


@on_2_13
def test_a_known_bug_is_named_and_is_still_a_fault(check, tmp_path):
    case = tmp_path / "case.py"
    layers = "torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(), torch.nn.Linear(16, 4))"
    case.write_text(GOOD.replace("torch.nn.Linear(4, 4)", layers))
    verdict, text = check(case, "--mesh=dp=1", "--backend=eager")
    assert verdict["verdict"] == "mismatch"
    assert re.findall("looks like a known bug .*?: (.*)", text) == [known_bugs()["eager-backend-redraws-dropout"].title]


@pytest.mark.parametrize(("trouble", "kind"), [("os.abort()", "crash"), ("time.sleep(600)", "hang")])
def test_a_crash_or_a_hang_is_a_verdict_with_its_stage(check, tmp_path, trouble, kind):
    case = tmp_path / "case.py"
    hook = f"import os, time\ndef parallelize(model, mesh):\n    if mesh.get_rank(): {trouble}\n    return model\n"
    case.write_text(GOOD + hook)
    verdict, text = check(case, "--mesh", "DP=2", "--backend", "eager", "--timeout", 8 if kind == "hang" else 100)
    assert (verdict["verdict"], verdict["stage"]) == (kind, "parallel")
    assert {"crash": "rank 1 died of SIGABRT", "hang": "rank 1 never arrived"}[kind] in text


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
        (GOOD, "--mesh dp=2,pp=2", "unknown mesh axis 'pp'"),
        (GOOD, "--mesh dp=4096", "above the limit of 64"),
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
    from rankwise.cli.main import main

    warm_up("compile")
    if source:
        (tmp_path / "case.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["rankwise", "check", "case.py", *flags.split()])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(SystemExit) as stop:
        main()
    (line,) = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("...")]
    assert stop.value.code == 2
    assert complaint in line


def test_nccl_without_gpus_is_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert_refused(rankwise("check", "mlp", "--ranks-backend", "nccl"), "no GPU visible")


def test_under_torchrun_on_nodes_that_share_no_disk(tmp_path, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    first, second = two_nodes("rankwise", "check", "mlp", "--backend=eager", "--calls=1", "--steps=1", disks=tmp_path)
    assert list(tmp_path.glob("*/scratch/rankwise-*")) == []
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), first.stderr
    assert first.stdout.count("pass on torch") == 1


@pytest.fixture
def tiny_llama(tmp_path):
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 64, "hidden_size": 32}
    config |= {"intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return f"hf:{tmp_path}"


def test_a_hugging_face_model_is_reported_as_it_is(tmp_path, tiny_llama):
    done, verdict = with_json(tmp_path, "check", tiny_llama, "--layers", 1, "--mesh", "tp=2", "--backend", "eager")
    assert (verdict["verdict"], verdict["stage"]) == ("mismatch", "parallel")
    assert "the tie between model.embed_tokens.weight and lm_head.weight was broken" in done.stdout


def test_the_llama_example_passes(tmp_path):
    flags = ["--mesh", "tp=2", "--compile-scope", "inner", "--dynamic", "off", "--backend", "aot_eager", "--calls", 1]
    assert with_json(tmp_path, "check", ROOT / "examples" / "llama_repaired.py", *flags)[1]["verdict"] == "pass"
