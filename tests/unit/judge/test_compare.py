"""The judge needs no process group: it gets shards, and gives one answer however a tensor was split."""

import itertools
import math
from dataclasses import astuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from properties import seeded
from rankwise.capture.live import boxes_of_range
from rankwise.judge.compare import compare, without_scaling
from rankwise.judge.patterns import patterns_in, row_errors, wrong_rows
from rankwise.judge.rule import FULL, HALF, Level
from rankwise.judge.shard import Key, Misshapen, Shard, chunks
from rankwise.judge.yardstick import Yardstick
from rankwise.records.findings import Details, Reason, TensorKind
from rankwise.records.patterns import CommonFactor, LaterCall, WrongRows, WrongShards

GRAD = Key(TensorKind.GRAD, "w")
shapes = st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple)
FAULTS = {
    "none": lambda t: t.nextafter(t * 2),
    "scaled": lambda t: t * 1.001,
    "zero": lambda t: t * 0,
    "one element": lambda t: (
        t.flatten().index_fill(0, torch.tensor(t.numel() - 1), 7 * float(t.abs().max())).view(t.shape)
    ),
    "one NaN": lambda t: t.flatten().index_fill(0, torch.tensor(0), torch.nan).view(t.shape),
}


def references(shape, seed=0, scale=1.0, key=GRAD):
    exact = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)) * scale
    return exact.float(), Yardstick({key: exact.float()}, {key: exact})


def cut(tensor, cuts, key=GRAD):
    """At these positions in each dimension. Equal positions give empty shards."""
    spans = [itertools.pairwise([0, *sorted(at), size]) for at, size in zip(cuts, tensor.shape, strict=True)]
    return [
        Shard(key, tensor[tuple(slice(*span) for span in box)], tuple(tensor.shape), tuple(start for start, _ in box))
        for box in itertools.product(*spans)
    ]


def judged(yardstick, shards, precision=FULL):
    """Each shard is on a rank of its own."""
    return compare([[yardstick.stats(shard, precision)] for shard in shards], precision)[shards[0].key]


def numbers(sums):
    return [x for value in astuple(sums)[4:-2] for x in (value if isinstance(value, tuple) else [value])]


@seeded
@given(st.data(), shapes, st.sampled_from(list(FAULTS)), st.integers(-9, 4))
def test_any_split_gives_the_same_sums_and_the_same_answer(data, shape, fault, exponent):
    eager, yardstick = references(shape, data.draw(st.integers(0, 999)), 10.0**exponent)
    value = FAULTS[fault](eager)
    shards = cut(value, [data.draw(st.lists(st.integers(0, size), max_size=2)) for size in shape])
    whole = Shard.whole(GRAD, value)

    first, *rest = (yardstick.stats(shard, FULL).sums for shard in shards)
    assert numbers(sum(rest, first)) == pytest.approx(numbers(yardstick.stats(whole, FULL).sums), rel=1e-6, abs=0)
    split, unsplit = judged(yardstick, shards).measure, judged(yardstick, [whole]).measure
    assert (split.level, split.reason, split.noisy) == (unsplit.level, unsplit.reason, unsplit.noisy)
    assert (split.level == Level.AGREES) == (fault == "none")


@pytest.mark.parametrize("scale", [1e-12, 1, 1e15])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_large_tensor_is_judged_as_its_small_pieces_are(fault, scale):
    eager, yardstick = references((600, 500), scale=scale)
    value = FAULTS[fault](eager)
    large, small = (judged(yardstick, cut(value, cuts)).measure for cuts in ([[], []], [[200, 400], [250]]))
    assert (large.level, large.reason) == (small.level, small.reason)
    assert (large.error or 0) == pytest.approx(small.error or 0, rel=1e-3)
    assert (large.level == Level.AGREES) == (fault == "none")


@seeded
@given(st.data(), shapes)
def test_a_flat_run_and_the_chunks_cover_their_elements_in_order(data, shape):
    tensor = torch.arange(math.prod(shape)).view(shape)
    start, stop = sorted(data.draw(st.integers(0, tensor.numel())) for _ in range(2))
    boxes = [tuple(slice(o, o + n) for o, n in zip(*box, strict=True)) for box in boxes_of_range(shape, start, stop)]
    assert [x for box in boxes for x in tensor[box].flatten().tolist()] == list(range(start, stop))
    limit = data.draw(st.integers(1, 30))
    parts = [tensor[index].flatten() for index in chunks(shape, limit)]
    assert torch.equal(torch.cat(parts), tensor.flatten()) and max(map(len, parts)) <= limit


def test_one_wrong_replica_among_many_is_not_diluted():
    eager, yardstick = references((8, 4))
    replicas = [shard for number in range(30) for shard in cut(eager * (1.001 if number == 29 else 1), [[4], []])]
    assert judged(yardstick, replicas).ranks == (58, 59)


def test_what_is_missing_is_wrong():
    eager, yardstick = references((8, 4))
    half = judged(yardstick, cut(eager, [[4], []])[:1]).measure
    assert (half.reason, half.details) == (Reason.INCOMPLETE, Details(count=16, total=32))
    assert judged(yardstick, [Shard(GRAD, None)]).measure.level == Level.WRONG
    assert compare([[]], FULL, [GRAD])[GRAD].measure.level == Level.WRONG
    _, outputs = references((2,), key=Key(TensorKind.OUTPUT, ""))
    assert [j.measure.level for j in compare([outputs.all_stats([], FULL)], FULL).values()] == [Level.WRONG]


def test_a_twin_that_rounds_alike_settles_a_noisy_tensor():
    exact = torch.randn(200, generator=torch.Generator().manual_seed(0))
    twin = (exact + 0.1 * exact.roll(1)).bfloat16()
    shard = Shard.whole(GRAD, twin)
    alone = Yardstick({GRAD: (exact + 0.1 * exact.roll(2)).bfloat16()}, {GRAD: exact})
    beside = Yardstick(alone.working, alone.exact, {(GRAD, shard.box): shard})
    scaled = Shard.whole(GRAD, twin * 1.02)
    assert (judged(alone, [scaled], HALF).measure.level, judged(alone, [scaled], HALF).measure.noisy) == (0, True)
    assert (judged(beside, [shard], HALF).measure.level, judged(beside, [shard], HALF).measure.noisy) == (0, False)
    assert judged(beside, [scaled], HALF).measure.factor == pytest.approx(1.02, abs=2e-3)


def test_patterns():
    eager, yardstick = references((8, 4))
    doubled = judged(yardstick, cut(eager * 2, [[4], []]))
    (pattern,) = patterns_in({Key(TensorKind.GRAD, name): doubled for name in "ab"}, {"dp": 2}, 0)
    assert (type(pattern), pattern.count, pattern.total, pattern.factor) == (CommonFactor, 2, 2, pytest.approx(2))

    shards = cut(eager.index_fill(0, torch.tensor([5, 6]), 9), [[4], []])
    assert patterns_in({GRAD: judged(yardstick, shards)}, {"dp": 2}, 2) == [WrongShards((1,)), LaterCall(2)]
    errors = [row_errors(shard, shard.counterpart(eager)) for shard in shards]
    assert wrong_rows(GRAD, errors) == WrongRows("grad w", frozenset({5, 6}), 8)
    assert wrong_rows(GRAD, [row_errors(Shard.whole(GRAD, eager * 2), Shard.whole(GRAD, eager))]) is None


@pytest.mark.parametrize(("factor", "agrees"), [(0, True), (1, True), (2, True), (1.001, False)])
def test_a_gradient_that_is_all_noise_may_be_other_noise_but_no_scaled_copy(factor, agrees):
    noise = 1e-9 * torch.randn(32, generator=torch.Generator().manual_seed(0))
    yardstick = Yardstick(
        {GRAD: noise.roll(1)},
        {GRAD: noise.double() * 0},
        {(GRAD, Shard.whole(GRAD, noise).box): Shard.whole(GRAD, noise)},
    )
    assert (judged(yardstick, [Shard.whole(GRAD, noise * factor)]).measure.level == Level.AGREES) == agrees


ONES = torch.ones(4)


@pytest.mark.parametrize(
    ("kind", "actual", "expected", "reason"),
    [
        (TensorKind.OUTPUT, ONES, ONES, None),
        (TensorKind.OUTPUT, "text", "text", None),
        (TensorKind.OUTPUT, torch.tensor([1.0, -1, 1, -1]), ONES, Reason.VALUES),
        (TensorKind.OUTPUT, ONES * 2, ONES, Reason.SCALED),
        (TensorKind.OUTPUT, ONES * 0, ONES, Reason.ALL_ZERO),
        (TensorKind.OUTPUT, torch.arange(4), ONES.long(), Reason.INTEGERS),
        (TensorKind.OUTPUT, ONES / 0, ONES, Reason.NONFINITE_ACTUAL),
        (TensorKind.OUTPUT, ONES, ONES / 0, Reason.NONFINITE_EXPECTED),
        (TensorKind.OUTPUT, ONES[:3], ONES, Reason.SHAPE),
        (TensorKind.OUTPUT, Misshapen((3,), (2,)), ONES, Reason.LOCAL_SHAPE),
        (TensorKind.OUTPUT, ONES.double(), ONES, Reason.DTYPE),
        (TensorKind.OUTPUT, None, ONES, Reason.OTHER_VALUE),
        (TensorKind.GRAD, None, ONES, Reason.MISSING_GRADIENT),
        (TensorKind.GRAD, ONES, None, Reason.UNEXPECTED_GRADIENT),
        (TensorKind.GRAD, ONES * 0, None, Reason.UNEXPECTED_ZERO_GRADIENT),
    ],
)
def test_each_fault_gets_its_reason(kind, actual, expected, reason):
    key = Key(kind, "w")
    judgement = judged(Yardstick({key: expected}, {key: expected}), [Shard.whole(key, actual)])
    assert (judgement.measure.reason, judgement.agrees) == (reason, reason is None)


def test_a_common_scaling_is_taken_only_from_the_tensors_that_have_it():
    eager, _ = references((8, 4))
    yardstick = Yardstick({GRAD: eager}, {GRAD: eager})
    for factor, agrees in [(1, True), (1.0003, True), (1.0006, False)]:
        stats = [yardstick.all_stats([Shard.whole(GRAD, eager * factor)], FULL)]
        assert compare(without_scaling(stats, 0.0003), FULL)[GRAD].agrees == agrees


@pytest.mark.parametrize(("factor", "agrees"), [(1, True), (1.03, False)])
def test_a_large_tensor_in_half_precision(factor, agrees):
    exact, _ = references((600, 500))
    yardstick = Yardstick({GRAD: exact.bfloat16()}, {GRAD: exact})
    assert judged(yardstick, [Shard.whole(GRAD, (exact * factor).bfloat16())], HALF).agrees == agrees


@pytest.mark.parametrize("key", [GRAD, Key(TensorKind.OUTPUT, "y")], ids=str)
@pytest.mark.parametrize(("size", "huge", "count"), [(1, 1e9, 1), (1, 1e9, 590), (1, -1e6, 300), (1e-7, 1.0, 3)])
def test_a_few_huge_elements_do_not_hide_the_rest(key, size, huge, count):
    exact = torch.randn(600, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * size
    exact[:count] = huge
    yardstick, wrong = Yardstick({key: exact.float()}, {key: exact}), exact.float()
    wrong[count:] *= 1.01
    for cuts in ([], [200])[: 1 + key.kind.is_shared]:
        assert judged(yardstick, cut(exact.float().nextafter(exact.float() * 2), [cuts], key)).agrees
        assert not judged(yardstick, cut(wrong, [cuts], key)).agrees


def test_small_elements_that_are_all_rounding_are_not_held_to_their_own_size():
    exact = torch.cat([torch.ones(10), torch.zeros(90)]).double()
    one, other = (exact.float() + torch.randn(100) * 1e-9 for _ in range(2))
    assert judged(Yardstick({GRAD: one}, {GRAD: exact}), cut(other, [[]])).agrees
    assert judged(Yardstick({GRAD: one}, {GRAD: one}), cut(other, [[]])).agrees
