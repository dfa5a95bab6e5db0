"""Why a check fails, and the hints that go with it. This is the one place that puts them into words."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from rankwise.records.clues import SECOND_LAUNCH


class Cause(Enum):
    """Each value is a sentence, with a slot for each fact."""

    NONFINITE_START = "training starts from weights that are not finite: is one never initialised?"
    NONFINITE_INPUT = "the model's {argument} has NaN"
    NONFINITE_GRADIENTS = "the gradients are not finite"
    NONFINITE_UPDATE = "the optimizer turned finite gradients into weights that are not"
    ALWAYS_SKIPPED = "the GradScaler skipped all {steps} steps: the gradients are not finite at any scale"

    RANK_NEVER_STEPS = "{ranks} ran backward, but did not step as the others did"
    NO_OPTIMIZER = "parameters get gradients, but no optimizer holds them"
    OPTIMIZER_TOO_EARLY = f"{NO_OPTIMIZER}: was the optimizer made before they were sharded or replaced?"
    OPTIMIZER_NEVER_STEPS = "parameters get gradients, but their optimizer never stepped in {steps} steps"
    ZEROED = "the gradients are zero or None at every step: does zero_grad come between backward and the step?"
    NOT_MOVED = "weights with a gradient and a learning rate have not moved"
    STALE_MASTERS = "the master weights move, but the model's own do not: are the masters copied back?"

    OTHER_START = "replicas start from different weights: is a seed per rank, or a broadcast missing?"
    NEVER_SYNCHRONISED = "replicas step with different gradients: they were never synchronised"
    NO_LONGER_SYNCHRONISED = "replicas step with different gradients, though they agreed for {agreed} steps"
    UNFROZEN_LATER = (
        "parameters that were unfrozen later are not synchronised: the wrapper was made while they were frozen"
    )
    OTHER_RATES = "replicas have different learning rates, {low:.4g} and {high:.4g}"
    OTHER_STATE = "replicas have different optimizer state ({state})"
    OTHER_STEPS = "replicas took different steps from equal gradients"

    GROUP_GETS_OTHER_ROWS = (
        "the ranks of one tensor-parallel group got different data, though its plan says that the input is"
        " replicated: is it split by the global rank?"
    )
    SAME_ROWS = "data-parallel ranks train on the same rows: is there no DistributedSampler, or one seed for all?"
    OVERLAPPING_ROWS = (
        "{shared} of {rows} rows went to more than one data-parallel rank within an epoch: does each rank shuffle or"
        " split the data in its own way?"
    )
    ORDER_REPEATS = "a shuffled epoch has the order of the one before: is set_epoch called?"

    SECOND_LAUNCH_FAILS = "a second launch fails: {error}"
    GRADIENTS = "the gradients differ from those {reference}"
    LOST_GRADIENTS = "no gradient reaches {count}, such as {name}"
    BUFFERS = "buffers or frozen weights differ from those {reference}"
    RATE = "the learning rate is {rate:.4g}, but {expected:.4g} {reference}"
    UPDATES = "equal gradients gave another step: are the optimizer's settings the same?"
    MODE = "{module} is in {mode} mode, but in {expected} mode {reference}"
    OTHER_MODULE = "{module}, which no optimizer holds, differs from the one {reference}: is it updated as often?"
    EVALUATION = "the same rows give other outputs in evaluation than {reference}"
    UNLIKE_START = (
        "the starting weights are not drawn like the reference's: {name} has a mean of {mean:.3g} and a spread of"
        " {spread:.3g}, against {expected_mean:.3g} and {expected_spread:.3g}"
    )

    RESUME_WEIGHTS = "the weights after the resume from {file} are not those that were trained"
    RESUME_STATE_ZERO = "the optimizer's {state} is zero after the resume from {file}"
    RESUME_STATE = "the optimizer's {state} has changed in the resume from {file}"
    RESUME_MODULE = "{name} has changed in the resume from {file}"
    RESUME_RATE = "after the resume from {file}, the learning rate is {rate:.4g}, and was {expected:.4g}"
    RESUME_STEP = "after the resume from {file}, the same state and rows give another step: is a counter lost?"
    ROWS_AGAIN = "after the resume from {file}, {rows} rows of this epoch come again"
    OTHER_ROWS = "after the resume from {file}, training goes on with other rows than it would have"

    # Hints.
    SUM_OVER_RANKS = "a sum over the {ranks} ranks where a mean was meant?"
    DIVIDED_BY_RANKS = "divided by the {ranks} ranks once too often?"
    LOSS_TIMES_RANKS = "the loss itself is {ranks} times as large: is it multiplied by the number of ranks?"
    SUM_OVER_MICROBATCHES = "a step has {count} times as many micro-batches: is the loss not divided by their number?"
    DIVIDED_BY_MICROBATCHES = "divided by the {count} micro-batches once too often?"
    SHORT_WINDOW = "this step has {count} of the usual {usual} micro-batches: is its loss still divided by {usual}?"
    CLIPPED_PER_RANK = "the reference clips the norm to {limit:.3g}; here it is {norm:.3g}: does each rank clip alone?"
    CLIPPED_OTHERWISE = "the gradients' norm is {norm:.3g}, against {expected:.3g}, and {who} was clipped to that"
    RATE_TIMES_RANKS = "is the learning rate multiplied by the {ranks} ranks?"
    SCHEDULE_RUNS_FAST = "the schedule runs {times} times as fast: does it step once for each {unit}?"
    TIE = "{names} are one tensor {tied}, but not {untied}"
    INPUT_DIFFERS = "first wrong: the model's {argument}, on {ranks}"
    LABELS_DIFFER = "first wrong: the labels; the model's outputs agree"
    LOSS_DIFFERS = "first wrong: the loss or its labels, on {ranks}; the model's outputs agree"
    LOSS_IS_SCALED = "first wrong: the scale of the loss; every module's forward and backward agree"
    AFTER_BACKWARD = "all modules agree, so look between backward and the step: at the reduction or the clipping"
    IN_COMPILED_FUNCTION = "first wrong: inside the compiled function {function}"
    CACHE = SECOND_LAUNCH
    LOCATION = "{place}"
    PLACE = "{place}, on {ranks}"


@dataclass(frozen=True)
class Statement:
    """A cause or a hint, and its facts."""

    cause: Cause
    facts: Mapping[str, object] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.cause.value.format(**self.facts)


def say(cause: Cause, **facts: object) -> Statement:
    return Statement(cause, facts)
