"""The notes in a check's verdict: how it judged, and what it left open."""

from rankwise.judge.compare import Comparison
from rankwise.judge.shard import Key
from rankwise.judge.tally import has_tensors, is_all_nonfinite
from rankwise.parity.plan import Plan
from rankwise.parity.setup import Setup
from rankwise.records.findings import TensorKind
from rankwise.records.verdict import Proof


def nothing_to_compare(comparison: Comparison) -> str | None:
    """Why agreement would show nothing, if that is so."""
    for kind in (TensorKind.OUTPUT, TensorKind.GRAD):
        if is_all_nonfinite(comparison, kind):
            return f"every {kind} of the plain model is NaN or Inf"
    return None if has_tensors(comparison) else "the model gave no tensor to compare"


def notes_on(setup: Setup, plan: Plan, proof: Proof) -> list[str]:
    """The notes that any verdict gets."""
    recipe, layout = setup.recipe, setup.world.layout
    notes = []
    if plan.recipe_changes_draws:
        notes.append(
            "randomness: the recipe changes the draws, so parallel was compared with the reference with"
            " randomness off, and compiled with parallel with it on"
        )
    elif plan.behaviour.is_random:
        notes.append("randomness: on, with the same seed in every stage")
    if proof.weighted_losses:
        notes.append(
            "inputs() gave dp ranks the same batch, so their losses were weighted from 0.5 to 1.5 to tell their"
            " gradients apart"
        )
    if proof.by_case:
        notes.append(f"the case itself {' and '.join(proof.by_case)} the model, so the recipe did not do that again")
    if recipe.data_parallel == "none" and layout.data_ranks > 1 and not plan.done_by_case.data_parallel:
        notes.append("the reduction of gradients was left to the case")
    if setup.gpu_shortage:
        notes.append(f"the references ran on the CPU, and TF32 was off: {setup.gpu_shortage}")
    if plan.why_no_float64:
        notes.append(f"the working dtype stands in for float64 ({plan.why_no_float64})")
    if plan.precision.mixed:
        notes.append("parts of the model compute in half precision or TF32; bfloat16's limits apply to what they reach")
    if setup.autocast.is_idle:
        notes.append(f"context()'s autocast is for another device, and had no effect on {setup.world.device.type}")
    if setup.case.tp_plan and layout.tensor_ranks == 1:
        notes.append(f"the mesh has one tp rank, so the TP plan was not checked{setup.case.why_no_tp(2)}")
    if plan.behaviour.communicates:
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
    """The notes that only a pass gets."""
    if setup.world.layout.data_ranks == 1 or setup.recipe.eval:
        return []
    if setup.recipe.reference == "joined":
        return ["the gradients were held against one process that got all ranks' batches"]
    if setup.case.loss or plan.behaviour.communicates:
        return ["not checked: that the loss and the gradients are those of one process; add --reference joined"]
    return []
