"""Record the installed torch's operator faults for the suite, from the results of `rankwise ops` with its defaults.

python tools/operator_faults.py [--check-only] RESULTS...

Each fault's script is run first. One that does not fail as the fault did is listed, and not recorded.
Operators that have no result keep their record.
"""

import argparse
import json
import multiprocessing
import os
import runpy
import sys
import tempfile
import textwrap
import tomllib
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
import torch.distributed.tensor
from packaging.version import Version

from rankwise.records.results import read_results

RECORD = Path(__file__).parents[1] / "tests" / "distributed" / "operator_faults.toml"
HEADER = "# What `rankwise ops` finds on each torch. tools/operator_faults.py writes this file.\n"


def run_script(script: Path, log: Path) -> None:
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    runpy.run_path(str(script), run_name="__main__")


def script_shows(fault: dict[str, Any]) -> bool:
    """In a fork, which has torch loaded already."""
    with tempfile.TemporaryDirectory() as folder:
        script, log = Path(folder, "script.py"), Path(folder, "log")
        script.write_text(fault["script"])
        process = multiprocessing.get_context("fork").Process(target=run_script, args=(script, log))
        process.start()
        process.join()
        output = log.read_text(errors="replace")
    if fault["verdict"] == "mismatch":
        return "AssertionError" in output.strip().rpartition('script.py", line')[2]
    # Ranks may raise different errors in one call, and the script shows only the first.
    kind = fault["message"].partition(":")[0].rpartition(".")[2]
    return process.exitcode != 0 and (fault["verdict"] != "error" or kind in output or "in <lambda>" in output)


def as_toml(records: dict[str, dict[str, Any]]) -> str:
    lines = [HEADER]
    for version in sorted(records, key=Version):
        lines.append(f'["{version}"]')
        for key in ("compared", "never compared"):
            lines.append(
                f'"{key}" = """\n{textwrap.fill(records[version][key].strip(), 120, break_on_hyphens=False)}\n"""'
            )
        lines.append(f'\n["{version}".faults]')
        for name, signatures in sorted(records[version]["faults"].items()):
            lines.append("\n".join([f'"{name}" = [', *(f"    {json.dumps(each)}," for each in signatures), "]"]))
        lines.append("")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--check-only", action="store_true", help="only run the scripts")
    arguments = parser.parse_args()
    version = Version(torch.__version__).public
    results = [result for file in arguments.results for result in read_results(file) if result.details]
    if other := {Version(result.torch).public for result in results} - {version}:
        parser.error(f"the results are from torch {other.pop()}, and this is {version}")
    operators = {result.test.partition("::")[0]: result.details or {} for result in results}
    shown: dict[str, bool] = {}
    for name, details in operators.items():
        for fault in (fault for fault in details["faults"] if not shown.get(fault["signature"])):
            shown[fault["signature"]] = script_shows(fault)
            if not shown[fault["signature"]]:
                print(f"the script does not show it: {name}: {fault['signature']}", flush=True)
    print(f"scripts show {sum(shown.values())} of {len(shown)} causes")
    faults = {
        name: sorted(f["signature"] for f in d["faults"] if shown[f["signature"]]) for name, d in operators.items()
    }
    compared = {name for name, details in operators.items() if details["outcomes"].get("pass")}
    if not arguments.check_only:
        records = tomllib.loads(RECORD.read_text()) if RECORD.exists() else {}
        old = records.get(version, {"compared": "", "never compared": "", "faults": {}})
        compared |= set(old["compared"].split()) - operators.keys()
        records[version] = {
            "compared": " ".join(sorted(compared)),
            "never compared": " ".join(sorted({*old["never compared"].split(), *operators} - compared)),
            "faults": {name: signatures for name, signatures in (old["faults"] | faults).items() if signatures},
        }
        RECORD.write_text(as_toml(records))
    return int(not all(shown.values()))


if __name__ == "__main__":
    sys.exit(main())
