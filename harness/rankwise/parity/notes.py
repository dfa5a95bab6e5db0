"""Choose the notes of a check's verdict."""

from rankwise.judge.compare import Comparison
from rankwise.judge.shard import Key
from rankwise.judge.tally import has_tensors, is_all_nonfinite
from rankwise.parity.plan import Plan
from rankwise.parity.runs.recipe import DoneByCase
from rankwise.parity.setup import Setup
from rankwise.parity.wording import Message, Note
from rankwise.records.findings import TensorKind
from rankwise.records.verdict import Proof


def nothing_to_compare(comparison: Comparison) -> str | None:
    """Why agreement would show nothing, if that is so."""
    for kind in (TensorKind.OUTPUT, TensorKind.GRAD):
        if is_all_nonfinite(comparison, kind):
            return Message.ALL_NONFINITE.format(kind=kind)
    return None if has_tensors(comparison) else Message.NO_TENSORS


def notes_on(setup: Setup, plan: Plan, proof: Proof) -> list[str]:
    """The notes that any verdict of a real check gets."""
    notes: list[str] = []
    if plan.recipe_changes_draws:
        notes.append(Note.RANDOMNESS_OFF)
    elif plan.behaviour.is_random:
        notes.append(Note.RANDOMNESS_ON)
    if proof.weighted_losses:
        notes.append(Note.WEIGHTED_LOSSES)
    notes += notes_on_the_recipe(setup, plan.done_by_case, proof)
    if setup.gpu_shortage:
        notes.append(Note.REFERENCES_ON_CPU.format(why=setup.gpu_shortage))
    if plan.why_no_float64:
        notes.append(Note.NO_FLOAT64.format(why=plan.why_no_float64))
    if plan.precision.mixed:
        notes.append(Note.MIXED_PRECISION)
    if plan.behaviour.communicates:
        notes.append(Note.COMMUNICATES)
    if proof.fallbacks:
        notes.append(Note.FALLBACKS.format(device=setup.recipe.device, operators=", ".join(proof.fallbacks)))
    return notes


def notes_on_the_recipe(setup: Setup, done: DoneByCase, proof: Proof) -> list[str]:
    """The notes that a simulation's verdict gets too."""
    recipe, layout = setup.recipe, setup.world.layout
    notes: list[str] = []
    if proof.by_case:
        notes.append(Note.DONE_BY_CASE.format(done=" and ".join(proof.by_case)))
    if done.data_parallel and done.compiles and recipe.ac == "none" and not (done.recomputes or recipe.is_ac_chosen):
        notes.append(Note.AS_WRITTEN)
    if recipe.data_parallel == "none" and layout.data_ranks > 1 and not done.data_parallel:
        notes.append(Note.REDUCED_BY_CASE)
    if setup.autocast.is_idle:
        notes.append(Note.IDLE_AUTOCAST.format(device=setup.world.device.type))
    if setup.case.has_tp_plan and layout.tp == 1:
        notes.append(Note.PLAN_NOT_CHECKED.format(why=setup.case.why_no_tp(2)))
    if proof.dynamic_shapes == "not exercised":
        notes.append(Note.SHAPES_NOT_EXERCISED.format(count="two" if recipe.dynamic == "on" else "three"))
    return notes


def zero_gradients_note(note: Note, keys: list[Key], why: str = "") -> str:
    """One of the notes that start by naming the gradients that are always zero."""
    return note.format(zero=Note.ZERO_GRADIENTS.format(count=len(keys), name=keys[0].name), why=why)


def limits_of_a_pass(setup: Setup, plan: Plan) -> list[str]:
    """The notes that only a pass gets."""
    notes: list[str] = [Note.SLICES_NOT_SAVED] if setup.slices and setup.recipe.steps else []
    if setup.world.layout.data_ranks == 1 or setup.recipe.eval:
        return notes
    if setup.recipe.reference == "joined":
        return [*notes, Note.JOINED]
    return [*notes, Note.NOT_JOINED] if setup.case.loss or plan.behaviour.communicates else notes
