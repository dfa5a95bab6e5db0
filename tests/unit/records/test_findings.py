"""The wording of findings and patterns is pinned here, and nowhere else."""

import json

from expecttest import assert_expected_inline

from rankwise.records.findings import Details, Finding, Reason, TensorKind
from rankwise.records.patterns import CommonFactor, LaterCall, WrongRows, WrongShards
from rankwise.records.verdict import Proof, Verdict


def finding(reason, **more):
    return Finding(TensorKind.GRAD, "w", (0,), reason, Details((2,), (3,), 1, 6), **more)


def test_the_words_of_each_reason():
    text = "\n".join(f"{reason.name}: {finding(reason, factor=2.0).words}".strip() for reason in Reason)
    assert_expected_inline(
        text,
        """\
VALUES:
SCALED: is scaled by 2
ALL_ZERO: is all zero, but not in eager
INTEGERS: differs in 1 of 6 elements (such as (2,), not (3,))
NONFINITE_ACTUAL: has NaN or Inf only here, in 1 of 6 elements
NONFINITE_EXPECTED: has NaN or Inf only in eager, in 1 of 6 elements
SHAPE: has shape (2,), not (3,)
LOCAL_SHAPE: has a shard of shape (2,) where (3,) belongs
INCOMPLETE: has shards of 1 elements in all, not 6
DTYPE: has dtype (2,), not (3,)
MISSING_GRADIENT: is missing (None), but eager has a gradient
UNEXPECTED_GRADIENT: is a tensor, but None in eager
UNEXPECTED_ZERO_GRADIENT: is all zero, but None in eager
ABSENT: is absent, but eager has it
OTHER_VALUE: is shape (2,), but shape (3,) in eager
REPLICAS_DIFFER: differs between its replicas
RANKS_DIFFER: differs between the ranks
NONFINITE: has NaN or Inf
NO_OPTIMIZER: is in no optimizer
NOT_MOVED: has not moved
UNLIKE_START: starts with another mean or spread""",
    )


def test_the_reference_may_have_another_name():
    reasons = (Reason.ALL_ZERO, Reason.MISSING_GRADIENT)
    names = ("with compile off", "in the reference")
    text = "\n".join(finding(reason, reference=name).words for name in names for reason in reasons)
    assert_expected_inline(
        text,
        """\
is all zero, but not with compile off
is missing (None), but the run with compile off has a gradient
is all zero, but not in the reference
is missing (None), but the reference has a gradient""",
    )


def test_the_words_of_each_pattern():
    patterns = [CommonFactor(TensorKind.GRAD, factor, 2, 3, (("dp", 2),)) for factor in (2.0, 0.5, 1.1)]
    patterns += [WrongRows("grad w", frozenset({5, 6}), 8), WrongShards((1,)), LaterCall(2)]
    assert_expected_inline(
        "\n".join(f"{pattern.kind}: {pattern.text}" for pattern in patterns),
        """\
factor: 2 of 3 gradients are 2.000 times the reference's: a sum over the 2 dp ranks where a mean was meant?
factor: 2 of 3 gradients are 0.5000 times the reference's: divided by the 2 dp ranks once too often?
factor: 2 of 3 gradients are 1.100 times the reference's
rows: only 2 of the 8 rows of grad w are wrong: 5-6
shard: only the shards of rank 1 are wrong
later call: the first 2 calls agreed: is something kept from one call to the next?""",
    )


def test_a_stored_verdict_keeps_the_keys_of_schema_1():
    scaled = finding(Reason.SCALED, error=1.0, allowed=1e-5, noise=1e-7, factor=2.0)
    verdict = Verdict("mismatch", findings=(scaled,), patterns=(LaterCall(1),), proof=Proof(worst=scaled))
    stored = json.loads(json.dumps(verdict.as_json()))
    figures = {"error": 1.0, "allowed": 1e-5, "eager": 1e-7, "factor": 2.0}
    expected = {"kind": "grad", "name": "w", "ranks": [0], "reason": "scaled", "words": scaled.words, **figures}
    assert stored["findings"] == [stored["proof"]["worst"]] == [expected]
    assert stored["patterns"] == [{"kind": "later call", "text": LaterCall(1).text}]
