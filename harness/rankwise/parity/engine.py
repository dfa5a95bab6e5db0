"""A check: its three stages in order, and its verdict. Every rank runs this, and all reach the same verdict."""

import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rankwise.internals.allocator import release_memory, return_large_blocks_at_once
from rankwise.internals.startup import backend_of
from rankwise.internals.trees import tensors
from rankwise.judge.compare import Comparison, findings_in
from rankwise.judge.patterns import patterns_in
from rankwise.judge.shard import Key
from rankwise.judge.tally import Tally, has_gradients
from rankwise.parity.case import Case
from rankwise.parity.defaults import validate_recipe
from rankwise.parity.errors import ModelError, describe_error, is_out_of_memory, missing_collective, torch_frames
from rankwise.parity.evidence.evidence import Evidence
from rankwise.parity.factory import ModelFactory
from rankwise.parity.hints import hints_on
from rankwise.parity.iterations import Iteration
from rankwise.parity.judging import DistributedJudge
from rankwise.parity.launches import Launches
from rankwise.parity.layout import Layout
from rankwise.parity.measuring import Measurements
from rankwise.parity.notes import limits_of_a_pass, notes_on, nothing_to_compare, zero_gradients_note
from rankwise.parity.plan import Plan, Planner
from rankwise.parity.runs.moved import with_moved_weights
from rankwise.parity.setup import Setup, set_up
from rankwise.parity.stage import ParallelStage, StageRun
from rankwise.parity.stages import Stages, compiled_recipes
from rankwise.parity.storage.scratch import Scratch
from rankwise.parity.wording import Message, Note
from rankwise.parity.world import World
from rankwise.records.clues import Clue
from rankwise.records.errors import InternalError, UsageError
from rankwise.records.findings import Finding, TensorKind, ranks_in
from rankwise.records.recipe import Recipe
from rankwise.records.verdict import Kind, Proof, Stage, StepRecord, Verdict
from rankwise.usage.meter import IDLE, Meter

T = TypeVar("T")
Progress = Callable[[Stage, str], None]
_SHOWN_INPUT_SHAPES = 3


class RankError(Exception):
    """A verdict that this rank alone knows of: its peers may be anywhere, so it cannot tell them."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(str(verdict))
        self.verdict = verdict
        self.at = time.time()


def _print_once(text: str) -> None:
    if dist.get_rank() == 0:
        print(f"rankwise: {text}", file=sys.stderr)


class Check:
    """One check of a case under a recipe. Each of its steps returns a failing verdict, or None to go on."""

    def __init__(
        self,
        case: Case,
        recipe: Recipe,
        device: torch.device,
        progress: Progress = lambda stage, where: None,
        announce: Callable[[str], None] = _print_once,
    ) -> None:
        validate_recipe(case, recipe)
        self.case = case
        self.recipe = recipe
        self.device = device
        self.progress = progress
        self.announce = announce
        # How far the check has got, so that any failure can be placed.
        self.stage: Stage = "reference"
        self.where = ""
        self.iteration: Iteration | None = None
        self.setup: Setup | None = None
        self.plan: Plan | None = None
        self.evidence: Evidence | None = None
        self.measurements: Measurements | None = None
        self.is_second_launch = False
        # What it has shown so far.
        self.tallies: dict[Stage, Tally] = {"reference": Tally(), "parallel": Tally(), "compiled": Tally()}
        self.steps: list[StepRecord] = []
        self.notes: list[str] = []
        self.proof = Proof()

    def run(self) -> Verdict:
        verdict = self.with_stages(self._run_stages)
        if not (verdict.passed and self.tallies["parallel"].zero_gradients):
            return verdict
        self.setup = self.evidence = self.measurements = None
        release_memory()
        return _CheckOnMovedWeights(self).complete(verdict)

    def with_stages(self, work: Callable[[Stages], T]) -> T:
        """Plan the check, and do `work` with its stages."""
        return self.with_scratch(lambda scratch: work(self._plan_stages(scratch)))

    def with_scratch(self, work: Callable[[Scratch], T]) -> T:
        """Do `work` with the ranks' scratch folder. Only what the model or torch raised becomes a verdict."""
        scratch = None
        try:
            self._enter("reference", "building")
            scratch = Scratch(World(Layout.of(self.recipe), self.device))
            result = work(scratch)
            scratch.world.barrier()
            return result
        except UsageError:
            raise
        except ModelError as error:
            if lacked := missing_collective(error.error):
                raise UsageError(
                    f"the ranks' backend lacks a collective, which is no fault of the model: {lacked}."
                    " Check it on GPUs, with NCCL"
                ) from error
            raise RankError(self._error(error)) from error.error
        except Exception as error:
            if is_out_of_memory(error):
                raise UsageError(
                    f"the check ran out of memory in the {self.stage} stage ({self.where}); use smaller inputs, or"
                    f" fewer layers: {describe_error(error).splitlines()[0]}"
                ) from error
            raise InternalError.of(describe_error(error), traceback.format_exc()) from error
        finally:
            if scratch:
                scratch.remove()

    def _plan_stages(self, scratch: Scratch) -> Stages:
        self.setup = set_up(self.case, self.recipe, scratch, self._enter, self.announce)
        if self.setup.builder.is_large:
            return_large_blocks_at_once()
        self.recipe = self.setup.recipe
        self.measurements = Measurements(self.setup)
        factory = ModelFactory(self.setup)
        judge = DistributedJudge(scratch.world, self.recipe.ignore)
        self.plan, references = Planner(factory, judge, self._enter_iteration).make()
        return Stages(factory, self.plan, judge, references)

    def _run_stages(self, stages: Stages) -> Verdict:
        if failure := self._reference_stage(stages) or self._parallel_stage(stages):
            return failure
        # Missing evidence is the verdict only if no later stage finds a mismatch or an error.
        unproven = self._gather_evidence()
        for compiled in compiled_recipes(stages.factory, stages.plan.recipe, stages.plan.done_by_case):
            launches = Launches(stages.setup.scratch)
            with launches.first() as limit_hits:
                if failure := self._compiled_stage(stages, compiled.recipe, limit_hits):
                    return failure
                if compiled.needs_evidence and not unproven:
                    unproven = self._gather_evidence()
            if not unproven and (failure := self._second_launch(stages, compiled.recipe, launches)):
                return failure
        self.notes += limits_of_a_pass(stages.setup, stages.plan)
        return unproven or self._pass_if_it_fits()

    def _pass_if_it_fits(self) -> Verdict:
        assert self.measurements
        if why := self.measurements.why_oversized():
            return replace(self._verdict("oversized", why), where="", step=None, call=None)
        return replace(self._verdict("pass"), stage=None, where="", step=None, call=None)

    def _reference_stage(self, stages: Stages) -> Verdict | None:
        if stages.plan.is_known_deterministic and not self.recipe.steps:
            return None
        self._start_stage("reference")
        run = stages.reference()
        failure = self._run_iterations(run)
        run.second.forget()
        if failure and failure.findings:
            return replace(failure, verdict="nondeterministic", message=Message.NONDETERMINISTIC.value, patterns=())
        return failure

    def _parallel_stage(self, stages: Stages) -> Verdict | None:
        self._start_stage("parallel")
        self.evidence = Evidence(stages.plan.recipe, compiles=False, meter=self._new_meter())
        run = stages.parallel(self.evidence)
        self._enter("parallel", "before the first call")
        if unequal := findings_in(run.unequal_replicas()):
            return self._mismatch(unequal, Message.UNEQUAL_REPLICAS)
        if why := self._reason_to_stop(run):
            return self._verdict("error", message=why)
        if harm := stages.plan.harmful_casts:
            self._enter_iteration("parallel", harm.iteration)
            return self._mismatch(harm.findings, Message.HARMFUL_CASTS)
        return self._run_iterations(run)

    def _compiled_stage(self, stages: Stages, recipe: Recipe, limit_hits: Sequence[str]) -> Verdict | None:
        self._start_stage("compiled")
        self.evidence = Evidence(recipe, compiles=True, limit_hits=limit_hits, meter=self._new_meter())
        if self.is_second_launch:
            self.evidence.add_clue(Clue.SHARED_CACHE)
        return self._run_iterations(stages.compiled(recipe, self.evidence))

    def _second_launch(self, stages: Stages, recipe: Recipe, launches: Launches) -> Verdict | None:
        if not launches.could_differ():
            return None
        self.is_second_launch = True
        with launches.second() as limit_hits:
            if failure := self._compiled_stage(stages, recipe, limit_hits):
                return failure
        self.is_second_launch = False
        self.proof = replace(self.proof, second_launch=True)
        cold, warm = launches.compilers_collectives()
        if cold == warm:
            return None
        self._enter("compiled", "with a compile cache that is warm on only some ranks")
        message = Message.PARTLY_WARM_CACHE.format(cold=cold, warm=warm)
        return self._verdict("hang", message, clues=(Clue.PARTLY_WARM_CACHE.value,))

    def _new_meter(self) -> Meter:
        return self.measurements.meter() if self.measurements and not self.is_second_launch else IDLE

    def _reason_to_stop(self, run: ParallelStage) -> str | None:
        """A hook: why the parallel stage should not start."""
        return None

    def _start_stage(self, stage: Stage) -> None:
        self.evidence = None
        release_memory()
        self._enter(stage, "building")

    def _run_iterations(self, run: StageRun) -> Verdict | None:
        for iteration in run.setup.iterations:
            self._enter_iteration(self.stage, iteration)
            comparison = run.run_iteration(iteration, lambda doing: self.progress(self.stage, f"{self.where}: {doing}"))
            if iteration.step and not self.is_second_launch:
                self._record_step(run, iteration.step, comparison)
            if failure := self._add_comparison(run, comparison, agreed_before=iteration.number):
                return failure
            if why := nothing_to_compare(comparison):
                return self._verdict("error", message=why)
            if iteration.training and not has_gradients(comparison):
                self.notes.append(Note.NO_GRADIENTS)
            if iteration.step and (failure := self._add_comparison(run, run.optimizer_step(), iteration.number)):
                return failure
        if self.measurements and self.evidence:
            self.measurements.gather(self.stage, self.evidence.meter)
        if not self.recipe.steps:
            return None
        self._enter(self.stage, "saving and loading into the plain model")
        return self._add_comparison(run, run.save_and_load(), agreed_before=0)

    def _record_step(self, run: StageRun, step: int, comparison: Comparison) -> None:
        losses = [loss for loss in run.setup.world.all_gather(run.objective) if loss is not None]
        ratios = [judgement.measure.ratio for key, judgement in comparison.items() if key.kind == TensorKind.GRAD]
        self.steps.append(StepRecord(self.stage, step, sum(losses) / len(losses), max(ratios, default=0.0)))

    def _enter(self, stage: Stage, where: str, iteration: Iteration | None = None) -> None:
        self.stage = stage
        self.where = f"{where}, in a second launch" if self.is_second_launch else where
        self.iteration = iteration
        self.progress(stage, self.where)

    def _enter_iteration(self, stage: Stage, iteration: Iteration) -> None:
        self._enter(stage, self._describe(iteration), iteration)

    def _describe(self, iteration: Iteration) -> str:
        assert self.setup
        call = self.setup.calls.calls[iteration.call]
        shapes = list(dict.fromkeys(str(tuple(tensor.shape)) for _, tensor in tensors(call)))
        return f"{iteration.label}, input {' '.join(shapes[:_SHOWN_INPUT_SHAPES])}" if shapes else iteration.label

    def _add_comparison(self, run: StageRun, comparison: Comparison, agreed_before: int) -> Verdict | None:
        """Add a comparison to the tally, and give the mismatch if it has one."""
        self.tallies[self.stage].add(comparison)
        findings = findings_in(comparison)
        if not findings:
            return None
        layout = run.setup.world.layout
        wrong = {Key(finding.kind, finding.name) for finding in findings}
        patterns = patterns_in(comparison, layout.axes | {"data": layout.data_ranks}, agreed_before)
        patterns += [pattern for key, pattern in run.wrong_rows.items() if key in wrong]
        hints, clues = hints_on(run, self.stage, wrong, patterns, self.evidence.clues() if self.evidence else set())
        by_rank = run.setup.world.all_gather((run.tested.warnings, clues))
        return replace(
            self._mismatch(findings, "\n".join(hints)),
            patterns=tuple(patterns),
            warnings=tuple(dict.fromkeys(warning for warnings, _ in by_rank for warning in warnings)),
            clues=tuple(sorted({clue.value for _, theirs in by_rank for clue in theirs})),
        )

    def _mismatch(self, findings: Sequence[Finding], message: str) -> Verdict:
        return self._verdict("mismatch", findings=tuple(findings), ranks=ranks_in(findings), message=message)

    def _error(self, failure: ModelError) -> Verdict:
        rank = dist.get_rank()
        return self._verdict(
            "error",
            ranks=(rank,),
            first_rank=rank,
            message=str(failure),
            detail="".join(traceback.format_exception(failure.error)),
            user_line=failure.user_line,
            warnings=failure.warnings,
            frames=torch_frames(failure.error),
            clues=tuple(sorted(clue.value for clue in self.evidence.clues())) if self.evidence else (),
        )

    def _gather_evidence(self) -> Verdict | None:
        """Gather every rank's evidence of the stage that just ended, and give the verdict if some is missing."""
        assert self.evidence and self.setup
        by_rank = self.setup.world.all_gather((self.evidence.proof(), self.evidence.first_unproven()))
        self.notes += next(filter(None, self.setup.world.all_gather(self.evidence.notes())), [])
        self.proof = max(
            (proof for proof, _ in by_rank), key=lambda each: (each.dynamic_shapes == "proven", each.graphs)
        )
        unproven = {rank: theirs for rank, (_, theirs) in zip(self.setup.world.ranks, by_rank, strict=True) if theirs}
        if not unproven:
            return None
        at_the_end = len(self.setup.iterations)
        first = min(unproven.values(), key=lambda each: each.iteration.number if each.iteration else at_the_end)
        self.iteration = first.iteration
        self.where = self._describe(first.iteration) if first.iteration else ""
        alike = (
            rank for rank, each in unproven.items() if (each.kind, each.iteration) == (first.kind, first.iteration)
        )
        return self._verdict(first.kind, message=first.message, ranks=tuple(alike))

    def _verdict(self, kind: Kind, message: str = "", **details: Any) -> Verdict:
        setup, plan = self.setup, self.plan
        tallies = [self.tallies["parallel"], self.tallies["compiled"]]
        proof = replace(
            self.proof,
            tensors=sum(tally.tensors for tally in tallies),
            worst=max(tallies, key=lambda tally: tally.worst_ratio).worst,
            backends=self.evidence.proof().backends if self.evidence else (),
            plain_slices=self.proof.plain_slices or (self.evidence.cuts.slices if self.evidence else 0),
        )
        if setup:
            proof = replace(
                proof,
                calls=len(setup.iterations),
                by_case=(plan.done_by_case if plan else setup.facts.done_by_case).words,
                weighted_losses=bool(setup.calls.loss_weights),
                never_ran=plan.behaviour.never_ran if plan else (),
            )
        usage, excesses = self.measurements.usage() if self.measurements else (None, [])
        notes = [*excesses, *(notes_on(setup, plan, proof) if setup and plan else ()), *self.notes]
        notes += [Note.CACHE_IS_THE_CAUSE] if self.is_second_launch else []
        return Verdict(
            kind,
            self.stage,
            self.where,
            step=self.iteration.step if self.iteration else None,
            call=self.iteration.call + 1 if self.iteration else None,
            message=str(message),
            too_noisy=tuple(dict.fromkeys(name for tally in tallies for name in tally.too_noisy)),
            notes=tuple(dict.fromkeys(map(str, notes))),
            proof=proof,
            steps=tuple(self.steps),
            recipe=self.recipe.as_json(),
            torch=str(torch.__version__),
            ranks_backend=backend_of(dist.get_backend(), self.device.type),
            ignored=plan.ignored if plan else (),
            usage=usage,
            **details,
        )


class _CheckOnMovedWeights(Check):
    """A second check after a pass in which gradients were zero, since any multiple of zero agrees."""

    def __init__(self, first: Check) -> None:
        recipe = replace(first.recipe, steps=0, max_memory=None)
        super().__init__(with_moved_weights(first.case), recipe, first.device, first.progress, lambda text: None)
        self.first_tally = first.tallies["parallel"]

    def complete(self, passed: Verdict) -> Verdict:
        """Run this check, and give the verdict of both."""
        verdict = self.with_stages(self._run_stages)
        if verdict.verdict not in ("pass", "error"):  # Such an error is about the moved weights, not the model.
            return verdict
        zero = self.first_tally.zero_gradients
        if not verdict.passed:
            why = verdict.message.partition("\n")[0]
            note = zero_gradients_note(Note.MOVED_WEIGHTS_NOT_JUDGED, zero, why)
            return replace(passed, notes=(*passed.notes, note))
        if still_zero := [key for key in zero if not self.tallies["parallel"].nonzero.get(key)]:
            note = zero_gradients_note(Note.STILL_ZERO, still_zero)
        else:
            note = zero_gradients_note(Note.ALSO_ON_MOVED_WEIGHTS, zero)
        proof = replace(passed.proof, tensors=passed.proof.tensors + verdict.proof.tensors, moved_weights=True)
        too_noisy = tuple(dict.fromkeys(passed.too_noisy + verdict.too_noisy))
        return replace(passed, notes=(*passed.notes, note), proof=proof, too_noisy=too_noisy)

    def _reason_to_stop(self, run: ParallelStage) -> str | None:
        trained = {key.name for key in self.first_tally.nonzero if key.kind == TensorKind.GRAD}
        return Message.SETS_WEIGHTS_ITSELF if self.case.parallelize and trained & run.zero_weights() else None

    def _new_meter(self) -> Meter:
        return IDLE

    def _describe(self, iteration: Iteration) -> str:
        return super()._describe(replace(iteration, label=f"{iteration.label} on slightly moved weights"))

    def _verdict(self, kind: Kind, message: str = "", **details: Any) -> Verdict:
        verdict = super()._verdict(kind, message, **details)
        note = zero_gradients_note(Note.WEIGHTS_MOVED, self.first_tally.zero_gradients)
        return replace(verdict, notes=(*verdict.notes, note), proof=replace(verdict.proof, moved_weights=True))
