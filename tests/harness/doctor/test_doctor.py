import pytest

from commands import rankwise


def failures():
    done = rankwise("doctor", "--ranks-backend=gloo")
    lines = [line for line in done.stdout.splitlines() if line.startswith("FAIL")]
    assert done.returncode == (2 if lines else 0), done.stderr
    assert done.stdout.count("fix: ") == len(lines)
    return lines


def test_a_healthy_machine():
    assert failures() == []


def test_requirements_that_raise_on_import_and_a_missing_compiler(tmp_path, monkeypatch):
    (tmp_path / "networkx.py").write_text("raise TypeError(\"'type' object is not subscriptable\")")
    for also_ours in ("jinja2", "filelock"):
        (tmp_path / f"{also_ours}.py").write_text("raise OSError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert sorted(failures()) == [
        "FAIL C++ compiler: no-such-compiler was not found",
        "FAIL filelock: fails to import: OSError",
        "FAIL jinja2: fails to import: OSError",
        "FAIL networkx: fails to import: TypeError: 'type' object is not subscriptable",
    ]


def test_a_requirement_that_has_dropped_this_python(tmp_path, monkeypatch):
    (tmp_path / "networkx-99.dist-info").mkdir()
    (tmp_path / "networkx-99.dist-info" / "METADATA").write_text("Name: networkx\nVersion: 99\nRequires-Python: >=4")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (line,) = failures()
    assert line.startswith("FAIL networkx: 99 needs Python >=4")


@pytest.mark.periodic
def test_a_compiler_that_is_switched_off(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert failures() == ["FAIL compiled backward: RuntimeError: torch.compile ran the function in eager"]
