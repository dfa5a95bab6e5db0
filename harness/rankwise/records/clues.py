"""Clues: what a check saw happen that points to a known bug."""

from enum import StrEnum


class Clue(StrEnum):
    """known_bugs.toml matches these texts."""

    PENDING_INPUT = "a pending collective entered a compiled block"
    BACKWARD_DREW = "backward drew random numbers"
    BROKEN_TIE = "only tied weights are wrong, and their tie is broken"
    UNTIED_BY_PLAN = "tensor parallelism broke a tie"
    UNTIED_BY_SHARDING = "data parallelism broke a tie"
