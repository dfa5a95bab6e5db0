"""The sentences that a check adds to its verdict. Each member's name is its code, and its value a format string."""

from enum import StrEnum

from rankwise.records.clues import SECOND_LAUNCH


class Message(StrEnum):
    """What a failing verdict says of its cause."""

    OVERSIZED = "a rank needs {peak} at its peak, above the limit of {limit}\nthe peak holds {parts}"
    NONDETERMINISTIC = "two runs of the plain model disagree"
    UNEQUAL_REPLICAS = "replicas start from different values: does a seed depend on the rank?"
    BUILDS_DIFFER = "build() gives the dp ranks different weights, and FSDP joins a shard of each"
    SUM_ON_PURPOSE = "if that sum is meant, hold the gradients against one process with --reference joined"
    BROKEN_TIE = "the tie between {names} was broken"
    HARMFUL_CASTS = (
        "FSDP casts floating-point inputs to the parameters' dtype, and that alone moves these by more than rounding;\n"
        "pass positions and time steps as integers, or set cast_forward_inputs=False"
    )
    ALL_NONFINITE = "every {kind} of the plain model is NaN or Inf"
    NO_TENSORS = "the model gave no tensor to compare"
    SETS_WEIGHTS_ITSELF = "parallelize() sets weights itself"
    # Stored signatures hold the text of an `error`, such as the three above and the next two.
    NOTHING_SHARDED = "nothing was sharded: no parameter or input is a DTensor on the {axis} axis"
    NOTHING_RECOMPUTED = "checkpointing recomputed nothing"
    NOTHING_EXECUTED = "{device} executed nothing"
    PARTLY_WARM_CACHE = (
        "ranks that compile issue {cold} collectives for that, and ranks that load the graphs from the cache {warm}."
        " So the job hangs when only some ranks find their cache warm, as after a node was replaced;\n"
        "set TORCHINDUCTOR_AUTOGRAD_CACHE=0"
    )
    RAN_IN_EAGER = "{module} ran in eager: {reason}"
    RAN_PARTLY_IN_EAGER = "the model ran partly in eager: {reason}"
    RECOMPILED = "a dynamic size compiled again; failed guard: {guards}"
    RECOMPILED_ALIKE = "{module} compiled again for inputs of equal shapes; failed guard: {guards}"
    NO_SYMBOLIC_INPUT = "sizes changed, but no graph had a symbolic input"


class Note(StrEnum):
    """How a check judged, and what it left open."""

    RANDOMNESS_OFF = (
        "randomness: the recipe changes the draws, so parallel was compared with the reference with randomness off,"
        " and compiled with parallel with it on"
    )
    RANDOMNESS_ON = "randomness: on, with the same seed in every stage"
    WEIGHTED_LOSSES = (
        "inputs() gave dp ranks the same batch, so their losses were weighted from 0.5 to 1.5 to tell their gradients"
        " apart"
    )
    DONE_BY_CASE = "the case itself {done} the model, so the recipe did not do that again"
    REDUCED_BY_CASE = "the reduction of gradients was left to the case"
    REFERENCES_ON_CPU = "the references ran on the CPU, and TF32 was off: {why}"
    NO_FLOAT64 = "the working dtype stands in for float64 ({why})"
    MIXED_PRECISION = "parts of the model compute in half precision or TF32; bfloat16's limits apply to what they reach"
    IDLE_AUTOCAST = "context()'s autocast is for another device, and had no effect on {device}"
    PLAN_NOT_CHECKED = "the mesh has one tp rank, so TP was left out, and the plan was not checked{why}"
    COMMUNICATES = "the model uses its process group, which in the reference holds the dp ranks"
    SHAPES_NOT_EXERCISED = (
        "dynamic shapes were not exercised: that takes {count} different sizes, above 1, of a dimension"
    )
    FALLBACKS = "operators that fell back from {device}: {operators}"
    CACHE_IS_THE_CAUSE = SECOND_LAUNCH
    AS_WRITTEN = "the case shards and compiles by itself, so it ran as written; give --ac to add recomputation"
    NO_GRADIENTS = "nothing got a gradient, so backward was not checked"
    SLICES_NOT_SAVED = "no checkpoint was saved and loaded, since plain slices need checkpoint code of their own"
    NOT_SAVED = "a simulation saves and loads no checkpoint"
    JOINED = "the gradients were held against one process that got all ranks' batches"
    NOT_JOINED = "not checked: that the loss and the gradients are those of one process; add --reference joined"
    # The first of these starts each of the others.
    ZERO_GRADIENTS = "{count} gradients, such as {name}, are zero in the reference on every call"
    WEIGHTS_MOVED = "{zero}, so the weights were moved"
    ALSO_ON_MOVED_WEIGHTS = "{zero}, so all calls were also checked on slightly moved weights"
    STILL_ZERO = "{zero}, even on moved weights, which hides any scaling"
    MOVED_WEIGHTS_NOT_JUDGED = "{zero}, which hides any scaling, and moved weights could not be judged: {why}"
