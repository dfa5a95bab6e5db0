from commands import assert_refused, rankwise_in_process


def test_wrong_calls():
    assert_refused(rankwise_in_process("bisect", "--good", "2.13.0", "--bad", "2.11.0", "--", "true"), "must be older")
    assert_refused(rankwise_in_process("bisect", "--good", "main", "--bad", "2.11.0", "--", "true"), "--repo")
    assert_refused(rankwise_in_process("bisect", "--good", "2.11.0", "--bad", "2.13.0"), "-- COMMAND")
