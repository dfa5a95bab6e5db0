"""`compile` and `recompute`, and through them `compare_runs`."""

from dataclasses import replace

import pytest

from rankwise.audit.launch.failure import ScriptFailed
from rankwise.audit.runner import MAX_LAUNCHES
from rankwise.audit.trace.spec import Feature
from traces import Source, Training, audit, noise, outcome, with_features


class Healthy(Training):
    """Compiled and recomputed. `error` is added to the gradients while `faulty` is in effect."""

    faulty = Feature.COMPILE

    def __init__(self, spec):
        super().__init__(spec)
        is_compiled = Feature.COMPILE not in spec.disable and not spec.is_reference
        with_features(self, graphs=int(is_compiled), compiled_calls_bypassed=int(not is_compiled), recomputations=1)

    def error(self, step):
        return 0.0

    def gradient(self, step, rank, name):
        size = self.error(step) if self.faulty not in self.spec.disable and name == "up.weight" else 0.0
        return super().gradient(step, rank, name) + size * noise("error") + 1e-7 * noise(self.spec.measures_noise)


class Steady(Healthy):
    def error(self, step):
        return 1e-3


class InOneStep(Healthy):
    def error(self, step):
        return 1e-3 * (step == 7)


class Accident(Healthy):
    """As when one ReLU input changes sign: it repeats on the same numbers, and on no others."""

    def error(self, step):
        return 1e-3 * (step == 7 and not self.spec.round)


class ComesAndGoes(Healthy):
    def error(self, step):
        return 1e-3 * (step == 7 and self.spec.follows is None)


class Gross(Healthy):
    def error(self, step):
        return float(step == 9)


class InRecomputation(Steady):
    faulty = Feature.RECOMPUTE


class Unseeded(Gross):
    def batch(self, step, rank):
        return noise(step, rank, self.spec.follows)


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
        (InRecomputation, "pass"),
        (Steady, "gradients"),
        (InOneStep, "gradients"),
        (ComesAndGoes, "gradients"),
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


@pytest.mark.parametrize(("message", "status"), [("torch.OutOfMemoryError: CUDA out of memory", 0), ("KeyError", 2)])
def test_a_rerun_that_fails_is_no_fault_of_the_script(message, status):
    verdict = audit(failing(message))
    assert (verdict.status, verdict.checks["recompute"].result) == (status, "not checked")
    assert verdict.checks["compile"].result == "pass"


def test_a_steady_fault_needs_no_confirmation():
    source = Source(Steady)
    audit(Steady, ["compile"], source)
    assert not any(spec.round for spec in source.specs)


def test_no_spec_runs_twice_and_few_runs_keep_their_tensors():
    class Accidents(Accident):
        def gradient(self, step, rank, name):
            seed = len(self.spec.disable), self.spec.is_reference
            return Training.gradient(self, step, rank, name) + self.error(step) * noise(seed)

    source = Source(Accidents)
    verdict = audit(Accidents, source=source, against=("alone",))
    assert (verdict.status, source.most_alive) == (0, 5)
    assert 20 < len(set(source.specs)) == len(source.specs) <= MAX_LAUNCHES


def test_steps_that_overflow_in_one_run_are_left_out():
    class Overflowing(Gross):
        def stepped(self, step, rank):
            return replace(super().stepped(step, rank), overflowed=step == 9 and bool(self.spec.disable))

    assert outcome(Overflowing, "compile") == "pass"
