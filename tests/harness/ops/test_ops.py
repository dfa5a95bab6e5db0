"""`rankwise ops` on a user's own operator, with a right rule and wrong ones."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from case_files import CASES
from commands import assert_refused, rankwise, with_json
from marks import on_2_13
from rankwise.records.findings import TensorKind

CASE = str(Path(__file__).with_name("own_rule.py"))
periodic = pytest.mark.periodic


def own_operator(folder, monkeypatch, rule, *flags):
    monkeypatch.setenv("RULE", rule)
    done, result = with_json(folder, "ops", CASE, *flags)
    return done, result["operators"][CASE]


def fails(script):
    return subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)


@periodic
@pytest.mark.parametrize("flags", ["", "--mesh=dp=2,tp=2", "--backend=aot_eager --dynamic=on --samples=6"])
def test_a_right_rule_passes(tmp_path, monkeypatch, flags):
    done, found = own_operator(tmp_path, monkeypatch, "right", *flags.split())
    assert (done.returncode, found["outcomes"], found["notes"]) == (0, {"pass": found["trials"]}, []), done.stdout
    assert found["trials"] >= 6


@periodic
@pytest.mark.parametrize(
    ("rule", "signed"),
    [
        ("shards its dim", "wrong output from own.running_total with even shards"),
        ("key lacks dim", "after another call"),
    ],
)
def test_a_wrong_rule_gets_a_script_that_fails_until_it_is_mended(tmp_path, monkeypatch, rule, signed):
    done, found = own_operator(tmp_path, monkeypatch, rule, "--scripts", tmp_path / "scripts")
    assert (done.returncode, found["verdict"]) == (1, "mismatch"), done.stdout
    fault = next(fault for fault in found["faults"] if fault["signature"].endswith(signed))
    assert (fault["stage"], fault["findings"][0]["kind"]) == ("parallel", TensorKind.OUTPUT)
    script = next(file for file in (tmp_path / "scripts").iterdir() if file.read_text() == fault["script"])
    assert "Tensor-likes are not close" in fails(script).stderr
    monkeypatch.setenv("RULE", "right")
    assert fails(script).returncode == 0


@periodic
@pytest.mark.parametrize(("rule", "verdict"), [("raises", "error"), ("crashes", "crash"), ("hangs", "hang")])
def test_a_rank_that_is_lost_costs_one_trial(tmp_path, monkeypatch, descendants, rule, verdict):
    _, healthy = own_operator(tmp_path, monkeypatch, "right", "--samples=2")
    done, found = own_operator(tmp_path, monkeypatch, rule, "--samples=2", "--timeout=8")
    assert (found["verdict"], found["trials"]) == (verdict, healthy["trials"]), done.stdout
    assert found["outcomes"]["pass"] >= healthy["trials"] / 2
    assert descendants.left_after(2) == []


@periodic
def test_a_trial_that_is_only_slow_gets_a_second_try_and_costs_no_other_trial(tmp_path, monkeypatch):
    _, quick = own_operator(tmp_path, monkeypatch, "right", "--samples=1")
    done, found = own_operator(tmp_path, monkeypatch, "slow", "--samples=1", "--timeout=5")
    assert (done.returncode, found["outcomes"], found["notes"]) == (0, quick["outcomes"], []), done.stdout


@periodic
def test_a_fault_of_the_compiler_is_blamed_on_that_stage(tmp_path):
    case = str(CASES / "wrong_decomposition.py")
    _, result = with_json(tmp_path, "ops", case, "--backend=inductor", "--samples=2")
    assert ("mismatch", "compiled") in [(f["verdict"], f["stage"]) for f in result["operators"][case]["faults"]]


@periodic
def test_random_values_ties_and_memory_raise_no_alarm(tmp_path):
    names = ["nn.functional.dropout", "empty_like", "mode", "median", "randn_like"]
    done, result = with_json(tmp_path, "ops", *names, "--samples=8")
    assert "mismatch" not in {found["verdict"] for found in result["operators"].values()}, done.stdout
    assert "random or undefined" in result["operators"]["empty_like"]["notes"][0]


@on_2_13
@periodic
def test_results_are_resumed_reported_and_verified(tmp_path):
    results, arguments = tmp_path / "results.jsonl", ["ops", "cumsum", "sin"]
    assert rankwise(*arguments, "--results", results).returncode == 1
    first = results.read_text()
    resumed = rankwise(*arguments, "--results", results, "--resume")
    assert (resumed.returncode, "operator 1 of" in resumed.stderr, results.read_text()) == (1, False, first)
    assert "cumsum::uncompiled-tp=2" in rankwise("report", results).stdout
    assert rankwise("report", results, "--against", results).returncode == 0

    (tmp_path / "fix.patch").write_text(Path(CASE).with_name("cumsum.patch").read_text())
    done = rankwise("verify-fix", "--patch=fix.patch", "--json=fix.json", "--", "rankwise", *arguments, cwd=tmp_path)
    assert json.loads((tmp_path / "fix.json").read_text())["fixed"] == ["cumsum::uncompiled-tp=2"], done.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--dynamic=on"], "needs a --backend"),
        (["--mesh=tp=1"], "at least two ranks"),
        (["missing.py"], "cannot read missing.py"),
        pytest.param(["mse_loss"], "try nn.functional.mse_loss", marks=periodic),
    ],
)
def test_bad_input_is_refused(arguments, words):
    assert_refused(rankwise("ops", *arguments), words)
