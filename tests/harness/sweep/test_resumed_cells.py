"""`ops --resume` and `sweep --resume` keep no result whose code has changed."""

from pathlib import Path

import pytest

from rankwise.records.results import read_results

HAND_REDUCED = str(Path(__file__).parents[1] / "check" / "hand_reduced.py")
periodic = pytest.mark.periodic


USES_HELPERS = """
import torch, early

class Net(torch.nn.Linear):
    def forward(self, x):
        import late
        return super().forward(x) * early.SCALE * late.SCALE

build = lambda: Net(2, 2, bias=False)
inputs = lambda: [torch.randn(2, 2)]
"""


@pytest.mark.parametrize(
    "arguments",
    ["ops case.py --samples=1", "sweep case.py --backend=eager --mesh=dp=1 --ac=none"],
    ids=["ops", "sweep"],
)
def test_a_resume_runs_a_cell_again_when_a_file_that_it_imported_has_changed(command, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    for name, text in {"case": USES_HELPERS, "early": "SCALE = 2", "late": "SCALE = 2", "unused": ""}.items():
        (tmp_path / f"{name}.py").write_text(text)

    def runs_after_changing(name):
        with (tmp_path / f"{name}.py").open("a") as file:
            file.write("\n# changed")
        status, text = command("none", *arguments.split(), "--results=out", "--resume")
        assert status == 0, text
        return len(read_results(tmp_path / "out"))

    assert [runs_after_changing(name) for name in ("unused", "unused", "early", "late", "unused")] == [1, 1, 2, 3, 3]


@periodic
def test_a_cell_that_crashed_runs_again_when_the_file_that_it_crashed_on_has_changed(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"case": USES_HELPERS, "early": "SCALE = 2", "late": "import os; os.abort()"}.items():
        (tmp_path / f"{name}.py").write_text(text)
    sweep = ["sweep", "case.py", "--backend=eager", "--mesh=dp=1", "--ac=none", "--results=out", "--resume"]
    assert command("none", *sweep)[0] == 1
    assert "(earlier result)" in command("none", *sweep)[1]
    (tmp_path / "late.py").write_text("SCALE = 2")
    assert command("none", *sweep)[0] == 0


@periodic
def test_inductors_kernels_are_no_files_of_the_users(command, tmp_path):
    (tmp_path / "case.py").write_text(Path(HAND_REDUCED).read_text() + "\ndel parallelize")
    command("none", "sweep", tmp_path / "case.py", "--mesh=dp=1", "--dynamic=on", "--results", tmp_path / "out")
    (result,) = read_results(tmp_path / "out")
    assert (result.outcome, result.details["imports"]) == ("passed", {}), result.message
