from rankwise.records.results import Result
from rankwise.runner.source import CaseSource
from rankwise.runner.sweep import Cell, Timing, still_holds


def test_an_earlier_pass_holds_only_for_the_same_file_and_the_same_timing(tmp_path):
    (tmp_path / "fine.py").write_text("import torch")
    cell = Cell(CaseSource(str(tmp_path / "fine.py")), ())

    def holds(wanted=None, **details):
        return still_holds(Result("cell", "passed", "2.13.0", "run", details=details), cell, wanted)

    timed = {"speedup": 1.0, "repeat": 3, "iterations_per_run": 10}
    same = {"case_sha256": cell.source.digest(), "imports": {}}
    assert holds(Timing(3, 10), timing=timed, **same)
    assert not holds(case_sha256="0" * 64, imports={})
    assert not holds(Timing(3, 10), **same)
    assert not holds(Timing(5, 10), timing=timed, **same)
    # Earlier releases did not store what a case file imports. A built-in case imports nothing of the user's.
    assert not holds(case_sha256=cell.source.digest())
    cell = Cell(CaseSource("builtin:mlp"), ())
    assert holds(Timing(3, 10), timing={"speedup": 1.0})


def test_an_earlier_result_of_a_hugging_face_folder_holds_until_a_file_in_it_changes(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    source = CaseSource(f"hf:{tmp_path}")
    details = {"case_sha256": source.digest(), "imports": {}}
    assert source.is_unchanged_since(details)
    (tmp_path / "config.json").write_text("{}")
    assert not source.is_unchanged_since(details)
