"""The three stages of a check, in order. Every rank runs this, and they reach the same verdict."""

import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rankwise.internals.allocator import release_memory, return_large_blocks_at_once
from rankwise.internals.dynamo import strict_compiler
from rankwise.internals.startup import backend_of
from rankwise.internals.trees import tensors
from rankwise.judge.compare import Comparison, findings_in
from rankwise.judge.patterns import patterns_in
from rankwise.judge.tally import Tally, has_gradients
from rankwise.parity.case import Case
from rankwise.parity.defaults import settle
from rankwise.parity.errors import ModelError, describe_error, is_out_of_memory, torch_frames
from rankwise.parity.evidence import Evidence, Gap
from rankwise.parity.layout import Layout
from rankwise.parity.notes import (
    limits_of_a_pass,
    notes_on,
    nothing_to_compare,
    zero_gradients_note,
)
from rankwise.parity.plan import Plan, Planner
from rankwise.parity.programs.moved import with_moved_weights
from rankwise.parity.referee import Referee
from rankwise.parity.scratch import Scratch
from rankwise.parity.setup import UNTIED_BY_PLAN, Setup
from rankwise.parity.stage import ParallelStage, StageRun
from rankwise.parity.stages import Stages
from rankwise.parity.turns import Turn
from rankwise.parity.world import World
from rankwise.records.errors import InternalError, UsageError
from rankwise.records.findings import Finding, TensorKind
from rankwise.records.recipe import Recipe
from rankwise.records.verdict import Kind, Proof, Stage, StepRecord, Verdict

T = TypeVar("T")
Progress = Callable[[Stage, str], None]
BROKEN_TIE = "only tied weights are wrong, and their tie is broken"
UNTIED_BY_SHARDING = "data parallelism broke a tie"


class RankError(Exception):
    """This rank alone knows of this verdict: its peers may be anywhere, so it cannot tell them."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(str(verdict))
        self.verdict = verdict
        self.at = time.time()


def _print_once(text: str) -> None:
    if dist.get_rank() == 0:
        print(f"rankwise: {text}", file=sys.stderr)


class Check:
    """`stage`, `where` and `turn` always say how far it has got, so that any fault can be placed."""

    def __init__(
        self,
        case: Case,
        recipe: Recipe,
        device: torch.device,
        progress: Progress = lambda stage, where: None,
        announce: Callable[[str], None] = _print_once,
    ) -> None:
        self.case, self.recipe, self.device = case, settle(case, recipe), device
        self.progress, self.announce = progress, announce
        self.stage: Stage = "reference"
        self.where = ""
        self.turn: Turn | None = None
        self.setup: Setup | None = None
        self.plan: Plan | None = None
        self.evidence: Evidence | None = None
        self.tallies: dict[Stage, Tally] = {stage: Tally() for stage in ("reference", "parallel", "compiled")}
        self.steps: list[StepRecord] = []
        self.notes: list[str] = []
        self.proof = Proof()

    def run(self) -> Verdict:
        verdict = self.guarded(self._stages)
        if not (verdict.passed and self.tallies["parallel"].zero_gradients):
            return verdict
        self.setup = self.evidence = None
        release_memory()
        return _OnMovedWeights(self).complete(verdict)

    def guarded(self, work: Callable[[Stages], T]) -> T:
        """Plan the check, and do `work` with its stages. Only what the model or torch raised becomes a verdict."""
        scratch = None
        try:
            self._enter("reference", "building")
            scratch = Scratch(World(Layout.of(self.recipe), self.device))
            result = work(self._planned(scratch))
            scratch.world.meet()
            return result
        except UsageError:
            raise
        except ModelError as error:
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

    def _planned(self, scratch: Scratch) -> Stages:
        self.setup = setup = Setup(self.case, self.recipe, scratch, self._enter, self.announce)
        if setup.builder.is_large:
            return_large_blocks_at_once()
        referee = Referee(setup.world, self.recipe.ignore)
        self.plan, references = Planner(setup, referee, self._enter_turn).make()
        return Stages(setup, self.plan, referee, references)

    def _stages(self, stages: Stages) -> Verdict:
        if fault := self._reference(stages) or self._parallel(stages):
            return fault
        gap = self._gap(stages.setup.world)
        for recipe, proves in stages.compiled_recipes():
            with strict_compiler(stages.setup.scratch.new_folder() / str(dist.get_rank())) as limit_hits:
                self._start("compiled")
                self.evidence = Evidence(recipe, True, limit_hits)
                if fault := self._turns(stages.compiled(recipe, self.evidence)):
                    return fault
                if proves:
                    gap = gap or self._gap(stages.setup.world)
        self.notes += limits_of_a_pass(stages.setup, stages.plan)
        return gap or replace(self._verdict("pass"), stage=None, where="", step=None, call=None)

    def _reference(self, stages: Stages) -> Verdict | None:
        if stages.plan.is_steady and not self.recipe.steps:
            return None
        self._start("reference")
        run = stages.reference()
        fault = self._turns(run)
        run.again.forget()
        if fault and fault.findings:
            return replace(
                fault, verdict="nondeterministic", message="two runs of the plain model disagree", patterns=()
            )
        return fault

    def _parallel(self, stages: Stages) -> Verdict | None:
        self._start("parallel")
        self.evidence = Evidence(stages.plan.recipe, False)
        run = stages.parallel(self.evidence)
        self._enter("parallel", "before the first call")
        if unequal := findings_in(run.unequal_replicas()):
            return self._mismatch(unequal, "replicas start from different values: does a seed depend on the rank?")
        if why := self._reason_to_stop(run):
            return self._verdict("error", message=why)
        if stages.plan.cast_damage:
            turn, findings = stages.plan.cast_damage
            self._enter_turn("parallel", turn)
            return self._mismatch(
                list(findings),
                "FSDP casts floating-point inputs to the parameters' dtype, and that alone moves these by more than"
                " rounding;\npass positions and time steps as integers, or set cast_forward_inputs=False",
            )
        return self._turns(run)

    def _reason_to_stop(self, run: ParallelStage) -> str | None:
        return None

    def _start(self, stage: Stage) -> None:
        self.evidence = None
        release_memory()
        self._enter(stage, "building")

    def _turns(self, run: StageRun) -> Verdict | None:
        for turn in run.setup.turns:
            self._enter_turn(self.stage, turn)
            comparison = run.judge(turn, lambda doing: self.progress(self.stage, f"{self.where}: {doing}"))
            if turn.step:
                self._record_step(run, turn.step, comparison)
            if fault := self._fault(run, comparison, turn.number):
                return fault
            if why := nothing_to_compare(comparison):
                return self._verdict("error", message=why)
            if turn.training and not has_gradients(comparison):
                self.notes.append("nothing got a gradient, so backward was not checked")
            if turn.step and (fault := self._fault(run, run.step(), turn.number)):
                return fault
        if not self.recipe.steps:
            return None
        self._enter(self.stage, "saving and loading into the plain model")
        return self._fault(run, run.save_and_load(), 0)

    def _record_step(self, run: StageRun, step: int, comparison: Comparison) -> None:
        losses = [loss for loss in run.setup.world.everyone(run.objective) if loss is not None]
        ratio = max(
            (judged.measure.ratio for key, judged in comparison.items() if key.kind == TensorKind.GRAD), default=0.0
        )
        self.steps.append(StepRecord(self.stage, step, sum(losses) / len(losses), ratio))

    def _enter(self, stage: Stage, where: str, turn: Turn | None = None) -> None:
        self.stage, self.where, self.turn = stage, where, turn
        self.progress(stage, where)

    def _enter_turn(self, stage: Stage, turn: Turn) -> None:
        self._enter(stage, self._describe(turn), turn)

    def _describe(self, turn: Turn) -> str:
        assert self.setup
        shapes = dict.fromkeys(str(tuple(tensor.shape)) for _, tensor in tensors(self.setup.calls.calls[turn.call]))
        return f"{turn.label}, input {' '.join(list(shapes)[:3])}" if shapes else turn.label

    def _fault(self, run: StageRun, comparison: Comparison, agreed_before: int) -> Verdict | None:
        self.tallies[self.stage].add(comparison)
        if not (findings := findings_in(comparison)):
            return None
        setup, wrong = run.setup, {(finding.kind, finding.name) for finding in findings}
        layout = setup.world.layout
        patterns = patterns_in(comparison, layout.axes | {"data": layout.data_ranks}, agreed_before)
        patterns += [pattern for key, pattern in run.rows.items() if key in wrong]
        ties = run.broken_ties() if isinstance(run, ParallelStage) else []
        ties = [names for names in ties if any((TensorKind.GRAD, name) in wrong for name in names)]
        lines = [f"the tie between {' and '.join(names)} was broken" for names in ties]
        if setup.builds_differ and self.stage == "parallel" and setup.is_fsdp:
            lines.append("build() gives the dp ranks different weights, and FSDP joins a shard of each")
        clues = set(self.evidence.clues if self.evidence else ())
        if ties and wrong <= {(TensorKind.GRAD, name) for names in ties for name in names}:
            clues.add(BROKEN_TIE)
        if ties and UNTIED_BY_PLAN not in clues:
            clues.add(UNTIED_BY_SHARDING)
        seen = setup.world.everyone((run.subject.warnings, clues))
        return replace(
            self._mismatch(findings, "\n".join(lines)),
            patterns=tuple(patterns),
            warnings=tuple(dict.fromkeys(warning for theirs, _ in seen for warning in theirs)),
            clues=tuple(sorted({clue for _, theirs in seen for clue in theirs})),
        )

    def _mismatch(self, findings: list[Finding], message: str) -> Verdict:
        ranks = tuple(sorted({rank for finding in findings for rank in finding.ranks}))
        return self._verdict("mismatch", findings=tuple(findings), ranks=ranks, message=message)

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
            clues=tuple(sorted(self.evidence.clues)) if self.evidence else (),
        )

    def _gap(self, world: World) -> Verdict | None:
        """Gather every rank's proof of the stage that just ended."""
        assert self.evidence and self.setup
        everyone: list[tuple[Proof, list[Gap]]] = world.everyone((self.evidence.proof(), self.evidence.final_gaps()))
        self.proof = max((proof for proof, _ in everyone), key=lambda p: (p.dynamic_shapes == "proven", p.graphs))
        firsts = {rank: gaps[0] for rank, (_, gaps) in enumerate(everyone) if gaps}
        if not firsts:
            return None
        last = len(self.setup.turns)
        gap = min(firsts.values(), key=lambda gap: gap.turn.number if gap.turn else last)
        self.where, self.turn = self._describe(gap.turn) if gap.turn else "", gap.turn
        ranks = tuple(rank for rank, theirs in firsts.items() if (theirs.kind, theirs.turn) == (gap.kind, gap.turn))
        return self._verdict(gap.kind, message=gap.message, ranks=ranks)

    def _verdict(self, kind: Kind, **details: Any) -> Verdict:
        setup, plan = self.setup, self.plan
        tallies = [self.tallies["parallel"], self.tallies["compiled"]]
        worst = max(tallies, key=lambda tally: tally.worst_ratio).worst
        proof = replace(
            self.proof,
            calls=len(setup.turns) if setup else 0,
            tensors=sum(tally.tensors for tally in tallies),
            worst=worst,
            backends=self.evidence.proof().backends if self.evidence else (),
            by_case=setup.done_by_case().words if setup else (),
            weighted_losses=bool(setup and setup.calls.loss_weights),
        )
        return Verdict(
            kind,
            self.stage,
            self.where,
            self.turn.step if self.turn else None,
            self.turn.call + 1 if self.turn else None,
            too_noisy=tuple(dict.fromkeys(name for tally in tallies for name in tally.too_noisy)),
            notes=tuple(dict.fromkeys([*(notes_on(setup, plan, proof) if setup and plan else ()), *self.notes])),
            proof=proof,
            steps=tuple(self.steps),
            recipe=self.recipe.as_json(),
            torch=str(torch.__version__),
            ranks_backend=backend_of(dist.get_backend(), self.device.type),
            ignored=plan.ignored if plan else (),
            **details,
        )


class _OnMovedWeights(Check):
    """A second check after a pass in which gradients were zero, since any multiple of zero agrees."""

    def __init__(self, first: Check) -> None:
        recipe = replace(first.recipe, steps=0)
        super().__init__(with_moved_weights(first.case), recipe, first.device, first.progress, lambda text: None)
        self.first = first.tallies["parallel"]

    def complete(self, passed: Verdict) -> Verdict:
        """The verdict of both checks."""
        verdict = self.guarded(self._stages)
        if verdict.verdict == "mismatch":
            return verdict
        zero = self.first.zero_gradients
        if not verdict.passed:
            why = verdict.message.partition("\n")[0]
            note = zero_gradients_note(zero, f"which hides any scaling, and moved weights could not be judged: {why}")
            return replace(passed, notes=(*passed.notes, note))
        if still_zero := [key for key in zero if not self.tallies["parallel"].nonzero.get(key)]:
            note = zero_gradients_note(still_zero, "even on moved weights, which hides any scaling")
        else:
            note = zero_gradients_note(zero, "so all calls were also checked on slightly moved weights")
        proof = replace(passed.proof, tensors=passed.proof.tensors + verdict.proof.tensors, moved_weights=True)
        too_noisy = tuple(dict.fromkeys(passed.too_noisy + verdict.too_noisy))
        return replace(passed, notes=(*passed.notes, note), proof=proof, too_noisy=too_noisy)

    def _reason_to_stop(self, run: ParallelStage) -> str | None:
        trained = {key.name for key in self.first.nonzero if key.kind == TensorKind.GRAD}
        return "parallelize() sets weights itself" if self.case.parallelize and trained & run.zero_weights() else None

    def _describe(self, turn: Turn) -> str:
        return super()._describe(replace(turn, label=f"{turn.label} on slightly moved weights"))

    def _verdict(self, kind: Kind, **details: Any) -> Verdict:
        verdict = super()._verdict(kind, **details)
        note = zero_gradients_note(self.first.zero_gradients, "so the weights were moved")
        return replace(verdict, notes=(*verdict.notes, note), proof=replace(verdict.proof, moved_weights=True))
