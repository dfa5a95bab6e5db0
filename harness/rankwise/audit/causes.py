"""Why a check fails, does not apply or cannot tell, and the hints. This is the one place that puts them into words."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from rankwise.records.clues import SECOND_LAUNCH


class Cause(Enum):
    """Why a check fails. Here and below, each value is a sentence with a slot for each fact."""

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

    FELL_BACK = "{function} was given to torch.compile, but ran in eager: {reason}"
    RECOMPILE_LIMIT = "{function} compiled again until Dynamo's limit, and then ran in eager; the guard: {guard}"
    SECOND_LAUNCH_FAILS = "a second launch fails: {error}"
    GRADIENTS = "the gradients differ from those {reference}"
    LOST_GRADIENTS = "no gradient reaches {count}, such as {name}"
    BUFFERS = "buffers or frozen weights differ from those {reference}"
    RATE = "the learning rate is {rate:.4g}, but {expected:.4g} {reference}"
    UPDATES = "equal gradients gave another step: are the optimizer's settings the same?"
    UPDATES_AFTER_REDUCING = "the optimizer reduces the gradients itself, and takes another step than the reference"
    MODE = "{module} is in {mode} mode, but in {expected} mode {reference}"
    OTHER_MODULE = "{module}, which no optimizer holds, differs from the one {reference}: is it updated as often?"
    EVALUATION = "the same rows give other outputs in evaluation than {reference}"
    SHORT_EPOCH = "an epoch ends after {steps} steps, and after {expected} {reference}: are the rows sharded twice?"
    OTHER_OUTPUTS = "{module}, which no optimizer holds, gives other outputs for the same rows than {reference}"
    UNLIKE_START = (
        "the starting weights are not drawn like the reference's: {name} has a mean of {mean:.3g} and a spread of"
        " {spread:.3g}, against {expected_mean:.3g} and {expected_spread:.3g}"
    )

    RESUME_FAILS = "the script fails after it has read its own save {file}: {error}"
    RESUME_WEIGHTS = "the weights after the resume from {file} are not those that were trained"
    RESUME_STATE_ZERO = "the optimizer's {state} is zero after the resume from {file}"
    RESUME_STATE = "the optimizer's {state} has changed in the resume from {file}"
    RESUME_SCALER = "after the resume from {file}, the GradScaler's {state} is {value:g}, and was {expected:g}"
    RESUME_MODULE = "{name} has changed in the resume from {file}"
    RESUME_RATE = "after the resume from {file}, the learning rate is {rate:.4g}, and was {expected:.4g}"
    RESUME_STEP = "after the resume from {file}, the same state and rows give another step: is a counter lost?"
    ROWS_AGAIN = "after the resume from {file}, {rows} rows of this epoch come again"
    OTHER_ROWS = "after the resume from {file}, training goes on with other rows than it would have"


class Hint(Enum):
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
    NO_PLACE = "no first wrong place was found: the modules' outputs agree, and so do the gradients that they pass on"
    IN_COMPILED_FUNCTION = "first wrong: inside the compiled function {function}"
    CACHE = SECOND_LAUNCH
    LOCATION = "{place}"
    PLACE = "{place}, on {ranks}"


class Lack(Enum):
    """Why a check does not apply."""

    SKIPPED = "skipped"
    ONE_RANK = "one rank has no replicas"
    LOCAL_SGD = "the ranks train apart and average their weights now and then, as in local SGD"
    NO_DATA_PARALLELISM = "there are no data-parallel ranks, and no second shuffled epoch was seen"
    NOT_COMPILED = "nothing was compiled"
    NOT_RECOMPUTED = "no activations were recomputed"
    NO_REFERENCE = "give --against, with the same training in one process"
    NO_SAVE = "the script saved nothing before its step {step}"
    SAVE_NOT_READ = "it saved {file} but did not read it; give --resume-with"
    ONLY_A_CACHE = "it read {file} again, but that holds none of its weights; if it can resume, give --resume-with"
    NO_RESTART = "it saved {file}, but did not train again on those files ({error}); give --resume-with"


class Obstacle(Enum):
    """Why a check that applies cannot tell."""

    SCRIPT_FAILED = "the script failed"
    RUN_FAILED = 'the run "{run}" failed: {error}'
    OUT_OF_MEMORY = 'the run "{run}" ran out of memory; try a smaller batch'
    NO_RUN = "{error}"
    RUN_LIMIT = "the audit has reached its limit of {runs} runs"
    PERHAPS_THE_CUT = "it differs in a way that shorter epochs could cause; give --steps"
    OTHER_CUT = "the two commands' epochs could not be shortened alike"

    OTHER_MEANS = "{count}, such as {name}, are trained by something that is no torch.optim.Optimizer"
    NOT_YET_STEPPED = "the optimizer of {name} has not stepped in {steps}; give --steps {needed}"
    STRAYS = (
        "{count} of an optimizer's tensors are in no module, and are no copy of a parameter; audit takes master"
        " weights only if each has its parameter's shape and starting values"
    )
    ZERO_RATE = "the learning rate was 0 in all {steps} steps, so nothing was trained; does the scheduler step?"
    REJOINED = "replicas part, and at step {step} get equal weights that are not their mean; is that meant?"
    NO_ROWS = "no module was called with a batch of tensors"
    SAME_ROWS_OTHER_LOSSES = (
        "{ranks} give the model the same rows, but have other losses; if each takes its own part of them inside the"
        " model, give --skip data"
    )

    COMPILE_STAYS_ON = "compile could not be switched off; does the script set a stance of its own?"
    RECOMPUTATION_STAYS_ON = "recomputation could not be switched off: no call of it was bypassed"
    NEEDS_COMPILE = "recomputation cannot be switched off in compiled code, and the script needs compile"
    RANDOMNESS_STAYS_ON = (
        "the model draws random numbers, which cannot be switched off while it is compiled or recomputed"
    )
    TRAINS_APART = "the ranks train apart, as in local SGD, which one process does not"
    OWN_TENSOR = "{name} is each rank's own; give each a name of its own in both commands, or --ignore it"
    OTHER_NAMES = "the names of the trained parameters do not match: {difference}"
    NO_SLICES = (
        "{name} has shape {shape}, and {expected} in the reference, and the ranks' tensors are no slices of that"
    )
    UNPROVEN_JOIN = (
        "{name} is sliced by hand, and neither the starting weights nor the first loss prove how its slices join;"
        " give both commands the same starting weights"
    )
    NO_FINITE_START = "no starting weight is finite"
    NO_FINITE_STEP = "no step has finite gradients in both runs"
    ENDED_EARLY = "the run {reference} ended after {steps}"

    OTHER_BATCH = "the global batch has {rows} rows, and {expected} in the reference; give both the same"
    OTHER_LAST_BATCH = "the epoch's last step has {rows} rows, and {expected} in the reference"
    OTHER_EPOCH_ENDS = "the two commands end their epochs at different steps"
    UNSEEDED = "{what} differs between two runs in step {step}: the script must draw the same data; give it a seed"
    NO_SOURCE = "{difference}: it comes from no data loader, and from no draw of torch's that could be replayed"
    UNPICKLABLE = "{difference}: the loader's samples cannot be pickled, so they were not replayed"
    OTHER_LOADER = "{difference}: the reference's loader could not be given the command's samples"
    COLLATE_DRAWS = "{difference}: the collate function draws random numbers, which replay does not reach"
    LIBRARY_DRAWS = "{difference}: {library} draws other numbers in the two commands, which replay does not reach"
    UNEVEN_DRAWS = "{difference}: the draws of {function} at {line} do not come row by row, as in sampled generations"

    NO_RESUME = "--resume-with did not resume: {why}"
    DID_NOT_GO_ON = "it read {file}, but did not train again ({error}); give --resume-with, or skip the check"
    SECOND_SAVE = "one save resumes, but the one after step {step} does not: {why}"
    LOADED_LATE = "it loads {file} only after a backward and a step on gradients of zero; set those without a backward"
    STATE_OF_OTHER_RANKS = "each rank has its own {name}, which cannot be followed to another number of ranks"
    NO_ROWS_AFTER_RESUME = "no rows were seen after the resume; a model that is called inside compiled code hides them"
    OTHER_BATCH_AFTER_RESUME = "the resumed run has {rows} rows in a step, and not {expected}; none of them come again"
    EPOCH_FROM_LENGTH = (
        "after the resume from {file}, the next epoch has another order. Either its number is lost, or the script"
        " works it out from the data set's length, which the shortened epoch misleads; give --steps to reach a save"
    )


@dataclass(frozen=True)
class Statement:
    """One of those sentences, and its facts."""

    cause: Cause | Hint | Lack | Obstacle
    facts: Mapping[str, object] = field(default_factory=dict)

    def __str__(self) -> str:
        return str(self.cause.value).format(**self.facts)


def say(cause: Cause | Hint | Lack | Obstacle, **facts: object) -> Statement:
    return Statement(cause, facts)
