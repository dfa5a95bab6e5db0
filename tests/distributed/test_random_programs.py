"""`rankwise ops --programs`: a random program agrees with its plain version, unless it meets a known bug."""

import os

import pytest
import torch
from rankwise.operators.dtensor_programs.campaign import Campaign
from rankwise.operators.dtensor_programs.fault import ProgramFault

from rankwise.operators.options import Options
from rankwise.ranks.machine import BackendPolicy
from rankwise.records.known_bugs import known_bugs
from rankwise.records.mesh import MeshShape
from rankwise.runner.runner import open_pool

# The fixed programs that meet a known bug, by number. Any change to the steps or the generator draws other programs.
KNOWN = {
    1: "local-across-graph-break",
    15: "compiled-autograd-other-gradient",
    16: "local-across-graph-break",
    17: "derived-symbolic-size",
}
# The periodic job sets another one for each run.
NEW_SEED = int(os.environ.get("PROGRAMS_SEED", "1"))


@pytest.fixture(scope="module")
def pool():
    # The known bugs were recorded on the CPU.
    with open_pool(BackendPolicy("gloo"), None) as own:
        yield own


def campaign_of(pool, mesh, backend, seed, count):
    return Campaign(pool, Options(MeshShape.parse(mesh), 1, backend, seed=seed, programs=count))


def account(campaign, faults):
    command = f"rankwise ops {campaign.options.flags()} --scripts found"
    return "\n\n".join([command, *(f"{fault.signature}\n{fault.verdict}" for fault in faults)])


def test_fixed_programs(pool):
    campaign = campaign_of(pool, "tp=2", "aot_eager", 0, 20)
    programs = campaign.programs()
    outcomes = campaign.outcomes_of(programs)
    faults = {
        number: ProgramFault(campaign.options, programs[number], outcome)
        for number, outcome in enumerate(outcomes)
        if outcome.is_fault
    }
    met = {number: fault.known_bug and fault.known_bug.name for number, fault in faults.items()}
    expected = {number: name for number, name in KNOWN.items() if known_bugs()[name].affects(torch.__version__)}
    assert met == expected, account(campaign, faults.values())
    assert sum(outcome.kind == "unsupported" for outcome in outcomes) <= 4  # Which programs eager declines varies.


@pytest.mark.periodic
@pytest.mark.parametrize(
    ("mesh", "backend", "count"), [("tp=2", "aot_eager", 150), ("dp=2,tp=2", "aot_eager", 40), ("tp=2", "inductor", 20)]
)
def test_new_programs(pool, mesh, backend, count):
    campaign = campaign_of(pool, mesh, backend, NEW_SEED, count)
    report = campaign.report_on(campaign.programs())
    new = [fault for fault in report.faults if not fault.known_bug]
    assert not new, account(campaign, new)
    assert report.counts["pass"] >= count / 3
