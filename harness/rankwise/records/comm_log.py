"""What each rank sent through its process groups, and where the ranks' accounts of that part."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from rankwise.records.mesh import name_ranks

ANY_RANK = -1


@dataclass
class GroupCommLog:
    """One rank's account of one group."""

    label: str
    size: int
    # This rank's number within the group.
    member: int
    # The collectives by backend and sequence number, each as all ranks must have issued it.
    collectives: dict[tuple[str, int], str] = field(default_factory=dict)
    times: dict[tuple[str, int], int] = field(default_factory=dict)
    # How many point-to-point messages this rank sent to, and asked for from, each member.
    sent: Counter[int] = field(default_factory=Counter)
    received: Counter[int] = field(default_factory=Counter)


@dataclass(frozen=True)
class CommLog:
    # By the group's name, and by how many earlier groups had that name.
    groups: dict[tuple[str, int], GroupCommLog] = field(default_factory=dict)
    # True if the flight recorder has dropped its oldest entries.
    overflowed: bool = False

    @property
    def backends(self) -> set[str]:
        return {backend for group in self.groups.values() for backend, _ in group.collectives}


@dataclass(frozen=True)
class CommState:
    """The state of a rank's communication, from its flight recorder."""

    # The collectives that are still open, the last that completed, and the ranks in the open ones.
    pending: tuple[str, ...]
    last: str | None
    awaited: frozenset[int]
    comm_log: CommLog
    # The file and the line that the main thread is at.
    location: tuple[str, int] = ("", 0)


def first_difference(by_rank: Mapping[int, CommLog], finished: bool) -> str | None:
    """The earliest in any group. Until the ranks have `finished`, a message may still find its partner."""
    partings, messages = [], []
    for key in dict.fromkeys(key for traffic in by_rank.values() for key in traffic.groups):
        accounts = {rank: traffic.groups[key] for rank, traffic in by_rank.items() if key in traffic.groups}
        size = next(iter(accounts.values())).size
        if len(accounts) > size:  # Several worlds, each of which gave a group this name.
            continue
        partings.append(_other_collective(accounts, {rank for rank in accounts if by_rank[rank].overflowed}))
        if finished and len(accounts) == size:
            messages.append(_unmatched_message(accounts))
    if earliest := min(filter(None, partings), default=None):
        return earliest[1]
    return next(filter(None, messages), None)


def _other_collective(accounts: dict[int, GroupCommLog], forgetful: set[int]) -> tuple[int, str] | None:
    """When the group's first collective that differs was issued, and the difference."""
    oldest = {rank: _oldest_numbers(account) for rank, account in accounts.items()}
    for key in sorted({key for account in accounts.values() for key in account.collectives}):
        (backend, number), issuers = key, defaultdict(list)
        for rank, account in accounts.items():
            if key in account.collectives or rank not in forgetful or number > oldest[rank].get(backend, number):
                issuers[account.collectives.get(key, "none")].append(rank)
        if len(issuers) > 1:
            label = next(iter(accounts.values())).label
            parts = "; ".join(f"{name_ranks(ranks)} issued {issued}" for issued, ranks in issuers.items())
            at = min((account.times[key] for account in accounts.values() if key in account.times), default=0)
            return at, f"the ranks part at collective #{number} on {label}: {parts}"
    return None


def _oldest_numbers(account: GroupCommLog) -> dict[str, int]:
    return dict(sorted(account.collectives, reverse=True))


def _unmatched_message(accounts: dict[int, GroupCommLog]) -> str | None:
    for receiver, theirs in accounts.items():
        unclaimed = {sender: own.sent[theirs.member] - theirs.received[own.member] for sender, own in accounts.items()}
        missing = [sender for sender, count in unclaimed.items() if count < 0]
        surplus = sum(unclaimed.values()) - theirs.received[ANY_RANK]
        if missing or surplus < 0:
            source = name_ranks(missing) if missing else "any rank"
            return f"rank {receiver} asked for a message from {source} on {theirs.label} that was never sent"
        if surplus:
            senders = name_ranks(sender for sender, count in unclaimed.items() if count)
            return f"{senders} sent a message on {theirs.label} that rank {receiver} never received"
    return None
