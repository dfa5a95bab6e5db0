"""Find out whether FSDP's casts of the inputs do harm by themselves, as they do to positions above 256 in bfloat16.

Both references make those casts, so that they do not count as noise. Here float64 also runs without them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from rankwise.internals.modes import rounded
from rankwise.internals.trees import tensors
from rankwise.judge.compare import findings_in
from rankwise.judge.rule import HALF
from rankwise.judge.yardstick import Yardstick
from rankwise.parity.factory import ModelFactory, PlainOptions
from rankwise.parity.iterations import Iteration
from rankwise.parity.judging import DistributedJudge
from rankwise.parity.runs.reference import References
from rankwise.records.findings import Finding

# A cast is harmful if it alone moves a tensor by 3%, which is more than bfloat16's usual rounding.
_LIMITS = replace(HALF, floor=0.03, suspect_scaling=0.03)
# It must do so on this many sets of nudged numbers too: one ReLU input that changes sign is an accident.
_ROUNDS = 4


@dataclass(frozen=True)
class HarmfulCasts:
    """The first iteration in which the casts do harm, and the tensors that they move."""

    iteration: Iteration
    findings: tuple[Finding, ...]


def find_harmful_casts(
    factory: ModelFactory,
    judge: DistributedJudge,
    references: References,
    iterations: Sequence[Iteration],
    enter: Callable[[Iteration], None],
) -> HarmfulCasts | None:
    """A collective. It runs nothing unless some cast has lost information."""
    if not _some_cast_is_lossy(factory):
        return None
    uncast_inputs = factory.reference(PlainOptions(float64=True, casts_inputs=False))
    uncast_weights = factory.reference(PlainOptions(float64=True, casts_weights=False))

    def harmed(iteration: Iteration) -> dict[str, Finding]:
        """What the casts move much further than rounding the weights does, and than the working dtype does."""
        moved = []
        for ordinary in (uncast_weights, references.working):
            yardstick = Yardstick(ordinary.table(iteration), references.exact.table(iteration), agrees_with=("exact",))
            findings = findings_in(judge.compare(uncast_inputs.table(iteration).shards(), yardstick, _LIMITS))
            # Rounding an input may rightly move an argmax, which has no figures.
            moved.append({each.label: each for each in findings if (each.error or 0) > (each.allowed or 0)})
        uncast_inputs.forget()
        uncast_weights.forget()
        beyond_weights, beyond_dtype = moved
        return {label: finding for label, finding in beyond_dtype.items() if label in beyond_weights}

    try:
        for iteration in iterations:
            enter(replace(iteration, label=f"{iteration.label} without FSDP's casts"))
            if uncast_inputs.try_to_run(iteration) or uncast_weights.try_to_run(iteration):
                return None
            found = harmed(iteration)
            for number in range(1, _ROUNDS + 1):
                if not found:
                    break
                again = replace(iteration, round=number)
                still = harmed(again)
                found = {label: finding for label, finding in found.items() if label in still}
                references.forget(again)
            if found:
                return HarmfulCasts(iteration, tuple(found.values()))
        return None
    finally:
        uncast_inputs.forget()
        uncast_weights.forget()


def _some_cast_is_lossy(factory: ModelFactory) -> bool:
    setup = factory.setup
    dtype = setup.precision_policy.overall if setup.is_fsdp else None
    inputs = [tensor for _, tensor in tensors(setup.calls.calls) if tensor.is_floating_point()]
    loses_inputs = dtype is not None and any(not torch.equal(rounded(tensor, dtype), tensor) for tensor in inputs)
    return any(setup.world.all_gather(loses_inputs or bool(factory.input_casts.lossy)))
