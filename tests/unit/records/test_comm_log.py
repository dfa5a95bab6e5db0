import pytest

from rankwise.records.comm_log import ANY_RANK, Collective, CommLog, Group, PeerMessage, first_difference

ALL = Group("0", 0, "all", 2)


def with_messages(*by_rank):
    return {
        rank: CommLog({ALL: rank}, [], [PeerMessage(ALL, *each) for each in own]) for rank, own in enumerate(by_rank)
    }


def test_a_message_without_a_partner_counts_only_once_the_ranks_have_finished():
    unmatched = with_messages([(True, 1, 0, "2")] * 2, [(False, 0, 0, "2")])
    assert first_difference(unmatched, finished=False) is None
    assert "rank 1 never received" in first_difference(unmatched, finished=True).words


@pytest.mark.parametrize("source", [0, ANY_RANK])
def test_messages_pair_by_tag_and_must_be_as_large_on_both_sides(source):
    sent = [(True, 1, 7, "2"), (True, 1, 3, "8")]
    assert first_difference(with_messages(sent, [(False, source, 3, "8"), (False, source, 7, "2")]), True) is None
    short = with_messages(sent, [(False, source, 3, "8"), (False, source, 7, "4")])
    assert first_difference(short, True).words == "rank 0 sent a message of 2 on all, and rank 1 expected 4"


def in_order(*by_rank):
    """Each rank issues one collective for each letter, on the group of that name. A capital's order does not count."""
    logs = {}
    for rank, letters in enumerate(by_rank):
        groups = [Group(letter.lower(), 0, letter.lower(), 2) for letter in letters]
        issued = [
            Collective(group, "gloo", "barrier", each.islower()) for group, each in zip(groups, letters, strict=True)
        ]
        logs[rank] = CommLog(dict.fromkeys(groups, 0), issued)
    return logs


@pytest.mark.parametrize(
    ("orders", "deadlocks"),
    [
        (["aab", "aab"], False),
        (["aab", "aba"], True),
        (["aB", "Ba"], False),
        (["ab", "Ba"], False),
        (["a", "ab", "bc", "c"], False),
        (["ab", "bc", "ca"], True),
    ],
    ids=["alike", "opposite", "in the background", "in the background on one rank", "a chain", "a ring"],
)
def test_the_order_across_groups(orders, deadlocks):
    difference = first_difference(in_order(*orders), finished=True)
    assert ("different orders" in difference.words) if deadlocks else difference is None


def test_the_rank_that_left_a_collective_out_is_named_and_not_those_that_it_held_up():
    first, second = Group("a", 0, "a", 2), Group("b", 0, "b", 2)
    issued = [Collective(first, "gloo", "barrier"), Collective(second, "gloo", "barrier")]
    logs = {
        0: CommLog({second: 0}, [Collective(Group("own", 0, "own", 1), "gloo", "barrier"), issued[1]]),
        1: CommLog({first: 0, second: 1}, issued[:1]),
        2: CommLog({first: 1}),
    }
    assert first_difference(logs, finished=True).rank == 2
