"""`resume` and `resume-data`."""

from dataclasses import replace

import pytest
import torch

from rankwise.audit.launch.failure import ScriptFailed
from rankwise.audit.recording import NoSteps
from rankwise.audit.resume.saves import steps_to_resume_from
from rankwise.audit.runs import First, Resume
from rankwise.audit.trace.events import Fetch, LoaderPass, State
from rankwise.records.findings import TensorKind
from rankwise.sandbox.uses import FileUse
from traces import NAMES, Training, audit, forward, noise, recorded

SAVED_AT = 4


class Resuming(Training):
    """It saves after step 4. A resumed run's step 1 is the first run's step 5."""

    lost = ""
    written = (FileUse("/run/last.pt", SAVED_AT * 10 + 5, 10_000),)
    read = (FileUse("/run/last.pt", 1000, 10_000, SAVED_AT * 10 + 5),)

    @property
    def is_resumed(self):
        return isinstance(self.spec, Resume)

    def at(self, step, part):
        return step + SAVED_AT * (self.is_resumed and part != self.lost)

    @property
    def trace_options(self):
        return {"written": self.written, "read": self.read}

    def rate(self, step, rank):
        return 0.9 ** self.at(step, "schedule")

    def weight(self, step, rank, name):
        return noise(name, self.at(step, "counter" if step else "weights"))

    def activity(self, step, rank):
        state = bytes([self.at(step, "random state"), rank])
        batch = noise("rows", self.at(step, "position"), rank)
        return replace(super().activity(step, rank), forwards=[forward(batch, random_state=(state,))])

    def began(self, step, rank):
        return replace(super().began(step, rank), at_ns=step * 10 + 2000 * self.is_resumed)

    def last_events(self, rank):
        step = 0 if self.is_resumed else (self.spec.steps or 1) - 1
        moments = noise(self.at(step, "moments")) if self.at(step, "moments") else torch.zeros(8, 6)
        state = State(
            [recorded(TensorKind.WEIGHT, name, self.weight(step, rank, name)) for name in NAMES],
            [recorded(TensorKind.OPTIMIZER_STATE, "exp_avg of up.weight", moments)],
            [recorded(TensorKind.WEIGHT, "<Average>.up", noise(self.at(step, "average")))],
            {"scale": 2.0 ** self.at(step, "scaler")},
        )
        return [state, *super().last_events(rank)]


def outcomes(options=None, **changes):
    verdict = audit(type("Changed", (Resuming,), changes), ["finite", "resume", "resume-data"], **options or {})
    results = (verdict.checks[name] for name in ("resume", "resume-data"))
    return *(each.cause or each.result for each in results), verdict.status, len(verdict.warnings)


@pytest.mark.parametrize(
    ("lost", "expected"),
    [
        ("", ("pass", "pass", 0, 0)),
        ("weights", ("resume_weights", "pass", 1, 0)),
        ("moments", ("resume_state_zero", "pass", 1, 0)),
        ("schedule", ("resume_rate", "pass", 1, 0)),
        ("average", ("resume_module", "pass", 1, 0)),
        ("scaler", ("resume_scaler", "pass", 1, 0)),
        ("counter", ("resume_step", "pass", 1, 0)),
        ("position", ("pass", "rows_again", 1, 0)),
        ("random state", ("pass", "pass", 0, 1)),
    ],
)
def test_what_a_resume_loses_is_named(lost, expected):
    assert outcomes(lost=lost) == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"written": ()},
        {"read": ()},
        {"written": (FileUse("/run/status.json", 45, 20),)},
        {"read": (FileUse("/run/pretrained.pt", 1000, 10_000, 1),)},
        {"read": (FileUse("/run/last.pt", 9000, 10_000, 45),)},
    ],
    ids=["no save", "not read", "too small", "older than training", "read after its first step"],
)
@pytest.mark.parametrize(("options", "status"), [({}, 0), ({"resume_with": ("again",)}, 2)])
def test_without_a_save_that_is_read_both_are_not_checked(changes, options, status):
    assert outcomes(options, **changes) == ("not checked", "not checked", status, 0)


def test_a_save_in_the_background_is_placed_by_its_weights():
    assert outcomes(written=(FileUse("/run/last.pt", 65, 10_000),)) == ("pass", "pass", 0, 0)


def on_disk(folder, content):
    """The changes that put the file which is written and read on a real disk."""
    (folder / "file").write_bytes(bytes(5000) + content.numpy().tobytes())
    return {part: (replace(getattr(Resuming, part)[0], real=str(folder / "file")),) for part in ("written", "read")}


@pytest.mark.parametrize(("step", "expected"), [(SAVED_AT, ("resume_weights", 1)), ("data", ("not checked", 0))])
def test_a_fresh_start_is_a_fault_only_if_the_file_held_the_weights(tmp_path, step, expected):
    changes = on_disk(tmp_path, noise(NAMES[0], step))

    def weight(self, step, rank, name):
        return noise(name, step)

    def start(self, rank, name):
        return weight(self, 0, rank, name)

    resume, _, status, _ = outcomes(weight=weight, start=start, **changes)
    assert (resume, status) == expected


@pytest.mark.parametrize(
    ("ending", "has_read", "expected"),
    [
        (ScriptFailed("error", "KeyError", (0,), "", False, "resumed"), True, ("resume_fails", 1)),
        (ScriptFailed("error", "FileExistsError", (0,), "", False, "resumed"), False, ("not checked", 0)),
        (NoSteps("ended"), True, ("not checked", 2)),
        (NoSteps("ended"), False, ("not checked", 0)),
    ],
)
def test_a_script_that_does_not_train_again(tmp_path, ending, has_read, expected):
    changes = on_disk(tmp_path, noise(NAMES[0], SAVED_AT))

    def trace(self, number):
        if self.is_resumed:
            raise replace(ending, read=changes["read"] if has_read else ())
        return Resuming.trace(self, number)

    def weight(self, step, rank, name):
        return noise(name, step)

    resume, _, status, _ = outcomes(trace=trace, weight=weight, **changes)
    assert (resume, status) == expected


@pytest.mark.parametrize(
    ("loads", "ranks", "expected"),
    [("own", 2, ("pass", 0)), ("first", 2, ("resume_state", 1)), ("own", 1, ("not checked", 2))],
)
def test_state_that_each_rank_holds_for_itself(loads, ranks, expected):
    def last_events(self, rank):
        state, *rest = Resuming.last_events(self, rank)
        owner = 0 if self.is_resumed and loads == "first" else rank
        return [replace(state, optimizer=[recorded(TensorKind.OPTIMIZER_STATE, "m of up.weight", noise(owner))]), *rest]

    resume, _, status, _ = outcomes(
        last_events=last_events, ranks=property(lambda self: range(ranks if self.is_resumed else 2))
    )
    assert (resume, status) == expected


def test_a_save_inside_an_epoch_and_one_at_its_end_are_both_tried():
    class TwoEpochs(Resuming):
        written = tuple(FileUse("/run/last.pt", step * 10 + 5, 10_000) for step in (2, 4, 6, 8))

        def activity(self, step, rank):
            info = LoaderPass(1, 0) if step <= 6 else LoaderPass(2, 6)
            return replace(super().activity(step, rank), fetches=[Fetch(info, 4)])

    assert steps_to_resume_from(TwoEpochs(First()).trace(1)) == [4, 6]


@pytest.mark.parametrize(("folder", "status"), [("/run", 1), ("/elsewhere", 2)])
def test_a_failure_on_another_file_of_the_save_is_no_pass(tmp_path, folder, status):
    changes = on_disk(tmp_path, noise(NAMES[0], SAVED_AT))
    index = FileUse(f"{folder}/.metadata", SAVED_AT * 10 + 5, 10, real=str(tmp_path / "index"))

    def trace(self, number):
        if self.is_resumed:
            read = [replace(index, at_ns=1000, modified_ns=index.at_ns)]
            raise ScriptFailed("error", "Missing key", (0,), "", False, "resumed", read=read)
        return Resuming.trace(self, number)

    def weight(self, step, rank, name):
        return noise(name, step)

    assert outcomes(trace=trace, weight=weight, written=(*changes["written"], index))[2] == status
