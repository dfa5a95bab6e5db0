"""The first run, shorter epochs, and the verdict."""

import json
from dataclasses import replace

import pytest
from expecttest import assert_expected_inline

from commands import rankwise_in_process
from rankwise.audit.checks import CHECKS
from rankwise.audit.launch.failure import ScriptFailed
from rankwise.audit.options import CheckName
from rankwise.audit.runs import ShortEpoch
from rankwise.audit.trace.events import Fetch, LoaderPass, TrainingEnded
from rankwise.records.errors import UsageError
from traces import Source, Training, audit, noise


def test_every_name_has_its_check():
    assert [name for name, _ in CHECKS] == list(CheckName)


def test_the_text_of_a_pass():
    assert_expected_inline(
        str(audit(Training, against=("alone",))),
        """\
pass on torch 2.13.0: DDP on 2 ranks, 10 steps; no epoch's end was seen
  passed       finite, optimizer, replicas, data, start, reference
  not checked  compile: nothing was compiled
               recompute: no activations were recomputed
               resume, resume-data: the script saved nothing before its step 10""",
    )


class TwoFaults(Training):
    def gradient(self, step, rank, name):
        return noise(step, name) * len(self.ranks)

    def batch(self, step, rank):
        return noise(step)


def test_one_problem_does_not_stop_the_other_checks():
    assert_expected_inline(
        str(audit(TwoFaults, against=("alone",))),
        """\
mismatch in the parallel stage, step 1, ranks 0-1
  mismatch     data: data-parallel ranks train on the same rows: is there no DistributedSampler, or one seed for all?
               reference: the gradients differ from those in the reference
                 all 2 gradients are 2.000 times the reference's
                 a sum over the 2 ranks where a mean was meant?
                 grad down.weight   error 1.0e+00   allowed 1.0e-05   (noise: 0.0e+00)   is scaled by 2
                 grad up.weight   error 1.0e+00   allowed 1.0e-05   (noise: 0.0e+00)   is scaled by 2
  looked at    DDP on 2 ranks, 10 steps; no epoch's end was seen
  passed       finite, optimizer, replicas, start
  not checked  compile: nothing was compiled
               recompute: no activations were recomputed
               resume, resume-data: the script saved nothing before its step 10""",
    )


def test_the_json_has_every_check():
    stored = json.loads(json.dumps(audit(TwoFaults).as_json()))
    assert list(stored["checks"]) == list(CheckName)
    assert (stored["checks"]["data"]["result"], stored["place"], stored["schema"]) == ("mismatch", None, 1)


@pytest.mark.parametrize(("taken", "asked", "status"), [(1, None, 2), (2, None, 2), (3, None, 0), (1, 1, 0), (2, 9, 2)])
def test_a_script_that_gives_up_early_is_no_pass(taken, asked, status):
    class Short(Training):
        def __init__(self, spec):
            super().__init__(spec, steps=taken)

        def last_events(self, rank):
            return [TrainingEnded(self.features, by_itself=True)]

    assert audit(Short, steps=asked).status == status


def test_skipping_every_check_is_no_pass():
    assert audit(Training, ["compile"]).status == 2


def failing(had_started, message="KeyError", detail=""):
    class Failing(Training):
        def trace(self, number):
            raise ScriptFailed("error", message, (1,), detail, had_started, self.spec.name, "2.13.0")

    return Failing


def test_a_failure_counts_only_once_training_has_started():
    assert (audit(failing(True)).verdict, audit(failing(True)).status) == ("error", 1)
    with pytest.raises(UsageError, match="failed before it trained: KeyError"):
        audit(failing(False))


def test_a_known_bug_is_named():
    frames = ("fx/experimental/proxy_tensor.py", "_compute_proxy"), ("distributed/tensor/_api.py", "view")
    detail = "".join(f'  File "/site/torch/{file}", line 1, in {function}\n' for file, function in frames)
    (note,) = audit(failing(True, "RecursionError: too deep", detail)).notes
    assert "overflows the stack in AOTAutograd" in note


class LongEpochs(Training):
    """An epoch has 1,001 batches of 4 rows on each rank, and a step takes 2 of them."""

    def __init__(self, spec):
        super().__init__(spec, steps=2 if getattr(spec, "scouts", False) else 10)

    def activity(self, step, rank):
        info = LoaderPass(1, 0, 8004, cuttable_batches=1001, is_cut=bool(self.spec.cut))
        return replace(super().activity(step, rank), fetches=[Fetch(info, 4, (step, rank))] * 2)

    def last_events(self, rank):
        return [TrainingEnded(self.features, scouted_for=50 * getattr(self.spec, "scouts", False))]


class BrokenByTheCut(LongEpochs):
    def trace(self, number):
        if self.spec.cut:
            raise ScriptFailed("error", "StopIteration", (0,), "", True, self.spec.name)
        return super().trace(number)


class ScheduleFromTheDataSet(LongEpochs):
    def rate(self, step, rank):
        return 0.1 / (step if self.spec.cut and not self.spec.as_reference else 1)


def test_a_long_epoch_loses_whole_steps():
    source = Source(LongEpochs)
    audit(LongEpochs, source=source)
    assert [spec.cut for spec in source.specs] == [None, ShortEpoch(8008, (501 - 44) * 16, slack=8)]


@pytest.mark.parametrize("training", [BrokenByTheCut, ScheduleFromTheDataSet])
def test_cutting_causes_no_alarm(training):
    source = Source(training)
    verdict = audit(training, source=source, against=("alone",))
    assert (verdict.status, source.specs[-1].cut, verdict.checks["reference"].result) == (0, None, "pass")


def test_a_fault_that_the_cut_cannot_cause_stands_beside_one_that_it_can():
    class SameRowsToo(ScheduleFromTheDataSet):
        def batch(self, step, rank):
            return noise(step)

    checks = audit(SameRowsToo, against=("alone",)).checks
    assert (checks["data"].result, checks["reference"].result) == ("mismatch", "not checked")


def test_given_steps_are_not_cut():
    source = Source(LongEpochs)
    audit(LongEpochs, source=source, steps=5)
    assert [(getattr(spec, "scouts", False), spec.cut) for spec in source.specs] == [(False, None)]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--skip", "replica"], "there are finite, optimizer, replicas"),
        (["--resume-with", ""], "--resume-with is empty"),
        (["--resume-with", "srun python a.py"], "inside the allocation"),
        (["--against", "python 'a.py"], "--against is not a command"),
        (["--keep", "."], "exists already"),
        (["--keep", "no/such/folder"], "no such folder"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(flags, words):
    done = rankwise_in_process("audit", *flags, "--", "python", "train.py")
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--require", "compiled"], "--require 'compiled' is no check; there are finite, "),
        (["--accept", "place"], "--accept 'place' is no cause; there are nonfinite_start, "),
        (["--require", "data", "--skip", "data"], "data is both skipped and required"),
    ],
)
def test_names_that_make_no_sense_are_refused(options, words):
    done = rankwise_in_process("audit", *options, "--", "true")
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr
