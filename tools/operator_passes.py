"""Record how many trials pass on the installed torch, for each operator of tests/distributed/operator_passes.toml."""

import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version

from rankwise.operators.engine.campaign import Campaign
from rankwise.operators.options import OpsOptions
from rankwise.operators.single.source import Operator
from rankwise.ranks.machine import BackendPolicy
from rankwise.ranks.pool import Pool
from rankwise.records.mesh import MeshShape
from rankwise.runner.runner import open_pool

RECORD = Path(__file__).parents[1] / "tests" / "distributed" / "operator_passes.toml"


def passes_of(name: str, pool: Pool) -> int:
    source = Operator(name, OpsOptions(MeshShape.parse("tp=2"), samples=5))
    outcomes, _ = source.run(Campaign(pool, source).driver, lambda text: None)
    return sum(outcome.kind == "pass" for outcome in outcomes)


def main() -> None:
    names = sorted({name for table in tomllib.loads(RECORD.read_text()).values() for name in table})
    with open_pool(BackendPolicy("gloo"), None) as pool:
        counts = {name: passes_of(name, pool) for name in names}
    tables = tomllib.loads(RECORD.read_text()) | {Version(version("torch")).public: counts}
    lines = ["# How many trials of `rankwise ops NAME --samples 5` pass. tools/operator_passes.py writes this file."]
    for torch in sorted(tables, key=Version):
        lines += [f'\n["{torch}"]', *(f'"{name}" = {count}' for name, count in tables[torch].items())]
    RECORD.write_text("\n".join([*lines, ""]))


if __name__ == "__main__":
    main()
