from rankwise.records.known_bugs import known_bugs


def test_a_known_bug_may_spare_a_device():
    bug = known_bugs()["checkpointed-randomness"]
    settings = [("cpu", "float32"), ("cuda", "float32"), ("cuda", "bfloat16")]
    assert [bug.affects("2.13.0", *setting) for setting in settings] == [True, False, True]
