"""What a stage has shown so far, and the notes that a verdict makes of it."""

from dataclasses import dataclass, field

from rankwise.parity.judge.compare import Comparison
from rankwise.parity.judge.piece import Key
from rankwise.parity.plan import Plan
from rankwise.parity.setup import Setup
from rankwise.records.verdict import Finding, Proof, StepRecord


@dataclass
class Tally:
    tensors: int = 0
    # The tensor that came closest to its limit, after the fraction of it that it used.
    worst: tuple[float, Finding] | None = None
    noisy: dict[str, None] = field(default_factory=dict)
    # Each gradient, and whether the reference's was ever anything but zero.
    nonzero: dict[Key, bool] = field(default_factory=dict)
    steps: list[StepRecord] = field(default_factory=list)

    @property
    def zero_gradients(self) -> list[Key]:
        return [key for key, nonzero in self.nonzero.items() if not nonzero]

    def add(self, comparison: Comparison) -> None:
        self.tensors += sum(judged.measure.is_tensor for judged in comparison.values())
        for key, judged in comparison.items():
            if judged.measure.noisy and key.kind not in ("weight", "saved"):
                self.noisy[str(key)] = None
            if key.is_gradient and judged.measure.size is not None:
                self.nonzero[key] = self.nonzero.get(key, False) or judged.nonzero
            if judged.measure.ratio > (self.worst[0] if self.worst else 0):
                self.worst = judged.measure.ratio, judged.finding(key)


def nothing_to_compare(comparison: Comparison) -> str | None:
    """Agreement shows nothing where the reference itself gives nothing to agree with."""
    for kind in ("output", "grad"):
        floats = [
            j.measure
            for key, j in comparison.items()
            if key.kind == kind and _is_float(j.measure.eager, j.measure.noisy)
        ]
        if floats and not any(measure.informative for measure in floats):
            return f"every {kind} of the plain model is NaN or Inf"
    if not any(judged.measure.is_tensor for judged in comparison.values()):
        return "the model gave no tensor to compare"
    return None


def has_gradients(comparison: Comparison) -> bool:
    return any(key.is_gradient and judged.measure.is_tensor for key, judged in comparison.items())


def _is_float(noise: float | None, noisy: bool) -> bool:
    return noise is not None or noisy


def notes_on(setup: Setup, plan: Plan, proof: Proof) -> list[str]:
    recipe, layout, notes = setup.recipe, setup.world.layout, []
    if plan.recipe_changes_draws:
        notes.append(
            "randomness: the recipe changes the draws, so parallel was compared with the reference with"
            " randomness off, and compiled with parallel with it on"
        )
    elif plan.draws:
        notes.append("randomness: on, with the same seed in every stage")
    if proof.weighted_losses:
        notes.append(
            "inputs() gave dp ranks the same batch, so their losses were weighted from 0.5 to 1.5 to tell their"
            " gradients apart"
        )
    if proof.by_case:
        notes.append(f"the case itself {' and '.join(proof.by_case)} the model, so the recipe did not do that again")
    if recipe.data_parallel == "none" and layout.data_ranks > 1 and not setup.done.data_parallel:
        notes.append("the reduction of gradients was left to the case")
    if setup.gpu_shortage:
        notes.append(f"the references ran on the CPU, and TF32 was off: {setup.gpu_shortage}")
    if plan.no_float64:
        notes.append(f"the working dtype stands in for float64 ({plan.no_float64})")
    if plan.precision.in_parts:
        notes.append("parts of the model compute in half precision or TF32; bfloat16's limits apply to what they reach")
    if setup.idle_autocast:
        notes.append(f"context()'s autocast is for another device, and had no effect on {setup.world.device.type}")
    if setup.case.tp_plan and layout.tensor_ranks == 1:
        notes.append(f"the mesh has one tp rank, so the TP plan was not checked{setup.case.why_no_tp(2)}")
    if plan.communicates:
        notes.append("the model uses its process group, which in the reference holds the dp ranks")
    if proof.dynamic_shapes == "not exercised":
        needed = "two" if recipe.dynamic == "on" else "three"
        notes.append(f"dynamic shapes were not exercised: that takes {needed} different sizes, above 1, of a dimension")
    if proof.fallbacks:
        notes.append(f"operators that fell back from {recipe.device}: {', '.join(proof.fallbacks)}")
    return notes


def zero_gradients_note(keys: list[Key], why: str) -> str:
    return f"{len(keys)} gradients, such as {keys[0].name}, are zero in the reference on every call, {why}"


def limits_of_a_pass(setup: Setup, plan: Plan) -> list[str]:
    recipe, notes = setup.recipe, []
    if setup.world.layout.data_ranks > 1 and not recipe.eval:
        if recipe.reference == "joined":
            notes.append("the gradients were held against one process that got all ranks' batches")
        elif setup.case.loss or plan.communicates:
            notes.append(
                "not checked: that the loss and the gradients are those of one process; add --reference joined"
            )
    return notes
