"""Clues: what a check saw happen that points to a known bug."""

from enum import StrEnum

# What `check` and `audit` say of a fault with the clue `SHARED_CACHE`.
SECOND_LAUNCH = (
    "the compile cache is the cause: the first launch is right, and a later one loads a graph that was compiled for"
    " another rank or block. Set TORCHINDUCTOR_AUTOGRAD_CACHE=0, or, where ranks differ, give each its own"
    " TORCHINDUCTOR_CACHE_DIR"
)


class Clue(StrEnum):
    """known_bugs.toml matches these texts."""

    PENDING_INPUT = "a pending collective entered a compiled block"
    BACKWARD_DREW = "backward drew random numbers"
    BROKEN_TIE = "only tied weights are wrong, and their tie is broken"
    UNTIED_BY_PLAN = "tensor parallelism broke a tie"
    UNTIED_BY_SHARDING = "data parallelism broke a tie"
    SHARED_CACHE = "a second launch loaded the ranks' shared compile cache"
    PARTLY_WARM_CACHE = "the compiler issues collectives that a warm cache leaves out"
    SOME_REUSED_A_GRAPH = "shards are uneven, and only some ranks compiled anew"
    EMPTY_SHARD = "some ranks have an empty shard"
