"""`compile` and `recompute`, and through them `compare/steps.py`."""

from dataclasses import replace

import pytest
import torch

from rankwise.audit.causes import Cause
from rankwise.audit.launch.failure import ScriptFailed
from rankwise.audit.limits import MAX_RUNS, RUNS_AFTER_A_FAULT
from rankwise.audit.runs import Confirm, Feature, First, Noise
from traces import Source, Training, audit, noise, outcome, with_features


class Healthy(Training):
    """Compiled and recomputed. `error` is added to the gradients while `faulty` is in effect."""

    faulty = Feature.COMPILE

    def __init__(self, spec):
        super().__init__(spec)
        is_compiled = Feature.COMPILE not in spec.disable and not spec.as_reference
        with_features(self, graphs=int(is_compiled), compiled_calls_bypassed=int(not is_compiled), recomputations=1)

    def error(self, step):
        return 0.0

    def gradient(self, step, rank, name):
        size = self.error(step) if self.faulty not in self.spec.disable and name == "up.weight" else 0.0
        return super().gradient(step, rank, name) + size * noise("error") + 1e-7 * noise(isinstance(self.spec, Noise))


class Steady(Healthy):
    def error(self, step):
        return 1e-3


class InOneStep(Healthy):
    def error(self, step):
        return 1e-3 * (step == 7)


class Accident(Healthy):
    """As when one ReLU input changes sign: it repeats on the same numbers, and on no others."""

    def error(self, step):
        return 1e-3 * (step == 7 and not self.round)


class ComesAndGoes(Healthy):
    def error(self, step):
        return 1e-3 * (step == 7 and isinstance(self.spec, First))


class UnluckyNoise(Healthy):
    """As with ReLUs in half precision: some change their sign in every run but one, that of step 7's noise."""

    def error(self, step):
        return 1e-3

    def gradient(self, step, rank, name):
        is_flipped = isinstance(self.spec, Noise) and step != 7
        return super().gradient(step, rank, name) + 1e-3 * is_flipped * noise("flips")


class BeyondTheUsualNoise(UnluckyNoise):
    def error(self, step):
        return 1e-2 if step == 7 else 1e-3


class Gross(Healthy):
    def error(self, step):
        return float(step == 9)


class InRecomputation(Steady):
    faulty = Feature.RECOMPUTE


class Unseeded(Gross):
    def batch(self, step, rank):
        return noise(step, rank, isinstance(self.spec, First))


class OwnStance(Healthy):
    def __init__(self, spec):
        super().__init__(spec)
        with_features(self, graphs=1)


def failing(message):
    class Failing(Healthy):
        def trace(self, number):
            if Feature.RECOMPUTE in self.spec.disable:
                raise ScriptFailed("error", message, (0,), "", had_started=True, run=self.spec.name)
            return super().trace(number)

    return Failing


@pytest.mark.parametrize(
    ("training", "expected"),
    [
        (Training, "not checked"),
        (Healthy, "pass"),
        (Accident, "pass"),
        (UnluckyNoise, "pass"),
        (InRecomputation, "pass"),
        (Steady, "gradients"),
        (InOneStep, "gradients"),
        (ComesAndGoes, "gradients"),
        (BeyondTheUsualNoise, "gradients"),
        (Gross, "gradients"),
        (Unseeded, "not checked"),
        (OwnStance, "not checked"),
    ],
)
def test_compile(training, expected):
    assert outcome(training, "compile") == expected


@pytest.mark.parametrize(
    ("training", "expected"), [(Training, "not checked"), (Steady, "pass"), (InRecomputation, "gradients")]
)
def test_recompute(training, expected):
    assert outcome(training, "recompute") == expected


@pytest.mark.parametrize(("training", "stage"), [(Steady, "compiled"), (InRecomputation, "parallel")])
def test_the_stage_says_what_to_blame(training, stage):
    assert audit(training).stage == stage


@pytest.mark.parametrize("message", ["torch.OutOfMemoryError: CUDA out of memory", "KeyError"])
def test_a_rerun_that_fails_is_no_fault_of_the_script_and_no_pass(message):
    verdict = audit(failing(message))
    assert (verdict.status, verdict.checks["recompute"].result) == (2, "not checked")
    assert verdict.checks["compile"].result == "pass"


def test_a_steady_fault_needs_no_confirmation():
    source = Source(Steady)
    audit(Steady, ["compile"], source)
    assert not any(isinstance(spec, Confirm) for spec in source.specs)


def test_no_spec_runs_twice_and_few_runs_keep_their_tensors():
    class Accidents(Accident):
        def gradient(self, step, rank, name):
            seed = len(self.spec.disable), bool(self.spec.as_reference)
            return Training.gradient(self, step, rank, name) + self.error(step) * noise(seed)

    source = Source(Accidents)
    verdict = audit(Accidents, source=source, against=("alone",))
    assert (verdict.status, source.most_alive) == (0, 5)
    # A run whose tensors are freed at once must be made again for another check.
    lasting = [spec for spec in source.specs if not isinstance(spec, Noise | Confirm)]
    assert (len(set(lasting)), 20 < len(source.specs) <= MAX_RUNS) == (len(lasting), True)


def test_steps_that_overflow_in_one_run_are_left_out():
    class Overflowing(Gross):
        def stepped(self, step, rank):
            return replace(super().stepped(step, rank), overflowed=step == 9 and bool(self.spec.disable))

    assert outcome(Overflowing, "compile") == "pass"


@pytest.mark.parametrize(
    ("training", "applies", "status"), [(Training, False, 0), (Unseeded, True, 2), (OwnStance, True, 2)]
)
def test_a_check_that_cannot_tell_is_no_pass(training, applies, status):
    verdict = audit(training)
    assert (verdict.checks["compile"].applies, verdict.status) == (applies, status)
    assert audit(training, require=frozenset({"compile"})).status == 2


@pytest.mark.parametrize(("field", "cause"), [("fallbacks", "fell_back"), ("recompile_limits", "recompile_limit")])
def test_what_ran_in_eager_is_a_fault_with_its_reason(field, cause):
    class Eager(Healthy):
        def __init__(self, spec):
            super().__init__(spec)
            with_features(self, **{field: (("block", "the reason"),)})

    result = audit(Eager).checks["compile"]
    assert (result.cause, result.reason.endswith("the reason")) == (cause, True)

    accept = frozenset({Cause[cause.upper()]})
    verdict = audit(Eager, accept=accept)
    assert (verdict.status, verdict.checks["compile"].result, len(verdict.warnings)) == (0, "pass", 1)
    assert outcome(type("AlsoWrong", (Eager, Steady), {}), "compile", accept=accept) == "gradients"


def test_an_accepted_lost_gradient_hides_no_other():
    class LostAndWrong(Steady):
        def gradient(self, step, rank, name):
            return super().gradient(step, rank, name) * (name == "up.weight" or Feature.COMPILE in self.spec.disable)

    assert outcome(LostAndWrong, "compile") == "lost_gradients"
    assert outcome(LostAndWrong, "compile", accept=frozenset({Cause.LOST_GRADIENTS})) == "gradients"


def test_a_fault_is_told_before_its_place_is_looked_for():
    source, told = Source(Steady), []
    audit(Steady, source=source, tell=lambda text: told.append((len(source.specs), text)))
    ((runs, text),) = told
    assert (runs, "mismatch: the gradients differ" in text, f"at most {RUNS_AFTER_A_FAULT} runs" in text) == (
        3,
        True,
        True,
    )


def test_a_step_that_overflows_while_it_is_confirmed_is_not_compared():
    class Overflowing(Accident):
        def stepped(self, step, rank):
            return replace(super().stepped(step, rank), overflowed=bool(self.round))

    result = audit(Overflowing).checks["compile"]
    assert (result.result, result.reason.startswith("9 steps agree")) == ("pass", True)


@pytest.mark.parametrize(
    ("size", "is_noise", "expected"), [(1e-8, True, "pass"), (1e-8, False, "gradients"), (1e-2, True, "gradients")]
)
def test_a_scalar_is_excused_only_if_it_is_dust_and_noise(size, is_noise, expected):
    class Scalar(Healthy):
        def gradient(self, step, rank, name):
            if name == "up.weight":
                return noise(step)
            # In most steps the nudge happens to leave it as it is.
            is_moved = is_noise and isinstance(self.spec, Noise) and step % 5 == 0
            return torch.tensor([size * (1 + bool(self.spec.disable)) * (1 - 2 * is_moved)])

        def start(self, rank, name):
            return noise(name) if name == "up.weight" else torch.ones(1)

    assert outcome(Scalar, "compile") == expected


def test_nan_that_goes_away_with_compile_off_is_the_compilers():
    class NotANumber(Healthy):
        def gradient(self, step, rank, name):
            return noise(step) * (1 if self.spec.disable or step < 4 else torch.nan)

    verdict = audit(NotANumber)
    assert (verdict.stage, verdict.checks["finite"].result) == ("compiled", "mismatch")


@pytest.mark.parametrize(("training", "expected"), [(InOneStep, "gradients"), (Accident, "pass")])
def test_an_accepted_fault_leaves_the_others_to_be_confirmed(training, expected):
    class AlsoLost(training):
        def gradient(self, step, rank, name):
            return super().gradient(step, rank, name) * (name == "up.weight" or Feature.COMPILE in self.spec.disable)

    assert outcome(AlsoLost, "compile", accept=frozenset({Cause.LOST_GRADIENTS})) == expected


def test_an_accepted_fallback_does_not_meet_a_requirement():
    class AllEager(Training):
        def __init__(self, spec):
            super().__init__(spec)
            with_features(self, fallbacks=(("block", "the reason"),))

    assert audit(AllEager, accept=frozenset({Cause.FELL_BACK}), require=frozenset({"compile"})).status == 2
