"""What each rank sent through its process groups, and the first point at which the ranks disagree."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from rankwise.records.mesh import name_ranks

ANY_RANK = -1


@dataclass
class GroupCommLog:
    """What one rank sent through one group."""

    label: str
    size: int
    # This rank's number within the group.
    group_rank: int
    # The collectives by backend and sequence number, each as all ranks must have issued it.
    collectives: dict[tuple[str, int], str] = field(default_factory=dict)
    times: dict[tuple[str, int], int] = field(default_factory=dict)
    # How many point-to-point messages this rank sent to, and asked for from, each member.
    sent: Counter[int] = field(default_factory=Counter)
    received: Counter[int] = field(default_factory=Counter)


@dataclass(frozen=True)
class CommLog:
    """What one rank sent through all its groups."""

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


def first_difference(log_by_rank: Mapping[int, CommLog], finished: bool) -> str | None:
    """The earliest collective on which the ranks disagree, or else a message with no partner, in words.

    Until the ranks have `finished`, a message may still find its partner.
    """
    mismatches = []
    messages = []
    for key in dict.fromkeys(key for comm_log in log_by_rank.values() for key in comm_log.groups):
        logs = {rank: comm_log.groups[key] for rank, comm_log in log_by_rank.items() if key in comm_log.groups}
        size = next(iter(logs.values())).size
        if len(logs) > size:  # Several worlds, each of which gave a group this name.
            continue
        mismatches.append(_first_mismatched_collective(logs, {rank for rank in logs if log_by_rank[rank].overflowed}))
        if finished and len(logs) == size:
            messages.append(_unmatched_message(logs))
    if earliest := min(filter(None, mismatches), default=None):
        return earliest[1]
    return next(filter(None, messages), None)


def _first_mismatched_collective(logs: dict[int, GroupCommLog], overflowed: set[int]) -> tuple[int, str] | None:
    """When the group's first collective that differs was issued, and the difference."""
    oldest = {rank: _oldest_numbers(log) for rank, log in logs.items()}
    for key in sorted({key for log in logs.values() for key in log.collectives}):
        backend, number = key
        issuers = defaultdict(list)
        for rank, log in logs.items():
            if key in log.collectives or rank not in overflowed or number > oldest[rank].get(backend, number):
                issuers[log.collectives.get(key, "none")].append(rank)
        if len(issuers) > 1:
            label = next(iter(logs.values())).label
            parts = "; ".join(f"{name_ranks(ranks)} issued {issued}" for issued, ranks in issuers.items())
            at = min((log.times[key] for log in logs.values() if key in log.times), default=0)
            return at, f"the ranks part at collective #{number} on {label}: {parts}"
    return None


def _oldest_numbers(log: GroupCommLog) -> dict[str, int]:
    """For each backend, the oldest sequence number that the flight recorder still has."""
    return dict(sorted(log.collectives, reverse=True))


def _unmatched_message(logs: dict[int, GroupCommLog]) -> str | None:
    for receiver, receiver_log in logs.items():
        unclaimed = {
            sender: own.sent[receiver_log.group_rank] - receiver_log.received[own.group_rank]
            for sender, own in logs.items()
        }
        missing = [sender for sender, count in unclaimed.items() if count < 0]
        surplus = sum(unclaimed.values()) - receiver_log.received[ANY_RANK]
        if missing or surplus < 0:
            source = name_ranks(missing) if missing else "any rank"
            return f"rank {receiver} asked for a message from {source} on {receiver_log.label} that was never sent"
        if surplus:
            senders = name_ranks(sender for sender, count in unclaimed.items() if count)
            return f"{senders} sent a message on {receiver_log.label} that rank {receiver} never received"
    return None
