import json
from dataclasses import replace

import pytest

from rankwise.ci.comparison import compare_runs
from rankwise.records.errors import UsageError
from rankwise.records.results import Result, as_line, read_results
from rankwise.records.usage import ModelUsage, Traffic, Usage, parse_size, size_words
from rankwise.records.verdict import Verdict
from rankwise.revisions.verification import Verification


@pytest.mark.parametrize(
    ("text", "size"),
    [("80GiB", 80 << 30), ("80GB", 80 * 10**9), (" 80 gb ", 80 * 10**9), ("1.5 MiB", 3 << 19), ("4096", 4096), (7, 7)],
)
def test_sizes_as_users_type_them(text, size):
    assert parse_size(text, "max_memory") == size


@pytest.mark.parametrize("text", ["", "GiB", "80G", "80 gigs", "0", "-1GB", "1.5", "1e9", "1,5GB", "80GiB each", True])
def test_any_other_size_is_refused(text):
    with pytest.raises(UsageError, match="max_memory must be a size such as 80GiB"):
        parse_size(text, "max_memory")


def test_sizes_in_words():
    assert list(map(size_words, (0, 1023, 1024, 80 << 30))) == ["0 B", "1023 B", "1.0 KiB", "80.0 GiB"]


def result(peak=1000, saved=100, sent=400, mesh="tp=2", backend="aot_eager", ranks_backend="gloo", axis="tp"):
    eager = ModelUsage(1000, 100, ())
    usage = Usage(eager, ModelUsage(peak, saved, (Traffic(axis, "forward", "all_reduce", 2, sent),)))
    verdict = Verdict("pass", usage=usage, recipe={"mesh": mesh, "backend": backend})
    return Result("a.py::test", "passed", "2.13.0", "run", backend=ranks_backend, usage=verdict.stored_usage())


@pytest.mark.parametrize(
    ("later", "words"),
    [
        (result(peak=1050, saved=105, sent=420), None),
        (result(peak=10, saved=0, sent=0), None),
        (result(peak=1051), "the compiled peak from 1000 B to 1.0 KiB"),
        (result(saved=106), "compiled bytes saved for backward from 100 B to 106 B"),
        (result(sent=421), "compiled traffic on tp from 400 B to 421 B"),
        (result(sent=1, axis="dp"), "compiled traffic on dp from 0 B to 1 B"),
        (result(peak=9000, mesh="tp=4"), None),
        (result(peak=9000, backend="inductor"), None),
    ],
)
def test_growth_fails_a_report_and_breaks_a_fix(later, words):
    changes = compare_runs([[later]], [[result()]])
    assert (changes.grown, changes.needs_attention) == ([f"a.py::test: {words}"] if words else [], bool(words))
    verification = Verification(None, [], [], 1, {later.test: [result()]}, {later.test: [later]})
    assert verification.broken == ([later.test] if words else [])


@pytest.mark.parametrize("earlier", [replace(result(), usage=[]), result(ranks_backend="nccl")], ids=["none", "nccl"])
def test_only_like_is_held_against_like(earlier):
    assert compare_runs([[result(peak=9000)]], [[earlier]]).grown == []


def test_after_an_upgrade_the_baseline_is_that_of_the_same_backend():
    baseline = [replace(result(), at="1"), replace(result(ranks_backend="nccl"), at="2")]
    assert compare_runs([[replace(result(peak=9000), torch="2.16.0")]], [baseline]).grown


def test_usage_is_stored_whole_and_damage_is_named(tmp_path):
    (tmp_path / "results").write_bytes(as_line(stored := result()))
    assert read_results(tmp_path / "results") == [stored]
    (tmp_path / "results").write_text(json.dumps(json.loads(as_line(stored)) | {"usage": [{"mesh": "tp=2"}]}) + "\n")
    with pytest.raises(UsageError, match="line 1: `usage` cannot be"):
        read_results(tmp_path / "results")
