"""Plant each regression of regressions.toml in an overlay of torch, and report which tests of the suite catch it.

python tools/plant.py [--all-tests] [NAME...]
"""

import argparse
import difflib
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from rankwise.records.results import Result, read_results
from rankwise.revisions.overlay import installed_torch, isolated_environment
from rankwise.revisions.patch import apply_to_overlay

ROOT = Path(__file__).parents[1]
REGRESSIONS: dict[str, dict[str, str]] = tomllib.loads(Path(__file__).with_name("regressions.toml").read_text())


def replacement_patch(file: str, old: str, new: str) -> str:
    source = (installed_torch().parent / file).read_text(encoding="utf-8")
    if source.count(old) != 1:
        raise SystemExit(f"{file} holds the text to replace {source.count(old)} times; this needs torch 2.13.0")
    before, after = source.splitlines(keepends=True), source.replace(old, new).splitlines(keepends=True)
    return "".join(difflib.unified_diff(before, after, f"a/{file}", f"b/{file}"))


def patch_for(name: str) -> str:
    return replacement_patch(*(REGRESSIONS[name][key] for key in ("file", "old", "new")))


def failures_with(name: str, selections: list[list[str]]) -> list[Result]:
    """The failures of the first selection of the suite that has any."""
    with tempfile.TemporaryDirectory() as folder:
        overlay, results = Path(folder, "overlay"), Path(folder, "results.jsonl")
        overlay.mkdir()
        apply_to_overlay(patch_for(name), overlay)
        for selection in selections:
            command = [sys.executable, "-m", "pytest", "tests/distributed", "-p", "no:cacheprovider", *selection]
            environment = isolated_environment(Path(folder), overlay)
            subprocess.run([*command, f"--ranks-results={results}"], cwd=ROOT, env=environment, capture_output=True)
            # A regression that keeps tests from even starting would prove nothing about them.
            if failed := [result for result in read_results(results) if result.outcome == "failed"]:
                return failed
    return []


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(REGRESSIONS))
    parser.add_argument("--all-tests", action="store_true", help="run the whole suite for each, to list every catch")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - REGRESSIONS.keys():
        parser.error(f"unknown regression {unknown.pop()}; there are {', '.join(REGRESSIONS)}")
    missed = 0
    for name in arguments.names:
        failed = failures_with(name, [[]] if arguments.all_tests else [["-k", REGRESSIONS[name]["first"]], ["-x"]])
        missed += not failed
        print(f"{'caught' if failed else 'MISSED'} {name}: {REGRESSIONS[name]['what']}")
        for result in failed:
            print(f"    {result.test.rpartition('::')[2]}: {result.signature}", flush=True)
    print(f"{len(arguments.names) - missed} of {len(arguments.names)} caught")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
