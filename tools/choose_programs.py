"""Choose the suite's fixed programs: few that pass and hold many pairs of features, and one for each known bug.

python tools/choose_programs.py SET

It runs the first `drawn` programs of that set of tests/distributed/fixed_programs.toml, and prints two of its keys.
"""

import itertools
import sys
import textwrap
import tomllib
from collections.abc import Mapping
from pathlib import Path

from rankwise.operators.engine.campaign import Campaign
from rankwise.operators.families import drawn_programs
from rankwise.operators.options import OpsOptions
from rankwise.operators.programs import AnyProgram
from rankwise.ranks.machine import BackendPolicy
from rankwise.records.mesh import MeshShape
from rankwise.runner.runner import open_pool

SETS = Path(__file__).parents[1] / "tests" / "distributed" / "fixed_programs.toml"


def pairs_in(program: AnyProgram) -> set[tuple[str, str]]:
    return set(itertools.combinations_with_replacement(sorted({*program.labels, *program.traits}), 2))


def covering(programs: Mapping[int, AnyProgram], count: int) -> list[int]:
    """Each is the one that adds the most pairs to those before it."""
    new = {number: pairs_in(program) for number, program in programs.items()}
    chosen = []
    for _ in range(min(count, len(new))):
        chosen.append(best := max(new, key=lambda number: len(new[number])))
        covered = new.pop(best)
        new = {number: pairs - covered for number, pairs in new.items()}
    return chosen


def show_choice(passing: Mapping[int, AnyProgram], uncompiled: int, compiled: int) -> None:
    numbers = covering({n: each for n, each in passing.items() if not (each.is_compiled and compiled)}, uncompiled)
    numbers += covering({n: each for n, each in passing.items() if each.is_compiled}, compiled)
    held, possible = (set().union(*(pairs_in(passing[number]) for number in own)) for own in (numbers, passing))
    print(f"# They hold {len(held)} of the {len(possible)} pairs in the programs that pass.")
    print(f'numbers = """\n{textwrap.fill(" ".join(map(str, sorted(numbers))), 120)}\n"""')


def main() -> None:
    row = tomllib.loads(SETS.read_text())[sys.argv[1]]
    mesh = MeshShape.parse(row["mesh"])
    source = drawn_programs(OpsOptions(mesh, 1, row.get("backend"), programs=row["drawn"], family=row["family"]))
    with open_pool(BackendPolicy("gloo"), None) as pool:
        outcomes, failures = source.run(Campaign(pool, source).driver)
    passing = {number: source.programs[number] for number, each in enumerate(outcomes) if each.kind == "pass"}
    show_choice(passing, row.get("uncompiled", 0), row.get("compiled", 0))
    known = {each.known_bug.name: source.programs.index(each.trial) for each in failures[::-1] if each.known_bug}
    print(f"\n[{sys.argv[1]}.known]", *(f'{number} = "{name}"' for name, number in known.items()), sep="\n")


if __name__ == "__main__":
    main()
