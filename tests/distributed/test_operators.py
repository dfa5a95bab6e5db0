"""`rankwise ops` on OpInfo's operators. operator_faults.toml records the faults of each torch version."""

import functools
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from packaging.version import Version

from rankwise.operators.engine.campaign import Campaign
from rankwise.operators.options import SAMPLES, OpsOptions
from rankwise.operators.single.source import Operator, names_to_test
from rankwise.ranks.machine import BackendPolicy
from rankwise.records.known_bugs import bug_of_operator
from rankwise.records.mesh import MeshShape
from rankwise.runner.runner import open_pool

IN_TRANSFORMERS = """
    add mul sum cumsum softmax addmm cat view nn.functional.embedding nn.functional.layer_norm
""".split()  # noqa: SIM905
# For the operators of other models, how many trials of five samples pass. tools/operator_passes.py writes it.
PASSES = tomllib.loads(Path(__file__).with_name("operator_passes.toml").read_text())
RECORDS = tomllib.loads(Path(__file__).with_name("operator_faults.toml").read_text())
# A version that is not recorded is held against the last one before it, and its differences fail.
VERSION = max((v for v in RECORDS if Version(v) <= Version(torch.__version__)), key=Version, default=min(RECORDS))
RECORD = RECORDS[VERSION]
NAMES = sorted({*IN_TRANSFORMERS, *RECORD["compared"].split(), *RECORD["never compared"].split()})
OPTIONS = OpsOptions(MeshShape.parse("tp=2"), SAMPLES["all", "eager"])


class KnownFault(AssertionError):
    pass


@pytest.fixture(scope="module")
def pool():
    # The record is of the CPU.
    with open_pool(BackendPolicy("gloo"), None) as own:
        yield own


@pytest.fixture(scope="module")
def report_of(pool):
    @functools.cache
    def report(name):
        # One trial of an operator that is recorded with fewer samples can take minutes.
        samples = RECORD.get("samples", {}).get(name)
        options = replace(OPTIONS, samples=samples, timeout=900) if samples else OPTIONS
        return Campaign(pool, Operator(name, options)).report()

    return report


def rows():
    """An operator's tests are neighbours, so that one worker runs it once for all."""
    for name in NAMES:
        marks = [] if name in IN_TRANSFORMERS else [pytest.mark.periodic]
        yield pytest.param(name, None, id=name, marks=marks)
        for number, signature in enumerate(RECORD["faults"].get(name, ()), 1):
            bug = bug_of_operator(signature, VERSION)
            reason = f"{bug.name}: {bug.title}" if bug else "operator-error: see docs/torch-bugs.md"
            expected = pytest.mark.xfail(reason=reason, raises=KnownFault, strict=True)
            yield pytest.param(name, signature, id=f"{name}-fault{number}", marks=[*marks, expected])


@pytest.mark.parametrize(("name", "known"), list(rows()))
def test_operator(report_of, name, known):
    report = report_of(name)
    faults = {fault.signature: str(fault.verdict) for fault in report.faults}
    if known in faults:
        raise KnownFault(faults[known])
    if known is None:
        new = [text for signature, text in faults.items() if signature not in RECORD["faults"].get(name, ())]
        assert not new, "\n".join([f"not recorded for torch {VERSION}:", *new])
    assert bool(report.counts["pass"]) == (name in RECORD["compared"].split()), report.notes


@pytest.mark.parametrize("part", range(3))
def test_operators_of_other_models(pool, part):
    """A trial that passed must go on passing: also beside a recorded fault, and where torch could now decline it."""
    # On a torch whose passes are not recorded, those that have no recorded fault must still have none.
    sound = {name: 0 for name in PASSES["2.13.0"] if name not in RECORD["faults"]}
    for name, least in list(PASSES.get(VERSION, sound).items())[part::3]:
        # Not in a marked test's ranks: their hash seeds are new each time, and torch's choice of strategy follows them.
        source = Operator(name, replace(OPTIONS, samples=5))
        outcomes, failures = source.run(Campaign(pool, source).driver, lambda text: None)
        assert name in RECORD["faults"] or not failures, f"{name}: {failures[0].verdict}"
        assert sum(outcome.kind == "pass" for outcome in outcomes) >= least, f"rankwise ops {name} --samples 5"


@pytest.mark.periodic
def test_every_operator_is_recorded(pool):
    assert names_to_test(pool, OPTIONS, []) == NAMES
