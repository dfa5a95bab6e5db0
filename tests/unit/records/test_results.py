import json
from dataclasses import asdict, fields

import pytest
from hypothesis import given
from hypothesis import strategies as st

from properties import seeded
from rankwise import UsageError
from rankwise.records.results import Result, RunShard, read_results
from stored_results import STORED, line


@seeded
@given(st.text(), st.integers(1, 9))
def test_each_test_is_in_exactly_one_shard(name, count):
    assert sum(RunShard(index, count).holds(name) for index in range(1, count + 1)) == 1


def test_format_version_1_opens_whole(tmp_path):
    (tmp_path / "stored").write_text(STORED)
    (result,) = read_results(tmp_path / "stored")
    added = {"remaining": 0, "shard": None, "selection": None, "collectives_on": [], "usage": []}
    assert {"schema": 1} | asdict(result) == json.loads(STORED) | added


@pytest.mark.parametrize("name", ["schema", *(field.name for field in fields(Result))])
@pytest.mark.parametrize("value", [[[]], {"a": 1}], ids=["list", "object"])
def test_every_field_refuses_a_value_of_another_type_and_names_its_line(tmp_path, name, value):
    (tmp_path / "out").write_text(STORED + line(**{name: value}))
    if name == "details" and isinstance(value, dict):
        assert read_results(tmp_path / "out")[1].details == value
        return
    with pytest.raises(UsageError, match=f"line 2: `{name}` cannot be"):
        read_results(tmp_path / "out")


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (line(remaining="3"), "`remaining` cannot be"),
        (line(message=None), "`message` cannot be null"),
        (line(failing_rank=True), "`failing_rank` cannot be"),
        (line(outcome="green"), "`outcome` cannot be"),
        (line(shard="3/2"), "`shard` cannot be"),
        (line(schema=2), "written by a newer rankwise"),
        ("{torn\n", "not a rankwise result"),
        ("[" * 100_000 + "\n", "not a rankwise result"),
        ('{"test": "a"}\n', "not a rankwise result"),
    ],
    ids=range(9),
)
def test_damage_before_the_last_line_is_an_error(tmp_path, text, error):
    (tmp_path / "out").write_text(text + STORED)
    with pytest.raises(UsageError, match=f"line 1: {error}"):
        read_results(tmp_path / "out")


def test_a_torn_last_line_and_unknown_fields_are_passed_over(tmp_path):
    (tmp_path / "out").write_text(line(added_later=[1], seconds=2) + STORED[:40])
    assert [result.seconds for result in read_results(tmp_path / "out")] == [2]
