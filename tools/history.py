"""Take real fixes back in an overlay of torch, and report which of them the default suite catches.

python tools/history.py witness [NAME...]        each witness must pass on this torch, and fail without the fix
python tools/history.py suite DIR [NAME...]      DIR keeps which tests reach which lines, and is filled on first use
python tools/history.py gate [NAME...]           what `verify-fix --affected --only-regressions` says, and how soon

history/VERSION.toml lists the fixes that the installed torch has, and history/witnesses_VERSION.py shows each.
"""

import argparse
import difflib
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version
from plant import failures_with, show
from reach import ROOT, SITE, Reach, measure

SUITE = ["tests/distributed", "-n", "2", "--dist", "worksteal"]
FOLDER = Path(__file__).with_name("history")
VERSION = Version(version("torch")).base_version
WITNESSES = FOLDER / f"witnesses_{VERSION.replace('.', '_')}.py"


@dataclass(frozen=True)
class Fix:
    name: str
    what: str
    # Each has a `file` of torch, the text `fixed` that occurs once in it, and the text `broken` that takes its place.
    edits: Sequence[dict[str, str]]
    link: str = ""

    @property
    def witness(self) -> str:
        return f"{WITNESSES}::test_{self.name.replace('-', '_')}"


def taken_back(fixes: Sequence[Fix]) -> dict[str, str]:
    """The source of each file that changes."""
    sources: dict[str, str] = {}
    for fix in fixes:
        for edit in fix.edits:
            source = sources.get(edit["file"]) or (SITE / edit["file"]).read_text(encoding="utf-8")
            if (count := source.count(edit["fixed"])) != 1:
                raise SystemExit(f"{fix.name}: {edit['file']} holds the text to replace {count} times")
            sources[edit["file"]] = source.replace(edit["fixed"], edit["broken"])
    return sources


def changed_lines(file: str, source: str) -> list[int]:
    """The installed file's lines that differ from `source`, and the one on each side, which may be all that is run."""
    installed = (SITE / file).read_text(encoding="utf-8").splitlines()
    hunks = difflib.SequenceMatcher(None, installed, source.splitlines()).get_grouped_opcodes(1)
    return [line + 1 for hunk in hunks for line in range(hunk[0][1], hunk[-1][2])]


def check_witnesses(fixes: Sequence[Fix]) -> int:
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *(fix.witness for fix in fixes)]
    status = subprocess.run(command, cwd=ROOT).returncode
    for fix in fixes:
        failed = failures_with(taken_back([fix]), [[fix.witness]])
        print(f"{'shown' if failed else 'NOT SHOWN'} {fix.name}")
        show(failed)
        status |= not failed
    return status


def likely_tests(fix: Fix, reach: Reach, seconds: float) -> list[str]:
    """The tests that reach a fix's lines, for so many seconds. Those that reach its rarest lines come first."""
    by_line = (
        reach.tests_of(file, [line]) for file, text in taken_back([fix]).items() for line in changed_lines(file, text)
    )
    # A test of random programs tries far more than its time would suggest.
    in_order = (sorted(own, key=lambda test: "fixed_programs" not in test) for own in sorted(by_line, key=len))
    tests = list(dict.fromkeys(test for own in in_order for test in own))
    spent = itertools.accumulate(reach.seconds[test] for test in tests)
    return [test for test, total in zip(tests, spent, strict=True) if total - reach.seconds[test] < seconds]


def check_suite(fixes: Sequence[Fix], everything: Sequence[Fix], folder: Path, seconds: float, is_quick: bool) -> int:
    area: dict[str, list[str]] = {edit["file"]: [] for fix in everything for edit in fix.edits}
    measure(folder, SUITE)
    reach = Reach(folder, area)

    def is_caught(fix: Fix, tests: Sequence[str]) -> bool:
        failed = failures_with(taken_back([fix]), [["-x", "--ranks-timeout=60", *tests]] if tests else [])
        print(f"{'caught' if failed else 'not caught'} by {len(tests)} tests: {fix.name}")
        show(failed)
        return bool(failed)

    missed = [fix for fix in fixes if not is_caught(fix, likely_tests(fix, reach, seconds))]
    if missed and not is_quick:
        # A test that passes with all of them taken back catches none.
        failed = failures_with(taken_back(missed), [[*SUITE, "--ranks-timeout=60"]])
        suspects = sorted(
            (each.test for each in failed if each.test in reach.seconds), key=lambda test: reach.seconds[test]
        )
        print(f"with the other {len(missed)} taken back at once, the whole suite has {len(suspects)} failures")
        show(failed)
        missed = [fix for fix in missed if not is_caught(fix, suspects)]
    for fix in missed:
        print(f"MISSED {fix.name}: {fix.what}")
    print(f"{len(fixes) - len(missed)} of {len(fixes)} caught")
    return int(bool(missed))


def time_gate(fixes: Sequence[Fix]) -> int:
    """The first run makes the map, and is not counted."""
    times, missed = [], 0
    for number, fix in enumerate([fixes[0], *fixes]):
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as patch:
            for file, source in taken_back([fix]).items():
                sides = (text.splitlines(keepends=True) for text in ((SITE / file).read_text(encoding="utf-8"), source))
                patch.writelines(difflib.unified_diff(next(sides), next(sides), f"a/{file}", f"b/{file}"))
            patch.flush()
            gate = ["verify-fix", "--patch", patch.name, "--affected", "--only-regressions", "--", *SUITE]
            start = time.perf_counter()
            done = subprocess.run([sys.executable, "-m", "rankwise", *gate], cwd=ROOT, capture_output=True, text=True)
            seconds = time.perf_counter() - start
        rows = [line for line in done.stdout.splitlines() if line.startswith(("Affected", "| broken"))]
        verdict = {0: "MISSED", 1: "caught"}.get(done.returncode, done.stderr)
        print(f"{verdict} in {seconds:.0f} s: {fix.name}", *rows[:2], sep="\n    ", flush=True)
        times += [seconds] if number else []
        missed += bool(number) and done.returncode != 1
    print(f"{len(fixes) - missed} of {len(fixes)} caught; the median is {statistics.median(times):.0f} s")
    return int(missed > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    witness, suite = commands.add_parser("witness"), commands.add_parser("suite")
    suite.add_argument("folder", type=Path, metavar="DIR")
    suite.add_argument("--seconds", type=float, default=60, help="of likely tests for one fix, as they were measured")
    suite.add_argument("--quick", action="store_true", help="do not go on to the whole suite")
    for command in (witness, suite, commands.add_parser("gate")):
        command.add_argument("names", nargs="*", metavar="NAME")
    arguments = parser.parse_args()
    if not (table := FOLDER / f"{VERSION}.toml").exists():
        parser.error(f"no fixes are listed for torch {VERSION}")
    fixes = {name: Fix(name, **row) for name, row in tomllib.loads(table.read_text(encoding="utf-8")).items()}
    if unknown := set(arguments.names) - fixes.keys():
        parser.error(f"unknown fix {unknown.pop()}; there are {', '.join(fixes)}")
    chosen = [fixes[name] for name in arguments.names or fixes]
    if arguments.command == "witness":
        return check_witnesses(chosen)
    if arguments.command == "gate":
        return time_gate(chosen)
    return check_suite(chosen, list(fixes.values()), arguments.folder.absolute(), arguments.seconds, arguments.quick)


if __name__ == "__main__":
    sys.exit(main())
