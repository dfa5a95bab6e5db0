"""Properties of the small pure parts."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.diagnose.search import find_culprit
from rankwise.parity.capture.shapes import ShapeHistory, Signature
from rankwise.parity.programs.jitter import jittered
from rankwise.ranks.protocol import Note, frame, unframe
from rankwise.records.mesh import MeshShape, name_ranks
from rankwise.records.results import Shard
from rankwise.records.signature import signature

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@seeded
@given(st.integers(1, 8), st.booleans())
def test_jitter_does_not_depend_on_the_shard(salt, half):
    values = torch.randn(64, generator=torch.Generator().manual_seed(salt))
    assert torch.equal(jittered(values, salt, half)[40:], jittered(values[40:], salt, half))
    assert not torch.equal(jittered(values, salt, half), values)


@pytest.mark.parametrize(
    ("all_dynamic", "calls", "reuse"),
    [
        (True, [(3, 8), (5, 8)], [False, True]),
        (False, [(3, 8), (5, 8), (7, 8)], [False, False, True]),
        (False, [(3, 8), (5, 8), (5, 9)], [False, False, False]),
        (True, [(3, 8), (1, 8), (3, 8)], [False, False, False]),
        (True, [(8, 8), (5, 8), (6, 8)], [False, False, True]),
    ],
)
def test_which_calls_must_reuse_a_graph(all_dynamic, calls, reuse):
    history = ShapeHistory(all_dynamic)
    assert [history.must_reuse(Signature((), sizes), not due) for sizes, due in zip(calls, reuse, strict=True)] == reuse


@seeded
@given(st.data(), st.integers(1, 500))
def test_the_search_takes_logarithmically_many_trials(data, count):
    culprit, trials = data.draw(st.integers(0, count - 1)), set()

    def cures(group):
        trials.add(group)
        return culprit in group

    assert find_culprit(range(count), cures) == culprit
    assert len(trials) <= math.ceil(math.log2(count)) + 2


def test_the_search_never_guesses():
    assert find_culprit(range(9), lambda group: False) is None
    assert find_culprit(range(9), lambda group: {2, 7} <= set(group)) is None
    assert find_culprit(range(9), lambda group: None if 1 in group else 6 in group) == 6


@seeded
@given(st.lists(st.binary(), max_size=5), st.integers(1, 40))
def test_messages_survive_any_chunking(payloads, size):
    stream, inbox, received = b"".join(frame(Note(payload)) for payload in payloads), bytearray(), []
    for start in range(0, len(stream), size):
        inbox += stream[start : start + size]
        received += [note.payload for note in unframe(inbox)]
    assert received == payloads


@seeded
@given(st.text(), st.integers(1, 9))
def test_each_test_is_in_exactly_one_shard(name, count):
    assert sum(Shard(index, count).holds(name) for index in range(1, count + 1)) == 1


def test_meshes_and_ranks_as_text():
    assert MeshShape.parse(" TP=2, Dp = 4 ") == MeshShape.parse("dp=4,tp=2")
    assert str(MeshShape.parse("tp=2,pp=3,dp=1")) == "tp=2,pp=3,dp=1"
    assert (name_ranks([1]), name_ranks([5, 0, 2, 1])) == ("rank 1", "ranks 0-2, 5")


def test_signatures_join_equal_causes_and_part_others():
    same = [
        "rank 1: RuntimeError: size [3, 8] at 0x7f3a in /tmp/a1/m.py",
        "RuntimeError: size [5] at 0x11 in /b/c/m.py",
    ]
    assert signature(same[0]) == signature(same[1])
    assert signature("KeyError: 'fsdp1'") != signature("KeyError: 'fsdp2'")
    wrapped = "rank 0: rankwise.ParityError: error in the compiled stage (inductor)\n  TypeError: unhashable type"
    assert signature(wrapped) == "TypeError: unhashable type"
