"""The three stages of a check, in order. Every rank runs this, and they reach the same verdict."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from rankwise.internals.dynamo import strict_compiler
from rankwise.internals.startup import backend_of
from rankwise.internals.trees import tensors
from rankwise.parity.case import Case
from rankwise.parity.compare import Comparison
from rankwise.parity.devices import device_class
from rankwise.parity.errors import describe_error, user_line
from rankwise.parity.observation import Key, Turn
from rankwise.parity.rule import Level
from rankwise.parity.setup import Setup
from rankwise.parity.stage import Float64Unusable, StageRun
from rankwise.parity.subject import Subject
from rankwise.parity.training import Training
from rankwise.parity.watch import Gap, Watch
from rankwise.parity.world import World
from rankwise.records.errors import UsageError
from rankwise.records.recipe import Recipe
from rankwise.records.verdict import Finding, Kind, Proof, Stage, StepRecord, Verdict

Progress = Callable[[Stage, str], None]


class RankError(Exception):
    """This rank alone knows of this verdict: its peers may be anywhere, so it cannot tell them."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(str(verdict))
        self.verdict = verdict
        self.at = time.time()


@dataclass
class _Tally:
    """What one stage has shown so far."""

    tensors: int = 0
    worst: tuple[float, Finding] | None = None
    noisy: dict[str, None] = field(default_factory=dict)
    # Each gradient, and whether the reference's was ever anything but zero.
    nonzero: dict[str, bool] = field(default_factory=dict)
    steps: list[StepRecord] = field(default_factory=list)

    def add(self, comparison: Comparison) -> None:
        self.tensors += sum(judged.measure.is_tensor for judged in comparison.values())
        for key, judged in comparison.items():
            if judged.measure.noisy and key.kind not in ("weight", "saved"):
                self.noisy[str(key)] = None
            if key.kind == "grad" and judged.measure.size is not None:
                self.nonzero[key.name] = self.nonzero.get(key.name, False) or bool(judged.size)
            if judged.measure.ratio > (self.worst[0] if self.worst else 0):
                self.worst = judged.measure.ratio, judged.finding(key)


def settle(case: Case, recipe: Recipe) -> Recipe:
    """The recipe with its mesh, if the device and the case can run it."""
    device_class(recipe).accept(recipe)
    return case.settle_mesh(recipe)


class Check:
    def __init__(self, case: Case, recipe: Recipe, device: torch.device, progress: Progress | None = None) -> None:
        self.case, self.recipe, self.device = case, settle(case, recipe), device
        self.progress = progress or (lambda stage, where: None)
        self.stage: Stage = "reference"
        self.where = ""
        self.turn: Turn | None = None
        self.watch: Watch | None = None
        self.tallies: dict[Stage, _Tally] = {}
        self.notes: list[str] = []
        self.proof = Proof()

    def run(self) -> Verdict:
        try:
            return self._stages()
        except UsageError:
            raise
        except (Exception, CheckpointException) as error:
            rank = dist.get_rank()
            described = {"message": describe_error(error), "user_line": user_line(error)}
            verdict = self._verdict("error", ranks=(rank,), first_rank=rank, detail=traceback.format_exc(), **described)
            raise RankError(verdict) from error

    def _stages(self) -> Verdict:
        self._enter("reference", "building and first run")
        self.setup = setup = Setup(self.case, self.recipe, World(self.recipe.shape, self.device))
        setup.probe()
        if fault := self._reference() or self._parallel():
            return fault
        gaps = self._gaps()
        if self.recipe.backend:
            with strict_compiler() as limit_hits:
                if fault := self._compiled(limit_hits):
                    return fault
                gaps = gaps or self._gaps()
        if blank := [name for name, nonzero in self.tallies["parallel"].nonzero.items() if not nonzero]:
            count = f"{len(blank)} gradients, such as {blank[0]}, are"
            self.notes.append(f"{count} zero in the reference on every call, which hides any scaling; try --steps")
        return replace(self._verdict("pass"), stage=None, where="", step=None, call=None) if gaps is None else gaps

    def _reference(self) -> Verdict | None:
        setup = self.setup
        fault = self._stage("reference", lambda: (setup.plain(averaged=True), None))
        if fault and fault.findings and setup.world.shape.data_ranks > 1 and not setup.traits.per_rank:
            setup.traits.per_rank = True  # Perhaps it only reads its rank.
            return self._reference()
        if fault and fault.findings:
            return replace(fault, verdict="nondeterministic", message="two runs of the plain model disagree")
        return fault

    def _parallel(self) -> Verdict | None:
        setup, traits = self.setup, self.setup.traits
        traits.sharding_changes_draws |= traits.draws and not setup.target.shares_draws()
        draws = not traits.sharding_changes_draws
        fault = self._stage("parallel", lambda: (setup.parallel(Watch(self.recipe, False), draws), None), draws)
        outputs_differ = fault and any(finding.kind in ("output", "buffer") for finding in fault.findings)
        if outputs_differ and draws and traits.draws and setup.world.tp > 1:
            traits.sharding_changes_draws = True
            return self._parallel()
        return fault

    def _compiled(self, limit_hits: list[str]) -> Verdict | None:
        def versions() -> tuple[Subject, Subject]:
            twin = self.setup.parallel(Watch(self.recipe, False))
            return self.setup.parallel(Watch(self.recipe, True, limit_hits)), twin

        return self._stage("compiled", versions)

    def _stage(
        self, stage: Stage, versions: Callable[[], tuple[Subject, Subject | None]], draws: bool = True
    ) -> Verdict | None:
        self._enter(stage, "building")
        self.tallies[stage] = _Tally()
        run = StageRun(self.setup, *versions(), draws)
        self.watch = run.subject.watch
        try:
            return self._turns(run)
        except Float64Unusable as obstacle:
            self.setup.traits.no_float64 = str(obstacle)
        del run
        return self._stage(stage, versions, draws)

    def _turns(self, run: StageRun) -> Verdict | None:
        training = Training(run) if self.recipe.steps else None
        for turn in self.setup.turns:
            self._enter(self.stage, self._describe(turn), turn)
            comparison = run.judge(turn, lambda doing: self.progress(self.stage, f"{self.where}: {doing}"))
            if turn.step:
                losses = self.setup.world.everyone(run.subject.objective)
                ratio = max((j.measure.ratio for key, j in comparison.items() if key.kind == "grad"), default=0.0)
                self.tallies[self.stage].steps.append(
                    StepRecord(self.stage, turn.step, sum(losses) / len(losses), ratio)
                )
            if fault := self._fault(run, comparison) or self._emptiness(comparison, turn):
                return fault
            if training and turn.step and (fault := self._fault(run, training.step())):
                return fault
        if training:
            self._enter(self.stage, "saving and loading into the plain model")
            return self._fault(run, training.save_and_load())
        return None

    def _enter(self, stage: Stage, where: str, turn: Turn | None = None) -> None:
        self.stage, self.where, self.turn = stage, where, turn
        self.progress(stage, where)

    def _describe(self, turn: Turn) -> str:
        shapes = dict.fromkeys(str(tuple(tensor.shape)) for _, tensor in tensors(self.setup.calls[0][turn.call]))
        return f"{turn.label}, input {' '.join(list(shapes)[:3])}" if shapes else turn.label

    def _fault(self, run: StageRun, comparison: Comparison) -> Verdict | None:
        self.tallies[self.stage].add(comparison)
        findings = [judged.finding(key) for key, judged in comparison.items() if judged.measure.level > Level.AGREES]
        if not findings:
            return None
        wrong = {finding.name for finding in findings if finding.kind == "grad"}
        # The names of one parameter share one gradient object.
        split = [names for names in self.setup.ties if len({id(run.observed.get(Key("grad", n))) for n in names}) > 1]
        broken = [names for names in split if wrong.intersection(names)]
        message = "\n".join(f"the tie between {' and '.join(names)} was broken" for names in broken)
        ranks = tuple(sorted({rank for finding in findings for rank in finding.ranks}))
        return self._verdict("mismatch", findings=tuple(findings), ranks=ranks, message=message)

    def _emptiness(self, comparison: Comparison, turn: Turn) -> Verdict | None:
        """Agreement shows nothing where the reference itself gives nothing to agree with."""
        floats = {key: j.measure for key, j in comparison.items() if j.measure.eager is not None or j.measure.noisy}
        for kind in ("output", "grad"):
            measures = [measure for key, measure in floats.items() if key.kind == kind]
            if measures and not any(measure.informative for measure in measures):
                return self._verdict("error", message=f"every {kind} of the plain model is NaN or Inf")
        if not any(judged.measure.is_tensor for judged in comparison.values()):
            return self._verdict("error", message="the model gave no tensor to compare")
        if turn.training and not any("grad" in key.kind for key in floats):
            self.notes.append("nothing got a gradient, so backward was not checked")
        return None

    def _gaps(self) -> Verdict | None:
        """Gather every rank's proof of the stage that just ended."""
        assert self.watch
        everyone: list[tuple[Proof, list[Gap]]] = self.setup.world.everyone(
            (self.watch.proof(), self.watch.final_gaps())
        )
        self.proof = max((proof for proof, _ in everyone), key=lambda p: (p.dynamic_shapes == "proven", p.graphs))
        firsts = {rank: gaps[0] for rank, (_, gaps) in enumerate(everyone) if gaps}
        if not firsts:
            return None
        gap = min(firsts.values(), key=lambda gap: gap.turn.number if gap.turn else len(self.setup.turns))
        self.where, self.turn = self._describe(gap.turn) if gap.turn else "", gap.turn
        ranks = tuple(rank for rank, theirs in firsts.items() if (theirs.kind, theirs.turn) == (gap.kind, gap.turn))
        return self._verdict(gap.kind, message=gap.message, ranks=ranks)

    def _verdict(self, kind: Kind, **details: Any) -> Verdict:
        tallies = [tally for stage, tally in self.tallies.items() if stage != "reference"]
        worst = max((tally.worst for tally in tallies if tally.worst), key=lambda pair: pair[0], default=None)
        known = hasattr(self, "setup")
        proof = replace(
            self.proof,
            calls=len(self.setup.turns) if known else 0,
            tensors=sum(tally.tensors for tally in tallies),
            worst=worst and worst[1],
        )
        return Verdict(
            kind,
            self.stage,
            self.where,
            self.turn.step if self.turn else None,
            self.turn.call + 1 if self.turn else None,
            too_noisy=tuple(dict.fromkeys(name for tally in tallies for name in tally.noisy)),
            notes=tuple(dict.fromkeys([*(_notes(self.setup, proof) if known else ()), *self.notes])),
            proof=proof,
            steps=tuple(record for tally in self.tallies.values() for record in tally.steps),
            recipe=self.recipe.as_json(),
            torch=str(torch.__version__),
            ranks_backend=backend_of(dist.get_backend(), self.device.type),
            **details,
        )


def _notes(setup: Setup, proof: Proof) -> list[str]:
    traits, notes = setup.traits, []
    if traits.sharding_changes_draws:
        notes.append(
            "randomness: the recipe changes the draws, so parallel was compared with the reference with"
            " randomness off, and compiled with parallel with it on"
        )
    elif traits.draws:
        notes.append("randomness: on, with the same seed in every stage")
    if traits.no_float64:
        notes.append(f"the working dtype stands in for float64 ({traits.no_float64})")
    if traits.half_precision and not setup.lowered:
        notes.append("parts of the model compute in half precision or TF32; bfloat16's limits apply to what they reach")
    if setup.idle_autocast:
        notes.append(f"context()'s autocast is for another device, and had no effect on {setup.world.device.type}")
    if setup.case.tp_plan and setup.world.tp == 1:
        notes.append("the mesh has one tp rank, so the TP plan was not checked")
    if traits.per_rank:
        notes.append("the model uses its process group, so the reference ran on the dp ranks")
    if proof.dynamic_shapes == "not exercised":
        needed = "two" if setup.recipe.dynamic == "on" else "three"
        notes.append(f"dynamic shapes were not exercised: that takes {needed} different sizes, above 1, of a dimension")
    if setup.data_is_the_same_everywhere():
        notes.append("inputs() gave every dp rank the same data, which can hide a fault in gradient reduction")
    if proof.fallbacks:
        notes.append(f"operators that fell back from {setup.recipe.device}: {', '.join(proof.fallbacks)}")
    return notes
