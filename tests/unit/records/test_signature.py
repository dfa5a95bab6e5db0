import numpy
import pytest
import torch

from rankwise.records.findings import Finding, Reason, TensorKind
from rankwise.records.results import Result
from rankwise.records.signature import same_cause, signature, verdict_signature
from rankwise.records.verdict import Verdict


def test_signatures_join_equal_causes_and_part_others():
    same = [
        "rank 1: RuntimeError: size [3, 8] at 0x7f3a in /tmp/a1/m.py",
        "RuntimeError: size [5] at 0x11 in /b/c/m.py",
    ]
    assert signature(same[0]) == signature(same[1])
    assert signature("KeyError: 'fsdp1'") != signature("KeyError: 'fsdp2'")
    wrapped = "rank 0: rankwise.ParityError: error in the compiled stage (inductor)\n  TypeError: unhashable type"
    assert signature(wrapped) == "TypeError: unhashable type"


def test_mismatches_of_one_stage_are_told_apart_by_their_tensor_and_reason():
    def signed(name, factor):
        finding = Finding(TensorKind.GRAD, name, (0,), Reason.SCALED if factor else Reason.VALUES, factor=factor)
        return verdict_signature(Verdict("mismatch", "compiled", findings=(finding,)))

    assert signed("a.weight", 2.0001) == signed("a.weight", 1.9999)
    assert len({signed("a.weight", 2), signed("b.weight", 2), signed("a.weight", None)}) == 3
    assert same_cause(failure("", "mismatch in the compiled stage"), failure("", signed("a.weight", 2)))


def failure(message, stored=None):
    return Result("test", "failed", "2.13.0", "run", signature=stored or signature(message), message=message)


def not_close(actual, expected, assert_close=torch.testing.assert_close):
    with pytest.raises(AssertionError) as error:
        assert_close(actual, expected)
    return f"AssertionError: {error.value}"


ONES = torch.ones(3)
NUMPY = numpy.testing.assert_allclose


@pytest.mark.parametrize(
    ("first", "second", "stored"),
    [
        ("rank 1: RuntimeError: \nan unsupported tangent", "RuntimeError: \nthe gradient is corrupt", "RuntimeError:"),
        (not_close(ONES, ONES * 2), not_close(ONES * torch.nan, ONES), "AssertionError: Tensor-likes are not close!"),
        (not_close(1.0, 2.0), not_close(torch.inf, 2.0), "AssertionError: Scalars are not close!"),
        (not_close(ONES, ONES * 2, NUMPY), not_close(ONES * torch.nan, ONES, NUMPY), "AssertionError:"),
    ],
    ids=["line break", "tensors", "scalars", "numpy"],
)
def test_a_cause_below_the_first_line_counts_also_against_an_earlier_release(first, second, stored):
    assert not same_cause(failure(first), failure(second))
    assert not same_cause(failure(first, stored), failure(second))
    assert same_cause(failure(first, stored), failure(first))
    assert same_cause(failure(second, stored), failure(second))
