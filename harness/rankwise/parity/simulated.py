"""A simulated check: the recipe at its real size, in eager and compiled, on ranks that compute no values."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from rankwise.internals.collectives import logger
from rankwise.internals.distributed import clear_sharding_cache, default_group, reshard
from rankwise.internals.switches import compile_off, recomputation_off
from rankwise.internals.trees import copy_with
from rankwise.parity.case import split_call
from rankwise.parity.engine import Check
from rankwise.parity.errors import ModelError, model_code
from rankwise.parity.evidence.evidence import Evidence
from rankwise.parity.factory import ModelFactory
from rankwise.parity.iterations import Iteration
from rankwise.parity.launches import Launches
from rankwise.parity.measuring import Measurements
from rankwise.parity.notes import notes_on_the_recipe
from rankwise.parity.runs import training
from rankwise.parity.runs.model import ModelRun
from rankwise.parity.runs.precision import cast_floats
from rankwise.parity.runs.recipe import DoneByCase
from rankwise.parity.setup import set_up
from rankwise.parity.stages import compiled_recipes
from rankwise.parity.storage.scratch import Scratch
from rankwise.parity.wording import Note
from rankwise.records.comm_log import CommLog, as_far_as, first_difference
from rankwise.records.recipe import Recipe
from rankwise.records.simulation import Traits, clues_in, what_sets_apart
from rankwise.records.verdict import Kind, Proof, Stage, Verdict
from rankwise.simulation.rank import simulated_rank


class _Report(NamedTuple):
    """What a rank tells the others after an iteration."""

    log: CommLog
    traits: Traits
    has_raised: bool


class SimulatedCheck(Check):
    """A check with no references. After each iteration, its ranks hold their collectives against each other."""

    def run(self) -> Verdict:
        rank = simulated_rank()
        assert rank
        self._rank = rank
        self._compared = len(logger().log.collectives), len(logger().log.messages)
        self._done = DoneByCase()
        self._entered_blocks: dict[int, set[str]] = {}
        return self.with_scratch(self._simulate)

    def _simulate(self, scratch: Scratch) -> Verdict:
        self.setup = setup = set_up(self.case, self.recipe, scratch, self._enter, self.announce)
        self.recipe = setup.recipe
        self.measurements = Measurements(setup)
        factory = ModelFactory(setup)
        self._run_plain_forward(factory)
        done = setup.facts.done_by_case
        recomputes = any(setup.world.all_gather(factory.bypassed.checkpointed))
        self._done = done = replace(done, recomputes=done.recomputes or recomputes)
        recipe = done.remainder(self.recipe)
        if hang := self._simulate_stage("parallel", factory, recipe, Evidence(recipe, False, (), self._new_meter())):
            return hang
        unproven = self._gather_evidence()
        for compiled in compiled_recipes(factory, recipe, done):
            with Launches(scratch).first() as limit_hits:
                evidence = Evidence(compiled.recipe, True, limit_hits, self._new_meter())
                if hang := self._simulate_stage("compiled", factory, compiled.recipe, evidence):
                    return hang
                if compiled.needs_evidence and not unproven:
                    unproven = self._gather_evidence()
        return unproven or self._pass_if_it_fits()

    def _run_plain_forward(self, factory: ModelFactory) -> None:
        """Run the plain model, to see whether it recomputes by itself, and whether an error needs the recipe."""
        setup = factory.setup
        self._enter_iteration("reference", setup.iterations[0])
        model = setup.builder.build()
        setup.precision_policy.cast_statistics(model)
        setup.precision_policy.cast_parameters(model, lambda tensor: tensor)
        setup.precision_policy.add_casts(model, lambda site, tensor, dtype: cast_floats(tensor, dtype))
        cast = functools.partial(cast_floats, dtype=setup.precision_policy.overall)
        args, kwargs = split_call(copy_with(setup.calls.calls[0], cast))
        with (
            model_code(),
            default_group(setup.world.data_group),
            torch.autocast("cpu", setup.autocast.dtype, enabled=setup.autocast.dtype is not None),
            compile_off(factory.bypassed),
            recomputation_off(factory.bypassed),
        ):
            model.train(not self.recipe.eval)(*args, **kwargs)

    def _simulate_stage(
        self, stage: Stage, factory: ModelFactory, recipe: Recipe, evidence: Evidence
    ) -> Verdict | None:
        self._start_stage(stage)
        clear_sharding_cache()
        self.evidence = evidence
        run = factory.parallel(recipe, evidence, compiles=stage == "compiled")
        if hang := self._hang(has_raised=False):
            return hang
        optimizer = training.adamw(training.trainable_parameters(run.model)) if recipe.steps else None
        for iteration in factory.setup.iterations:
            self._enter_iteration(stage, iteration)
            try:
                self._run_iteration(run, iteration, optimizer)
            except ModelError:
                # Real ranks would not have got this far, if their collectives differed before.
                if hang := self._hang(has_raised=True):
                    return hang
                raise
            if hang := self._hang(has_raised=False):
                return hang
        assert self.measurements
        self.measurements.gather(stage, evidence.meter)
        return None

    def _run_iteration(self, run: ModelRun, iteration: Iteration, optimizer: torch.optim.Optimizer | None) -> None:
        assert run.evidence
        run.execute(run.prepare(iteration).as_passed, iteration)
        if run.evidence.compilation:
            run.evidence.compilation.end(iteration, self._entered_blocks.get(iteration.number, set()))
        else:
            self._entered_blocks[iteration.number] = run.evidence.entered_blocks
        if optimizer and iteration.step:
            with model_code():
                with run.meter.step(run.model, optimizer):
                    optimizer.step()
                reshard(run.model)

    def _hang(self, has_raised: bool) -> Verdict | None:
        """The verdict, if the ranks' collectives differ since the last time. A collective."""
        log, (collectives, messages) = logger().log, self._compared
        own = _Report(
            CommLog(log.groups, log.collectives[collectives:], log.messages[messages:]), self._rank.traits(), has_raised
        )
        by_rank = dict(zip(self._rank.ranks, self._rank.all_gather(own), strict=True))
        stopped = [rank for rank, theirs in by_rank.items() if theirs.has_raised]
        logs = as_far_as({rank: theirs.log for rank, theirs in by_rank.items()}, stopped)
        difference = first_difference(logs, finished=not stopped)
        if difference is None:
            self._compared = len(log.collectives), len(log.messages)
            return None
        # The verdict reports them. A test that expects it must not fail for them again at its end.
        del log.collectives[collectives:], log.messages[messages:]
        ranks = difference.ranks or self._rank.ranks
        traits = {rank: by_rank[rank].traits for rank in ranks}
        message = "\n".join([difference.words, *what_sets_apart(traits)])
        clues = tuple(clue.value for clue in clues_in(traits))
        return self._verdict("hang", message, ranks=tuple(ranks), clues=clues)

    def _verdict(self, kind: Kind, message: str = "", **details: Any) -> Verdict:
        verdict = super()._verdict(kind, message, simulated=self._rank.ranks, **details)
        proof: Proof = replace(verdict.proof, by_case=self._done.words or verdict.proof.by_case)
        notes = notes_on_the_recipe(self.setup, self._done, proof) if self.setup else []
        notes += [Note.NOT_SAVED] if self.recipe.steps and verdict.passed else []
        return replace(verdict, proof=proof, notes=(*verdict.notes, *map(str, notes)))
