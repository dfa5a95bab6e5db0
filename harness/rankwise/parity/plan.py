"""Run the plain model once, and settle from that how the stages will judge it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from rankwise.internals.allocator import release_memory
from rankwise.internals.modes import Probe, rounded
from rankwise.internals.trees import tensors
from rankwise.judge.baseline import Baseline
from rankwise.judge.compare import findings_in
from rankwise.judge.rule import FULL, HALF, Level, Precision
from rankwise.parity.errors import ModelError
from rankwise.parity.programs.reference import Reference, References
from rankwise.parity.referee import Referee
from rankwise.parity.setup import Setup, Version
from rankwise.parity.turns import Turn, schedule
from rankwise.records.findings import Finding, TensorKind
from rankwise.records.recipe import Recipe
from rankwise.records.verdict import Stage

# FSDP's casts of inputs are a fault if they alone move a tensor by this much, and by four times the other rounding.
_CAST_DAMAGE = replace(HALF, floor=0.03, suspect_scaling=0.03)
_DAMAGE_ROUNDS = 4


@dataclass(frozen=True)
class Plan:
    """It is the same on every rank, and no stage changes it."""

    # What is left of the user's recipe after what the case does itself.
    recipe: Recipe
    precision: Precision
    draws: bool
    communicates: bool
    # Why the working dtype stands in for float64.
    no_float64: str | None
    # Whether float64 agreed so closely with the working dtype that it has served as the model's second run.
    is_steady: bool
    # If so, the parallel stage runs with randomness off.
    recipe_changes_draws: bool
    ignored: tuple[str, ...]
    # The first turn in which FSDP's casts of inputs do damage by themselves.
    cast_damage: tuple[Turn, tuple[Finding, ...]] | None

    @property
    def low_precision(self) -> bool:
        return self.precision.rounding > FULL.rounding

    def exact(self, draws: bool) -> Version:
        return _exact_version(draws, self.no_float64, self.low_precision)


def _exact_version(draws: bool, no_float64: str | None, low_precision: bool) -> Version:
    if no_float64:
        return Version(draws, stand_in=torch.bfloat16 if low_precision else torch.float32)
    return Version(draws, float64=True)


class Planner:
    """Each step runs every call once. The references that it makes serve the stages too."""

    def __init__(self, setup: Setup, referee: Referee, enter: Callable[[Stage, Turn], None]) -> None:
        self.setup, self.world, self.referee = setup, setup.world, referee
        self.enter = enter
        self.turns = schedule(len(setup.calls.calls), not setup.recipe.eval, 0)
        if setup.recipe.steps:
            self.turns.append(Turn(len(self.turns), 0, False, "evaluation"))

    def make(self) -> tuple[Plan, References]:
        setup = self.setup
        working, probe = self._first_run()
        ignored = self.referee.ignored.among(
            list(dict.fromkeys(k for t in self.turns for k in working.table(t).all_keys))
        )
        low_precision = probe.half_precision or setup.lowering.is_in_effect
        precision = replace(HALF, mixed=setup.lowering.overall is None) if low_precision else FULL

        exact = self._reference(Version(float64=True))
        no_float64 = self._obstacle_to_float64(References(working, exact), probe, precision)
        if no_float64:
            exact.forget()
            exact = self._reference(_exact_version(True, no_float64, low_precision))
        references, recipe = References(working, exact), setup.done_by_case().remainder(setup.recipe)
        plan = Plan(
            recipe=recipe,
            precision=precision,
            draws=probe.draws,
            communicates=probe.communicates,
            no_float64=no_float64,
            is_steady=not no_float64 and self._is_steady(references, precision),
            recipe_changes_draws=probe.draws and self._recipe_changes_draws(recipe, references, precision),
            ignored=ignored,
            cast_damage=None if no_float64 else self._cast_damage(references),
        )
        release_memory()
        return plan, references

    def _reference(self, version: Version) -> Reference:
        return Reference(self.setup.scratch, self.setup.plain(version))

    def _first_run(self) -> tuple[Reference, Probe]:
        """In the working dtype. The probe holds what any rank saw."""
        working, probe, setup = self._reference(Version()), Probe(), self.setup
        contexts = working.plain.contexts if working.plain else []
        contexts.append(lambda: probe)
        for turn in self.turns:
            self.enter("reference", turn)
            try:
                working.table(turn)
            except ModelError as error:
                if setup.gpu_shortage:  # On the GPU it may well be right.
                    raise setup.cpu_will_not_do(f"the model fails there ({str(error).splitlines()[0]})") from error
                raise
        contexts.pop()
        own = (
            probe.draws,
            probe.half_precision,
            probe.communicates,
            setup.bypassed.checkpointed,
            set(setup.casts.lossy),
        )
        for draws, half_precision, communicates, checkpointed, lossy in self.world.everyone(own):
            probe.draws |= draws
            probe.half_precision |= half_precision
            probe.communicates |= communicates
            setup.bypassed.checkpointed = max(setup.bypassed.checkpointed, checkpointed)
            setup.casts.lossy |= lossy
        return working, probe

    def _obstacle_to_float64(self, references: References, probe: Probe, precision: Precision) -> str | None:
        if probe.draws and self.setup.home.where.type == "cuda":
            return "on a GPU, the random numbers depend on the dtype"
        working, exact = references.both
        for turn in self.turns:
            self.enter("reference", replace(turn, label=f"{turn.label} in float64"))
            if obstacle := exact.attempt(turn):
                return obstacle
            if any(self.world.everyone(working.random_states.get(turn) != exact.random_states.get(turn))):
                return "it draws other random numbers"
            outputs = [shard for shard in working.table(turn).shards() if shard.key.kind == TensorKind.OUTPUT]
            own = {shard.key: shard.values for shard in outputs}
            comparison = self.referee.compare(outputs, Baseline(own, exact.table(turn)), precision)
            if any((judged.measure.noise or 0) > precision.max_float64_distance for judged in comparison.values()):
                return "its outputs differ by more than rounding"
        return None

    def _is_steady(self, references: References, precision: Precision) -> bool:
        for turn in self.turns:
            working, exact = (reference.table(turn) for reference in references.both)
            second = [p if p.key.kind.is_gradient else p.cast_like(working.get(p.key)) for p in exact.shards()]
            # With no noise to go by, only the floor is allowed, and in a model that is partly float32, the lower one.
            strict = FULL if precision.mixed else precision
            if findings_in(self.referee.compare(second, Baseline(working, working, None, ("working",)), strict)):
                return False
        return True

    def _recipe_changes_draws(self, recipe: Recipe, references: References, precision: Precision) -> bool:
        if self.setup.gpu_shortage or not self.setup.target.shares_draws() or recipe.reference == "joined":
            return True
        if self.world.layout.tensor_ranks == 1:
            return False
        # A sharded activation draws its own mask, and a replicated one the plain model's. Only a run can tell.
        trial = self.setup.parallel(recipe, None, compiles=False)
        for turn in self.turns:
            self.enter("parallel", turn)
            baseline = Baseline(references.working.table(turn), references.exact.table(turn))
            comparison = self.referee.compare(trial.run(turn), baseline, precision)
            if any(
                key.kind in (TensorKind.OUTPUT, TensorKind.BUFFER) and j.measure.level > Level.AGREES
                for key, j in comparison.items()
            ):
                return True
        return False

    def _cast_damage(self, references: References) -> tuple[Turn, tuple[Finding, ...]] | None:
        """Both references make FSDP's casts, so that those are no noise. Here float64 also runs without them."""
        setup = self.setup
        dtype = setup.lowering.overall if setup.is_fsdp else None
        inputs = [tensor for _, tensor in tensors(setup.calls.calls) if tensor.is_floating_point()]
        loses_inputs = dtype is not None and any(not torch.equal(rounded(tensor, dtype), tensor) for tensor in inputs)
        if not any(self.world.everyone(loses_inputs or bool(setup.casts.lossy))):
            return None
        uncast = self._reference(Version(float64=True, casts=False))
        unrounded = self._reference(Version(float64=True, rounds_weights=False))
        try:
            for turn in self.turns:
                self.enter("reference", replace(turn, label=f"{turn.label} without FSDP's casts"))
                if uncast.attempt(turn) or unrounded.attempt(turn):
                    break
                damaged = self._damaged(uncast, unrounded, references, turn)
                # One ReLU input that changes sign is an accident, which does not come again on nearby numbers.
                for again in (replace(turn, round=number) for number in range(1, _DAMAGE_ROUNDS + 1)):
                    if damaged:
                        still = self._damaged(uncast, unrounded, references, again)
                        damaged = {label: finding for label, finding in damaged.items() if label in still}
                        for reference in references.both:
                            reference.forget(again)
                if damaged:
                    return turn, tuple(damaged.values())
            return None
        finally:
            uncast.forget()
            unrounded.forget()

    def _damaged(
        self, uncast: Reference, unrounded: Reference, references: References, turn: Turn
    ) -> dict[str, Finding]:
        """What the casts move much further than the working dtype does, and than rounding the weights does."""
        moved = []
        for ordinary in (unrounded, references.working):
            baseline = Baseline(ordinary.table(turn), references.exact.table(turn), None, ("exact",))
            findings = findings_in(self.referee.compare(uncast.table(turn).shards(), baseline, _CAST_DAMAGE))
            # Rounding an input may rightly move an argmax, which has no figures.
            moved.append({f.label: f for f in findings if (f.error or 0) > (f.allowed or 0)})
        uncast.forget()
        unrounded.forget()
        return {label: finding for label, finding in moved[1].items() if label in moved[0]}
