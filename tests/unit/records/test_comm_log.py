from collections import Counter

from rankwise.records.comm_log import ANY_RANK, CommLog, GroupCommLog, first_difference


def test_collectives_that_the_recorder_dropped_are_no_difference():
    def traffic(numbers, overflowed):
        issued = {("gloo", number): "barrier" for number in numbers}
        return CommLog({("0", 0): GroupCommLog("all", 2, 0, issued)}, overflowed)

    assert first_difference({0: traffic([1, 2, 3], False), 1: traffic([2, 3], True)}, finished=True) is None
    assert "#3" in first_difference({0: traffic([1, 2, 3], False), 1: traffic([2], True)}, finished=True)


def logs(*groups):
    return {rank: CommLog({("0", 0): GroupCommLog("all", 2, rank, **fields)}) for rank, fields in enumerate(groups)}


def test_a_message_without_a_partner_counts_only_once_the_ranks_have_finished():
    unmatched = logs({"sent": Counter({1: 2})}, {"received": Counter({0: 1})})
    assert first_difference(unmatched, finished=False) is None
    assert "rank 1 never received" in first_difference(unmatched, finished=True)


def test_a_receive_from_any_rank_takes_any_message():
    assert first_difference(logs({"sent": Counter({1: 1})}, {"received": Counter({ANY_RANK: 1})}), True) is None
