"""Record how the suite's fixed programs end on the installed torch, where fixed_programs.toml expects otherwise.

python tools/program_faults.py

Each fault's script is run first. One that does not fail as the fault did is listed, and not recorded.
"""

import json
import sys
import tomllib
from pathlib import Path
from typing import Any

import torch
from operator_faults import script_shows
from packaging.version import Version

from rankwise.operators.engine.campaign import Campaign
from rankwise.operators.families import program_of
from rankwise.operators.options import OpsOptions
from rankwise.operators.programs import ProgramFault, Programs
from rankwise.ranks.machine import BackendPolicy
from rankwise.records.known_bugs import known_bugs
from rankwise.records.mesh import MeshShape
from rankwise.runner.runner import open_pool

SUITE = Path(__file__).parents[1] / "tests" / "distributed"
RECORD = SUITE / "program_faults.toml"
HEADER = "# Where a torch differs from fixed_programs.toml. tools/program_faults.py writes this file.\n"


def differences(row: dict[str, Any]) -> dict[str, ProgramFault]:
    options = OpsOptions(MeshShape.parse(row["mesh"]), 1, row.get("backend"), family=row["family"])
    numbers = sorted({*row["numbers"].split(), *row["known"]}, key=int)
    source = Programs([program_of(options, int(number)) for number in numbers], options)
    with open_pool(BackendPolicy("gloo"), None) as pool:
        outcomes, _ = source.run(Campaign(pool, source).driver)
    found = {}
    for number, program, outcome in zip(numbers, source.programs, outcomes, strict=True):
        fault, bug = ProgramFault(options, program, outcome), known_bugs().get(row["known"].get(number))
        meets_bug = bug and bug.affects(torch.__version__)
        if not (outcome.is_fault and fault.known_bug == bug if meets_bug else outcome.kind == "pass"):
            found[number] = fault
    return found


def as_toml(records: dict[str, dict[str, dict[str, str]]]) -> str:
    lines = [HEADER]
    for version in sorted(records, key=Version):
        for name, endings in records[version].items():
            lines += [f'["{version}".{name}]', *(f"{n} = {json.dumps(each)}" for n, each in endings.items()), ""]
    return "\n".join(lines)


def main() -> int:
    record: dict[str, dict[str, str]] = {}
    shown: dict[str, bool] = {}
    for name, row in tomllib.loads((SUITE / "fixed_programs.toml").read_text()).items():
        for number, fault in differences(row).items():
            ending = fault.signature if fault.outcome.is_fault else fault.outcome.kind
            if fault.outcome.is_fault and not shown.get(ending):
                shown[ending] = script_shows(fault.as_json("gloo"))
            if shown.get(ending, True):
                record.setdefault(name, {})[number] = ending
            else:
                print(f"the script does not show it: {name} {number}: {ending}", flush=True)
    print(f"scripts show {sum(shown.values())} of {len(shown)} causes")
    records = tomllib.loads(RECORD.read_text()) if RECORD.exists() else {}
    RECORD.write_text(as_toml(records | {Version(torch.__version__).public: record}))
    return int(not all(shown.values()))


if __name__ == "__main__":
    sys.exit(main())
