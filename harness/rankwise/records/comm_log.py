"""What each rank sent through its process groups, and the first point at which the ranks disagree."""

import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rankwise.records.mesh import name_ranks

ANY_RANK = -1


class Group(NamedTuple):
    """A process group, as all its ranks know it."""

    name: str
    # How many earlier groups had that name.
    generation: int
    label: str
    size: int


class Collective(NamedTuple):
    """One collective. `words` are the same on every rank that issues it rightly."""

    group: Group
    # The library that carries it. A group numbers each library's collectives by themselves.
    backend: str
    words: str
    # Whether its order among other groups' collectives counts.
    is_ordered: bool = True
    # Of an all-to-all: what this rank sends to each member, and what it expects from each.
    sent: tuple[str, ...] = ()
    expected: tuple[str, ...] = ()


class PeerMessage(NamedTuple):
    """A send or a receive. `peer` is a number within the group."""

    group: Group
    is_send: bool
    peer: int
    tag: int
    content: str


@dataclass(frozen=True)
class CommLog:
    """All that one rank has sent, in order."""

    # This rank's number in each of its groups.
    groups: dict[Group, int] = field(default_factory=dict)
    collectives: list[Collective] = field(default_factory=list)
    messages: list[PeerMessage] = field(default_factory=list)

    @property
    def backends(self) -> set[str]:
        return {collective.backend for collective in self.collectives}


@dataclass(frozen=True)
class CommState:
    """The state of a rank's communication."""

    # The collectives that are still open, the last that completed, and the ranks in the open ones.
    pending: tuple[str, ...]
    last: str | None
    awaited: frozenset[int]
    comm_log: CommLog
    # The file and the line that the main thread is at.
    location: tuple[str, int] = ("", 0)


class Disagreement(NamedTuple):
    words: str
    # The rank that most likely went wrong, if one stands out.
    rank: int | None = None
    # The ranks on all of its sides, where they are known.
    ranks: tuple[int, ...] = ()


Logs = Mapping[int, CommLog]


def first_difference(logs: Logs, finished: bool) -> Disagreement | None:
    """The earliest collective on which the ranks disagree, or else an order that can deadlock, or else a message.

    Until the ranks have `finished`, a message may still find its partner.
    """
    holders: dict[Group, dict[int, int]] = defaultdict(dict)
    for rank, log in logs.items():
        for group, number in log.groups.items():
            holders[group][rank] = number
    # With more, several worlds have each given a group that name.
    members = {group: ranks for group, ranks in holders.items() if len(ranks) <= group.size}
    if earliest := min(_mismatched_collectives(logs, members), key=lambda found: found[0], default=None):
        return earliest[1]
    whole = {group: ranks for group, ranks in members.items() if finished and len(ranks) == group.size}
    messages = (found for group, ranks in whole.items() for found in _mismatched_messages(logs, group, ranks))
    return _opposite_orders(logs, members) or next(messages, None)


def as_far_as(logs: Logs, stopped: Iterable[int]) -> Logs:
    """The logs without the collectives that these ranks, which have raised, never came to."""
    reached: dict[Group, int] = {}
    for rank in stopped:
        counts = Counter(collective.group for collective in logs[rank].collectives)
        reached |= {group: min(counts[group], reached.get(group, counts[group])) for group in logs[rank].groups}

    def shortened(log: CommLog) -> CommLog:
        numbers: dict[Group, Iterator[int]] = defaultdict(itertools.count)
        kept = [each for each in log.collectives if next(numbers[each.group]) < reached.get(each.group, math.inf)]
        return replace(log, collectives=kept)

    return {rank: shortened(log) for rank, log in logs.items()}


def _mismatched_collectives(logs: Logs, members: dict[Group, dict[int, int]]) -> Iterator[tuple[int, Disagreement]]:
    """Each group's first, with how many collectives a rank had issued before it."""
    queues: dict[tuple[Group, str], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, log in logs.items():
        for position, collective in enumerate(log.collectives):
            if collective.group in members:
                queues[collective.group, collective.backend][rank].append(position)
    for (group, _), positions in queues.items():
        ranks = members[group]
        for number, row in enumerate(itertools.zip_longest(*(positions[rank] for rank in ranks)), 1):
            issued = {rank: logs[rank].collectives[at] for rank, at in zip(ranks, row, strict=True) if at is not None}
            if found := _unlike(issued, ranks):
                words = f"the ranks part at collective #{number} on {group.label}: {found.words}"
                yield min(at for at in row if at is not None), found._replace(words=words, ranks=tuple(sorted(ranks)))
                break


def _unlike(issued: dict[int, Collective], ranks: dict[int, int]) -> Disagreement | None:
    issuers = defaultdict(list)
    for rank in ranks:
        issuers[issued[rank].words if rank in issued else "none"].append(rank)
    if len(issuers) > 1:
        parts = "; ".join(f"{name_ranks(own)} issued {words}" for words, own in issuers.items())
        return Disagreement(parts, (issuers.get("none") or min(issuers.values(), key=len))[0])
    for sender, receiver in itertools.permutations([rank for rank, own in issued.items() if own.sent], 2):
        sent, expected = issued[sender].sent[ranks[receiver]], issued[receiver].expected[ranks[sender]]
        if sent != expected:
            return Disagreement(f"in all_to_all, rank {sender} sent {sent}, and rank {receiver} expected {expected}")
    return None


def _opposite_orders(logs: Logs, members: dict[Group, dict[int, int]]) -> Disagreement | None:
    """Play the collectives as if each held its rank up until the whole group had come to it, as under NCCL it may."""
    queues: dict[int, deque[tuple[Group, str, int]]] = {rank: deque() for rank in logs}
    takers: dict[tuple[Group, str, int], list[int]] = defaultdict(list)
    for rank, log in logs.items():
        counts: Counter[tuple[Group, str]] = Counter()
        for group, backend, _, is_ordered, *_ in log.collectives:
            counts[group, backend] += 1
            if is_ordered and group in members:
                queues[rank].append((group, backend, counts[group, backend]))
                takers[queues[rank][-1]].append(rank)
    unblocked = list(queues)
    while unblocked:
        queue = queues[unblocked.pop()]
        if queue and all(queues[rank][0] == queue[0] for rank in takers[queue[0]]):
            for rank in takers[queue[0]]:
                queues[rank].popleft()
                unblocked.append(rank)
    waiting = defaultdict(list)
    for rank, queue in queues.items():
        if queue:
            group, backend, number = queue[0]
            own = [each.words for each in logs[rank].collectives if each[:2] == (group, backend)]
            waiting[f"{own[number - 1]} (#{number} on {group.label})"].append(rank)
    parts = "; ".join(f"{name_ranks(ranks)} first issued {words}" for words, ranks in waiting.items())
    words = f"the ranks issue the collectives of different groups in different orders, which can deadlock NCCL: {parts}"
    return Disagreement(words) if waiting else None


def _mismatched_messages(logs: Logs, group: Group, ranks: dict[int, int]) -> Iterator[Disagreement]:
    """NCCL pairs messages in order, and Gloo in order within a tag."""
    by_pair: dict[tuple[int, bool, int], list[str]] = defaultdict(list)
    for rank in ranks:
        for message in sorted((each for each in logs[rank].messages if each.group == group), key=lambda each: each.tag):
            by_pair[rank, message.is_send, message.peer].append(message.content)
    for receiver, number in ranks.items():
        from_any = Counter(by_pair[receiver, False, ANY_RANK])
        pairs = {sender: (by_pair[sender, True, number], by_pair[receiver, False, ranks[sender]]) for sender in ranks}
        unclaimed = {sender: len(sent) - len(expected) for sender, (sent, expected) in pairs.items()}
        missing = [sender for sender, count in unclaimed.items() if count < 0]
        surplus = sum(unclaimed.values()) - from_any.total()
        if missing or surplus < 0:
            source = name_ranks(missing) if missing else "any rank"
            yield Disagreement(
                f"rank {receiver} asked for a message from {source} on {group.label} that was never sent"
            )
        elif surplus:
            senders = name_ranks(sender for sender, count in unclaimed.items() if count)
            yield Disagreement(f"{senders} sent a message on {group.label} that rank {receiver} never received")
        elif from_any:  # Which receive took which message is not known.
            senders = name_ranks(sender for sender, (sent, _) in pairs.items() if sent)
            all_sent = sorted(content for sent, _ in pairs.values() for content in sent)
            asked = sorted([*from_any.elements(), *(each for _, expected in pairs.values() for each in expected)])
            yield from _unequal(senders, all_sent, receiver, asked, group)
        else:
            for sender, (sent, expected) in pairs.items():
                yield from _unequal(f"rank {sender}", sent, receiver, expected, group)


def _unequal(senders: str, sent: list[str], receiver: int, expected: list[str], group: Group) -> Iterator[Disagreement]:
    for one, other in zip(sent, expected, strict=True):
        if one != other:
            yield Disagreement(
                f"{senders} sent a message of {one} on {group.label}, and rank {receiver} expected {other}"
            )
