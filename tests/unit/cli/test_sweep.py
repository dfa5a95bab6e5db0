from commands import assert_refused, rankwise_in_process

CASES = ["fine.py", "crashes.py", "wrong.py"]
SWEEP = ["sweep", *CASES, "--backend", "eager", "--train", "--eval", "--mesh", "dp=1"]


def test_selecting_cells(tmp_path):
    for name in CASES:
        (tmp_path / name).touch()

    def listed(*flags):
        return rankwise_in_process(*SWEEP, "--dry-run", *flags, cwd=tmp_path).stdout.split()

    assert listed("--filter", "eval", "--exclude", "^(wrong|crashes)") == ["fine.py::eager-eval-dp=1"]
    assert sorted(listed("--shard", "1/2") + listed("--shard", "2/2")) == sorted(listed())
    assert len(listed("--dtype", "float32", "--dtype", "bfloat16")) == 12
    assert listed("--device", "xla")[0] == "fine.py::eager-train-dp=1-device=xla"
    for flags, complaint in (
        (["--filter", "none"], "no cell"),
        (["--dtype", "fp8"], "fp8"),
        (["--resume"], "--results"),
    ):
        assert_refused(rankwise_in_process(*SWEEP, *flags, cwd=tmp_path), complaint)
