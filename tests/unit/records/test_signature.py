from rankwise.records.signature import signature


def test_signatures_join_equal_causes_and_part_others():
    same = [
        "rank 1: RuntimeError: size [3, 8] at 0x7f3a in /tmp/a1/m.py",
        "RuntimeError: size [5] at 0x11 in /b/c/m.py",
    ]
    assert signature(same[0]) == signature(same[1])
    assert signature("KeyError: 'fsdp1'") != signature("KeyError: 'fsdp2'")
    wrapped = "rank 0: rankwise.ParityError: error in the compiled stage (inductor)\n  TypeError: unhashable type"
    assert signature(wrapped) == "TypeError: unhashable type"
