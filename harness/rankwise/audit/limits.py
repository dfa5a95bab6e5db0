"""Every number that decides an audit's verdict, with its derivation. Those for tensors are in `judge/rule.py`."""

import math

# How far an audit goes. None of it depends on the machine's speed.

# The first step may be special, and the second is the first with optimizer state. The third shows that this is kept.
MIN_STEPS = 3
# Enough for a warm-up to move the rate, and for a shortened epoch with its evaluation and its save.
DEFAULT_STEPS = 50
DISK_BUDGET = 4 << 30
# A healthy audit takes up to 12 runs. Each of three comparisons may need 2 × 6 more to confirm a suspect.
MAX_RUNS = 12 + 3 * 12
# Once a fault is known: two runs for its place, and those of a healthy audit but its first two.
RUNS_AFTER_A_FAULT = 2 + 10
# A scaler halves its scale at each skip. That takes it from float32's largest number to below 1e-6.
MAX_SKIPPED_STEPS = 150
# An optimizer may step rarely: a GAN's generator once in 5 steps, lazy regularisation once in 16.
STEPS_FOR_A_RARE_OPTIMIZER = 20
# A rank may be in the midst of a step that another has ended. One that is further behind is not stepping with it.
STEPS_BEHIND = 2
# A search for the largest batch takes a backward for each try. No accumulation has thousands of micro-batches.
MAX_BACKWARDS_WITHOUT_OPTIMIZER, MAX_BACKWARDS_WITHOUT_STEP = 50, 5000
# Compiling counts as progress for so many timeouts on end: 100 minutes by default, which a large model may need.
BUSY_TIMEOUTS = 10

# Numbers that are equal but for rounding.

# A rate may have been a float32 tensor in one run: ten times that format's last place.
RATE_TOLERANCE = 1e-6
# Equal gradients give equal steps, but for an optimizer's own kernels: the scaling that the rule always catches.
UPDATE_TOLERANCE = 1e-3
# An evaluation's noise is not measured. In half precision, 40 layers that each add the rule's floor give this.
EVALUATION_TOLERANCE_IN_LOW_PRECISION = 0.05
# Two vectors at a module are the same within 20 times the rule's floor, or 13 in half precision: one is a small sample.
TAP_TOLERANCE, TAP_TOLERANCE_IN_LOW_PRECISION = 2e-4, 0.1
# A few vectors hold a ReLU or an argmax that rounding has flipped. A fault touches more than this fraction.
UNMATCHED_VECTORS = 0.02
# A step outlasts rounding if it is the rule's multiple of noise times a weight's last place.
LAST_PLACES_OF_A_STEP = 4
# Rounding to the nearest moves a weight by a quarter of its last place, on average.
ROUNDING_IN_LAST_PLACE = 0.25
# A suspect in every step needs no confirmation if its error is a tenth of it, which the rule calls gross, or ten times
# further beyond what is allowed than the rule asks of a gross error.
FAR_OFF_FRACTION, FAR_OFF_MULTIPLE = 0.1, 1000
# A factor fits a count within the scaling that the rule catches in half precision. That tells 7 ranks from 8.
FACTOR_FIT = 0.02
# A clipped norm is a number of two digits within three times the rule's floor. One norm in 300 is so by chance.
CLIPPED_WITHIN = 3e-5


def step_tolerance(gradient_error: float) -> float:
    """How far two steps may differ whose gradients differ by that fraction.

    Adam divides each element by its own size, so the fraction that lies within the error of zero may change its sign.
    Each of those is then off by twice its size.
    """
    return 2 * math.sqrt(gradient_error)


# Chance.

# An audit tests up to a thousand pairs of ranks, and may raise a false alarm once in a thousand audits.
SIGNIFICANCE = 1e-6
# That same risk, for what is tested once in an audit.
SIGNIFICANCE_OF_ONE_TEST = 1e-3
# A row that comes three times makes three equal pairs, so pairs are no independent trials. A rate must exceed that.
OVERLAP_MULTIPLE = 3
# Twelve rows repeat their order by chance once in 12! epochs, which is far below SIGNIFICANCE.
ROWS_FOR_AN_ORDER = 12
# Starting weights: six standard errors are 2e-9, which leaves room for 1,000 tensors with a mean and a spread each.
# In a tensor of about eight elements the tails are those of Student's t, and need twice as many.
STANDARD_ERRORS, SMALL_TENSOR = 6, 8
# In a large tensor, a cast to bfloat16 or a truncation at three spreads (1.3%) is beyond chance too, and no fault.
LEAST_EFFECT = 0.02

# Saves.

# A save holds each trained weight, in a format that is at most four times narrower than float32.
LEAST_FRACTION_OF_WEIGHTS = 0.25
# Replicas were averaged if they came to their mean within this fraction of their distance from it. Sent in bfloat16,
# a weight is off by 0.2%, which is a tenth of a step that moves it by 2%.
AVERAGED_WITHIN = 0.1
