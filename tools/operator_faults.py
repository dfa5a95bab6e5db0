"""Record the installed torch's operator faults for the suite, from the results of `rankwise ops`.

python tools/operator_faults.py [--check-only] [--compiled] RESULTS...

Each fault's script is run first. One that does not fail as the fault did is listed, and not recorded.
An operator's last result counts, and one that has none keeps its record. --compiled records the faults of the
compiled stage, which are for docs/torch-bugs.md alone.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import tomllib
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version

from rankwise.operators.options import SAMPLES
from rankwise.operators.outcome import COLLECTIVES_DIFFER
from rankwise.records.results import read_results

RECORD = Path(__file__).parents[1] / "tests" / "distributed" / "operator_faults.toml"
HEADER = "# What `rankwise ops` finds on each torch. tools/operator_faults.py writes this file.\n"
SCRIPT_SECONDS = 90


def script_shows(fault: dict[str, Any]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(fault["script"])
        process = subprocess.Popen(
            [sys.executable, script], stderr=subprocess.PIPE, errors="replace", start_new_session=True
        )
        try:
            _, output = process.communicate(timeout=SCRIPT_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return bool(fault["verdict"] == "hang")
    if fault["verdict"] == "mismatch":
        return "AssertionError" in output.strip().rpartition('script.py", line')[2]
    if fault["message"].startswith(COLLECTIVES_DIFFER):
        return "rank 0 issues" in output
    # Ranks may raise different errors in one call, and the script shows only the first.
    kind = fault["message"].partition(":")[0].rpartition(".")[2]
    return process.returncode != 0 and (fault["verdict"] != "error" or kind in output or "in <lambda>" in output)


def samples_of(details: dict[str, Any]) -> int:
    return int(re.findall(r"--samples (\d+)", details["flags"])[0])


def as_toml(records: dict[str, dict[str, Any]]) -> str:
    lines = [HEADER]
    for version in sorted(records, key=Version):
        lines.append(f'["{version}"]')
        for key in ("compared", "never compared"):
            lines.append(
                f'"{key}" = """\n{textwrap.fill(records[version][key].strip(), 120, break_on_hyphens=False)}\n"""'
            )
        if samples := records[version].get("samples"):
            lines += [f'\n["{version}".samples]', *(f'"{name}" = {count}' for name, count in sorted(samples.items()))]
        for table in ("faults", "compiled"):
            lines.append(f'\n["{version}".{table}]')
            for name, signatures in sorted(records[version].get(table, {}).items()):
                lines.append("\n".join([f'"{name}" = [', *(f"    {json.dumps(each)}," for each in signatures), "]"]))
        lines.append("")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--check-only", action="store_true", help="only run the scripts")
    parser.add_argument("--compiled", action="store_true", help="the results are from a run with --backend")
    arguments = parser.parse_args()
    version = Version(torch.__version__).public
    results = [result for file in arguments.results for result in read_results(file) if result.details]
    if not results:
        parser.error("no operator has a verdict in these results")
    if other := {Version(result.torch).public for result in results} - {version}:
        parser.error(f"the results are from torch {other.pop()}, and this is {version}")
    operators = {result.test.partition("::")[0]: result.details or {} for result in results}
    stage = "compiled" if arguments.compiled else "parallel"
    faults = {name: [f for f in details["faults"] if f["stage"] == stage] for name, details in operators.items()}
    shown: dict[str, bool] = {}
    for name, own in faults.items():
        for fault in (fault for fault in own if not shown.get(fault["signature"])):
            shown[fault["signature"]] = script_shows(fault)
            if not shown[fault["signature"]]:
                print(f"the script does not show it: {name}: {fault['signature']}", flush=True)
    print(f"scripts show {sum(shown.values())} of {len(shown)} causes")
    if not arguments.check_only:
        records = tomllib.loads(RECORD.read_text()) if RECORD.exists() else {}
        record = records.setdefault(version, {"compared": "", "never compared": ""})
        table = "compiled" if arguments.compiled else "faults"
        new = {name: sorted(f["signature"] for f in own if shown[f["signature"]]) for name, own in faults.items()}
        record[table] = {name: signatures for name, signatures in (record.get(table, {}) | new).items() if signatures}
        if not arguments.compiled:
            compared = {name for name, details in operators.items() if details["outcomes"].get("pass")}
            compared |= set(record["compared"].split()) - operators.keys()
            record["compared"] = " ".join(sorted(compared))
            record["never compared"] = " ".join(sorted({*record["never compared"].split(), *operators} - compared))
            samples = record.get("samples", {}) | {name: samples_of(details) for name, details in operators.items()}
            record["samples"] = {name: count for name, count in samples.items() if count != SAMPLES["all", "eager"]}
        RECORD.write_text(as_toml(records))
    return int(not all(shown.values()))


if __name__ == "__main__":
    sys.exit(main())
