"""Take real fixes back in an overlay of torch, and report which of them the default suite catches.

python tools/history.py witness [NAME...]        each witness must pass on this torch, and fail without the fix
python tools/history.py suite DIR [NAME...]      DIR keeps which tests reach which lines, and is filled on first use

history/VERSION.toml lists the fixes that the installed torch has, and history/witnesses_VERSION.py shows each.
"""

import argparse
import difflib
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version
from plant import failures_with, show
from reach import ROOT, SITE, Reach, measure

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

    def taken_back(self) -> dict[str, str]:
        """The source of each file that changes."""
        sources: dict[str, str] = {}
        for edit in self.edits:
            source = sources.get(edit["file"]) or (SITE / edit["file"]).read_text(encoding="utf-8")
            if (count := source.count(edit["fixed"])) != 1:
                raise SystemExit(f"{self.name}: {edit['file']} holds the text to replace {count} times")
            sources[edit["file"]] = source.replace(edit["fixed"], edit["broken"])
        return sources


def changed_lines(file: str, source: str) -> list[int]:
    """The installed file's lines that differ from `source`, and a few around them, which begin their statements."""
    installed = (SITE / file).read_text(encoding="utf-8").splitlines()
    hunks = difflib.SequenceMatcher(None, installed, source.splitlines()).get_grouped_opcodes(3)
    return [line + 1 for hunk in hunks for line in range(hunk[0][1], hunk[-1][2])]


def check_witnesses(fixes: Sequence[Fix]) -> int:
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *(fix.witness for fix in fixes)]
    status = subprocess.run(command, cwd=ROOT).returncode
    for fix in fixes:
        failed = failures_with(fix.taken_back(), [[fix.witness]])
        print(f"{'shown' if failed else 'NOT SHOWN'} {fix.name}")
        show(failed)
        status |= not failed
    return status


def check_suite(fixes: Sequence[Fix], everything: Sequence[Fix], folder: Path) -> int:
    area: dict[str, list[str]] = {edit["file"]: [] for fix in everything for edit in fix.edits}
    if not (folder / "coverage").exists() and measure(folder, area, ["tests/distributed", "-n", "2"]):
        print("some tests fail on this torch as it is; they are left out")
    reach = Reach(folder, area)
    caught = 0
    for fix in fixes:
        sources = fix.taken_back()
        reaching = (reach.tests_of(file, changed_lines(file, source)) for file, source in sources.items())
        tests = list(dict.fromkeys(test for own in reaching for test in own))
        failed = failures_with(sources, [["-x", "--ranks-timeout=60", *tests]] if tests else [])
        caught += bool(failed)
        print(f"{'caught' if failed else 'MISSED'} {fix.name}, which {len(tests)} tests reach: {fix.what}")
        show(failed)
    print(f"{caught} of {len(fixes)} caught")
    return int(caught < len(fixes))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    witness, suite = commands.add_parser("witness"), commands.add_parser("suite")
    suite.add_argument("folder", type=Path, metavar="DIR")
    for command in (witness, suite):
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
    return check_suite(chosen, list(fixes.values()), arguments.folder.absolute())


if __name__ == "__main__":
    sys.exit(main())
