"""`rankwise ops --programs`: a random program agrees with its plain version, unless it meets a known bug."""

import os
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.version import Version

from in_this_rank import completed, runner_of
from rankwise.operators.engine.campaign import Campaign
from rankwise.operators.engine.searches import run_each
from rankwise.operators.families import drawn_programs, program_of
from rankwise.operators.options import OpsOptions
from rankwise.operators.programs import ProgramFault
from rankwise.ranks.machine import BackendPolicy
from rankwise.records.known_bugs import known_bugs
from rankwise.records.mesh import MeshShape
from rankwise.runner.runner import open_pool

SETS = tomllib.loads(Path(__file__).with_name("fixed_programs.toml").read_text())
RECORDS = tomllib.loads(Path(__file__).with_name("program_faults.toml").read_text())
# For each set, the programs that end otherwise on this torch: with a fault's signature, `pass` or `unsupported`.
DIFFERENCES = RECORDS.get(Version(torch.__version__).public, {})
# The periodic job sets another one for each run.
NEW_SEED = int(os.environ.get("PROGRAMS_SEED", "1"))


class KnownFault(AssertionError):
    pass


def fixed_programs():
    """Several programs share a test, since they fill DTensor's caches for each other."""
    for name, row in SETS.items():
        ranks = pytest.mark.ranks(MeshShape.parse(row["mesh"]).world_size)
        differences = DIFFERENCES.get(name, {})
        alone = row["known"].keys() | {number for number, ending in differences.items() if ending != "unsupported"}
        numbers = [number for number in row["numbers"].split() if number not in row["known"]]
        for start in range(0, len(numbers), row["in one test"]):
            own = [number for number in numbers[start : start + row["in one test"]] if number not in alone]
            yield pytest.param(name, own, id=f"{name}-from-{numbers[start]}", marks=ranks)
        for number in sorted(alone, key=int):
            reason = reason_to_fail(name, number)
            expected = pytest.mark.xfail(bool(reason), reason=reason, raises=KnownFault, strict=True)
            yield pytest.param(name, [number], id=f"{name}-{number}", marks=[ranks, expected])


def reason_to_fail(name, number):
    if ending := DIFFERENCES.get(name, {}).get(number):
        return "" if ending in ("pass", "unsupported") else f"program-fault: {ending}"
    bug = known_bugs()[SETS[name]["known"][number]]
    return f"{bug.name}: {bug.title}" if bug.affects(torch.__version__) else ""


def account(faults):
    return "\n\n".join(f"{fault.signature}\n{fault.verdict}" for fault in faults)


@pytest.mark.parametrize(("name", "numbers"), list(fixed_programs()))
def test_fixed_programs(request, name, numbers):
    row = SETS[name]
    options = OpsOptions(MeshShape.parse(row["mesh"]), 1, row.get("backend"), family=row["family"])
    runner = runner_of(request, options)
    for number in numbers:
        program = program_of(options, int(number))
        (outcome,) = completed(run_each([program], runner), runner)
        fault = ProgramFault(options, program, outcome)
        recorded, bug = DIFFERENCES.get(name, {}).get(number), known_bugs().get(row["known"].get(number))
        if outcome.is_fault and (fault.signature == recorded or (bug and fault.known_bug == bug)):
            raise KnownFault(account([fault]))
        assert not outcome.is_fault, f"program {number}: {account([fault])}\n{outcome.detail}"
        assert outcome.kind in ("pass", recorded), f"{number}: {outcome}"


@pytest.mark.periodic
@pytest.mark.parametrize(
    ("family", "mesh", "backend", "count"),
    [
        ("dtensor", "tp=2", "aot_eager", 150),
        ("dtensor", "dp=2,tp=2", "aot_eager", 40),
        ("dtensor", "tp=2", "inductor", 20),
        ("training", "tp=2", "aot_eager", 500),
        ("training", "tp=4", "aot_eager", 150),
        ("training", "tp=2", "inductor", 100),
    ],
)
def test_new_programs(family, mesh, backend, count):
    options = OpsOptions(MeshShape.parse(mesh), 1, backend, seed=NEW_SEED, programs=count, family=family)
    # The known bugs were recorded on the CPU.
    with open_pool(BackendPolicy("gloo"), None) as pool:
        report = Campaign(pool, drawn_programs(options)).report()
    new = [fault for fault in report.faults if not fault.known_bug]
    assert not new, f"rankwise ops {options.flags()} --scripts found\n\n{account(new)}"
    assert report.counts["pass"] >= count / 3
