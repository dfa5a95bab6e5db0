"""Plant faults in an overlay of torch, and report which of them the suite catches.

python tools/plant.py [--all-tests] [NAME...]                       the regressions of regressions.toml
python tools/plant.py --area AREA --measure DIR [-- PYTEST_ARGS]    which tests reach which lines; kept in DIR
python tools/plant.py --area AREA --mutants DIR --seed N            one-line mutants, drawn by chance
"""

import argparse
import random
import re
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from mutants import Mutant, mutants_of
from reach import AREAS, MAP, ROOT, SITE, Reach, measure

from rankwise.records.results import Result, read_results
from rankwise.revisions.overlay import isolated_environment, make_overlay

REGRESSIONS: dict[str, dict[str, str]] = tomllib.loads(Path(__file__).with_name("regressions.toml").read_text())
# What a dropped assignment or return raises. Any test that reaches the line catches that.
TRIVIAL_ERROR = re.compile(r"NameError|UnboundLocalError|undefined local variable|NoneType")


def failures_with(sources: Mapping[str, str], selections: Sequence[Sequence[str]]) -> list[Result]:
    """With `sources` in place of torch's files: the failures of the first selection of tests that has any."""
    with tempfile.TemporaryDirectory() as folder:
        overlay, results = Path(folder, "overlay"), Path(folder, "results.jsonl")
        make_overlay(overlay, sources)
        for file, source in sources.items():
            (overlay / file).write_text(source, encoding="utf-8")
        for selection in selections:
            command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", f"--ranks-results={results}"]
            environment = isolated_environment(Path(folder), overlay)
            done = subprocess.run([*command, *selection], cwd=ROOT, env=environment, capture_output=True, text=True)
            ran = read_results(results) if results.exists() else []
            # A fault that keeps tests from even starting would prove nothing about them.
            failed = [result for result in ran if result.outcome == "failed"]
            # An unexpected pass reads as a fix.
            if failed := [result for result in failed if "XPASS" not in result.message]:
                return failed
            if done.returncode:
                print(f"pytest ended with status {done.returncode}:", done.stdout[-1000:], done.stderr[-1000:])
    return []


def show(failed: Sequence[Result]) -> None:
    for result in failed:
        print(f"    {result.test.rpartition('::')[2]}: {result.signature}")
    sys.stdout.flush()


def plant_regressions(names: Sequence[str], all_tests: bool) -> int:
    missed = 0
    for name in names:
        file, old, new, first, what = (REGRESSIONS[name][key] for key in ("file", "old", "new", "first", "what"))
        source = (SITE / file).read_text(encoding="utf-8")
        if source.count(old) != 1:
            raise SystemExit(f"{file} holds the text to replace {source.count(old)} times; this needs torch 2.13.0")
        selections = [["tests/distributed", *more] for more in ([[]] if all_tests else [["-k", first], ["-x"]])]
        failed = failures_with({file: source.replace(old, new)}, selections)
        missed += not failed
        print(f"{'caught' if failed else 'MISSED'} {name}: {what}")
        show(failed)
    print(f"{len(names) - missed} of {len(names)} caught")
    return int(missed > 0)


def draw(reach: Reach, count: int, seed: int) -> list[Mutant]:
    candidates = []
    for file in reach.area:
        statements = reach.statements(file)
        own = mutants_of(file, (SITE / file).read_text(encoding="utf-8"))
        candidates += [mutant for mutant in own if mutant.statement in statements]
    print(f"seed {seed}: {count} of {len(candidates)} mutants")
    return random.Random(seed).sample(candidates, count)


def fate_of(mutant: Mutant, reach: Reach, seconds: float) -> tuple[str, list[Result]]:
    """What becomes of a mutant under the quickest tests that reach its line, and the tests that fail."""
    source = mutant.applied_to((SITE / mutant.file).read_text(encoding="utf-8"))
    try:
        compile(source, mutant.file, "exec")
    except SyntaxError:
        return "invalid", []
    chosen, spent = [], 0.0
    for test in reach.tests_of(mutant.file, [mutant.statement, mutant.line]):
        if spent < seconds:
            chosen.append(test)
            spent += reach.seconds[test]
    if not chosen:
        return "not reached", []
    # Collecting all files takes longer than the first few tests, which catch most mutants.
    selections = [["-x", "-m", "", "--ranks-timeout=120", *part] for part in (chosen[:6], chosen[6:]) if part]
    failed = failures_with({mutant.file: source}, selections)
    if not failed:
        return "survived", []
    return "trivial" if TRIVIAL_ERROR.search(failed[0].message) else "caught", failed


def plant_mutants(reach: Reach, mutants: dict[int, Mutant], seconds: float) -> int:
    fates: Counter[str] = Counter()
    for number, mutant in mutants.items():
        fate, failed = fate_of(mutant, reach, seconds)
        fates[fate] += 1
        print(f"{number}. {fate}: {mutant}")
        show(failed)
    print(", ".join(f"{count} {fate}" for fate, count in fates.items()))
    return int(bool(fates["survived"] or fates["not reached"]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--all-tests", action="store_true", help="run the whole suite for each, to list every catch")
    parser.add_argument("--area", choices=AREAS, default="sharding", help="of mutant_areas.toml")
    parser.add_argument("--measure", type=Path, metavar="DIR")
    parser.add_argument("--mutants", type=Path, metavar="DIR", help="a folder that --measure has filled")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=40, help="of mutants")
    parser.add_argument("--seconds", type=float, default=120, help="of tests for one mutant, as they were measured")
    parser.add_argument("--only", type=int, action="append", metavar="N", help="plant only this mutant of the draw")
    arguments = parser.parse_args()
    area = AREAS[arguments.area]
    if arguments.measure:
        measure(arguments.measure.absolute(), arguments.names or ["tests/distributed"])
        Reach(arguments.measure, area).show()
        return 0
    if arguments.mutants:
        if not (arguments.mutants / MAP).exists():
            parser.error(f"{arguments.mutants} holds no measurement; make one with --measure")
        reach = Reach(arguments.mutants, area)
        drawn = enumerate(draw(reach, arguments.count, arguments.seed), 1)
        mutants = {number: mutant for number, mutant in drawn if not arguments.only or number in arguments.only}
        return plant_mutants(reach, mutants, arguments.seconds)
    if unknown := set(arguments.names) - REGRESSIONS.keys():
        parser.error(f"unknown regression {unknown.pop()}; there are {', '.join(REGRESSIONS)}")
    return plant_regressions(arguments.names or list(REGRESSIONS), arguments.all_tests)


if __name__ == "__main__":
    sys.exit(main())
