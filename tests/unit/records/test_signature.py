from rankwise.records.findings import Finding, Reason, TensorKind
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
    assert same_cause("mismatch in the compiled stage", signed("a.weight", 2))
