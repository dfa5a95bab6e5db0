"""Users have stored these signatures, which release 0.1.0 gave for the same tensors. They must never change."""

import pytest
import torch

from rankwise.judge.compare import compare, findings_in
from rankwise.judge.shard import ABSENT, Key, Misshapen, Shard
from rankwise.judge.yardstick import Yardstick
from rankwise.operators.outcome import Outcome
from rankwise.records.findings import TensorKind
from rankwise.records.patterns import CommonFactor, LaterCall, WrongRows, WrongShards
from rankwise.records.signature import verdict_signature
from rankwise.records.verdict import Verdict

ONES = torch.ones(4)
HALF_OF_IT, NO_SHARD = object(), object()
LOCAL_SHAPE = "is a shard of shape [N] where [N] belongs, but shape [N] in eager"


def findings(kind, actual, expected):
    key = Key(TensorKind(kind), "w")
    shards = [] if actual is NO_SHARD else [Shard(key, ONES[:2], (4,), (0,))]
    if actual is not NO_SHARD and actual is not HALF_OF_IT:
        shards = [Shard.whole(key, actual)]
    baseline = Yardstick({key: expected}, {key: expected})
    return tuple(findings_in(compare([[baseline.stats(shard, None) for shard in shards]], None, [key])))


@pytest.mark.parametrize(
    ("kind", "actual", "expected", "in_check", "in_ops"),
    [
        ("output", torch.tensor([1.0, -1, 1, -1]), ONES, "differs", "wrong output"),
        ("grad", ONES * 2, ONES, "is scaled by 2", "wrong gradient"),
        ("output", ONES * 0, ONES, "is all zero, but not in eager", "wrong output"),
        ("output", torch.arange(4), ONES.long(), "differs in N of N elements", "wrong output"),
        ("output", ONES / 0, ONES, "has NaN or Inf only here, in N of N elements", "wrong output"),
        ("buffer", ONES, ONES / 0, "has NaN or Inf only in eager, in N of N elements", "wrong changed input"),
        ("output", ONES[:3], ONES, "has shape [N], not [N]", "wrong global shape of the output"),
        ("output", ONES[0], ONES, "has shape (), not [N]", "wrong global shape of the output"),
        ("output", Misshapen((3,), (2,)), ONES, LOCAL_SHAPE, "wrong local shape of the output"),
        ("output", ONES.double(), ONES, "has dtype torch.float64, not torch.float32", "wrong dtype of the output"),
        ("output", None, ONES, "is None, but shape [N] in eager", "wrong output"),
        ("output", "3", "4", "is N, but N in eager", "wrong output"),
        ("output", ABSENT, ONES, "is absent, but shape [N] in eager", "wrong output"),
        ("input grad", None, ONES, "is missing (None), but eager has a gradient", "wrong gradient"),
        ("grad", ONES, None, "is a tensor, but None in eager", "wrong gradient"),
        ("grad", ONES * 0, None, "is all zero, but None in eager", "wrong gradient"),
        ("grad", HALF_OF_IT, ONES, "has shards of N elements in all, not N", "wrong local shape of the gradient"),
        ("grad", NO_SHARD, ONES, "is absent, but eager has it", "wrong gradient"),
    ],
)
def test_each_reason_keeps_its_signature(kind, actual, expected, in_check, in_ops):
    found = findings(kind, actual, expected)
    signed = verdict_signature(Verdict("mismatch", "parallel", findings=found))
    assert signed == f"mismatch in the parallel stage: {kind} w {in_check}"
    assert Outcome("mismatch", findings=found).symptom == in_ops


def test_only_the_patterns_that_do_not_depend_on_the_data_are_signed():
    patterns = CommonFactor(TensorKind.GRAD, 2, 2, 2), WrongShards((1,)), LaterCall(1), WrongRows("", frozenset({1}), 4)
    verdict = Verdict("mismatch", "compiled", findings=findings("grad", ONES * 2, ONES), patterns=patterns)
    assert verdict_signature(verdict) == "mismatch in the compiled stage: grad w is scaled by 2 [factor] [rows]"
