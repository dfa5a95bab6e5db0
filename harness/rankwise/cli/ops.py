"""`rankwise ops`."""

import re
import textwrap
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from typer import Argument, Option

from rankwise.cli import options
from rankwise.cli.session import check_writable, open_results, open_runner, write_json
from rankwise.operators.options import PROGRAMS, SAMPLES, Family, OpsOptions, is_case
from rankwise.ranks.pool import Pool, checked_timeout
from rankwise.records.errors import InternalError, UsageError
from rankwise.records.files import write_text
from rankwise.records.mesh import MeshShape
from rankwise.records.result_log import ResultLog
from rankwise.records.results import Result, RunShard
from rankwise.records.signature import signature
from rankwise.records.verdict import SCHEMA
from rankwise.runner.source import CaseSource

if TYPE_CHECKING:
    from rankwise.operators.engine.campaign import TrialSource

MAX_PROGRAMS = 100_000


def ops(
    names: Annotated[list[str] | None, Argument(metavar="[NAME...]", help="OpInfo's names, or case files.")] = None,
    mesh: Annotated[str, Option(metavar="tp=2", help="One axis, or several, such as dp=2,tp=2.")] = "tp=2",
    backend: Annotated[str | None, Option(metavar="NAME", help="Also run each trial compiled.")] = None,
    dynamic: Annotated[str | None, Option(metavar="on|off", help="Compile for any size, and run two.")] = None,
    programs: Annotated[
        int | None, Option(metavar="N", min=1, max=MAX_PROGRAMS, help="Run N random programs, in place of NAME.")
    ] = None,
    family: Annotated[str | None, Option(metavar="dtensor|training", help="Of the random programs.")] = None,
    samples: Annotated[int | None, Option(metavar="N", min=1, help="At most N samples of each operator.")] = None,
    seed: Annotated[int, Option(metavar="N", min=0, max=2**32 - 1, help="Chooses the trials.")] = 0,
    scripts: Annotated[Path | None, Option(metavar="DIR", help="Write a reproducer for each cause.")] = None,
    results: Annotated[Path | None, Option(metavar="FILE", help="Append one JSON line per operator.")] = None,
    resume: Annotated[bool, Option("--resume", help="Run only those with no result, or a stale one.")] = False,
    shard: Annotated[str | None, Option(metavar="I/N", help="Run this machine's part of the operators.")] = None,
    json: options.Json = None,
    ranks_backend: options.RanksBackend = "auto",
    ranks_share_gpus: options.ShareGpus = False,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="For one trial. A second try gets three times that.")
    ] = 60,
) -> None:
    """Try operators on DTensors under many placements, against the plain operator. No NAME means all of OpInfo."""
    kind = cast(Family, family or "dtensor")
    if kind not in PROGRAMS or (family and not programs):
        raise UsageError(f"--family is {' or '.join(PROGRAMS)}, and needs --programs N")
    if programs:
        _refuse_beside_programs({"NAME": names, "--dynamic": dynamic, "--samples": samples, "--shard": shard})
        names = [PROGRAMS[kind]]
        backend = backend or "aot_eager"
    if dynamic not in (None, "on", "off") or (dynamic == "on" and not backend):
        raise UsageError("--dynamic is on or off, and on needs a --backend")
    if resume and not results:
        raise UsageError("--resume needs --results FILE")
    asked = list(dict.fromkeys(names or ()))
    check_writable(json, keep=results)
    samples = samples or SAMPLES["named" if asked else "all", "compiled" if backend else "eager"]
    seconds = checked_timeout(timeout)
    shape = MeshShape.parse(mesh)
    shape.refuse_if_too_large_to_run()
    chosen = OpsOptions(shape, samples, backend, dynamic == "on", seed, seconds, programs or 0, kind)
    if chosen.mesh.world_size < 2:
        raise UsageError("--mesh needs at least two ranks: on one, no placement differs from another")
    part = None if shard is None else RunShard.parse(shard)
    if scripts:
        _make_folder(scripts)
    log = open_results(results, resume, part, (asked, chosen.flags()))
    for name in filter(is_case, asked):
        CaseSource(name).precheck()

    with open_runner(ranks_backend, ranks_share_gpus, timeout) as runner:
        if log:
            log.refuse_other_setups(lambda size: runner.pool.backend_for(size)[0])
            log.begin()
        runner.progress("loading the operators")
        from rankwise.operators.single.source import names_to_test

        known = asked if programs else names_to_test(runner.pool, chosen, asked)
        mine = [name for name in known if not part or part.holds(name)]
        found = _test_each(runner.pool, mine, chosen, log, runner.progress)
    if log:
        log.close()
    details = {name: result.details for name, result in found.items() if result.details}
    _show_causes(details, scripts)
    if unjudged := [name for name in found if name not in details]:
        raise InternalError(f"no verdict for {', '.join(unjudged)}; see above")
    write_json(json, {"schema": SCHEMA, "torch": version("torch"), "operators": details})
    counts = Counter(each["verdict"] for each in details.values())
    trials = sum(each["trials"] for each in details.values())
    verdicts = ", ".join(f"{kind}: {count}" for kind, count in counts.items())
    typer.echo(f"{trials} trials; {verdicts or 'no operator'}")
    if asked and counts.keys() == {"unsupported"}:
        raise UsageError(f"nothing was judged: no trial of {', '.join(details)} could be run on DTensors")
    raise typer.Exit(int(any(result.failed for result in found.values())))


def _test_each(
    pool: Pool,
    names: list[str],
    chosen: OpsOptions,
    log: ResultLog | None,
    progress: Callable[[str], None],
) -> dict[str, Result]:
    """Get each operator's result, from the log if that one still holds, and print it."""
    from rankwise.operators.engine.campaign import Campaign

    earlier = log.earlier if log else {}
    run = log.run if log else ""
    pending = [name for name in names if not _still_holds(earlier.get(chosen.result_name(name)), name, chosen)]
    found = {}
    for number, name in enumerate(names, 1):
        if name in pending:
            pending.remove(name)
            progress(f"operator {number} of {len(names)}: {name}")
            try:
                found[name] = Campaign(pool, _source(name, chosen), progress).report().as_result(run)
            except InternalError as error:  # The other operators are still tested.
                found[name] = _no_verdict(chosen.result_name(name), error, run)
            if log:
                log.append(replace(found[name], remaining=len(pending)))
        else:
            found[name] = earlier[chosen.result_name(name)]
        print(_line(name, found[name]), flush=True)
    return found


def _source(name: str, chosen: OpsOptions) -> "TrialSource":
    from rankwise.operators.families import drawn_programs
    from rankwise.operators.single.source import Operator

    return drawn_programs(chosen) if chosen.programs else Operator(name, chosen)


def _refuse_beside_programs(given: dict[str, object]) -> None:
    if others := [name for name, value in given.items() if value]:
        raise UsageError(f"--programs does not go with {' or '.join(others)}: --seed alone chooses the programs")


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from None


def _still_holds(earlier: Result | None, name: str, chosen: OpsOptions) -> bool:
    details = (earlier and earlier.details) or {}
    return details.get("flags") == chosen.flags() and (
        not is_case(name) or CaseSource(name).is_unchanged_since(details)
    )


def _no_verdict(test: str, error: InternalError, run: str) -> Result:
    return Result(test, "error", version("torch"), run, signature=signature(str(error)), message=str(error))


def _line(name: str, result: Result) -> str:
    details = result.details
    if not details:
        return f"{'no verdict':<12} {name}   {result.message}"
    counts = ", ".join(f"{count} {kind}" for kind, count in details["outcomes"].items())
    return "\n             ".join([f"{details['verdict']:<12} {name}   {counts}".rstrip(), *details["notes"]])


def _show_causes(details: dict[str, dict[str, Any]], scripts: Path | None) -> None:
    """Print each cause, and write its script. Silent faults come last, where they stay on the screen."""
    causes: dict[str, dict[str, dict[str, Any]]] = {}
    for name, own in details.items():
        for fault in own["faults"]:
            causes.setdefault(fault["signature"], {})[name] = fault
    for cause in sorted(causes, key=lambda cause: cause.startswith("mismatch")):
        name, fault = min(causes[cause].items(), key=lambda pair: len(pair[1]["script"]))
        typer.echo(f"\n{cause}\n  in: {', '.join(causes[cause])}\n{textwrap.indent(fault['text'], '  ')}")
        if scripts:
            stem = re.sub(r"\W+", "_", Path(name).name.removesuffix(".py")).strip("_")
            file = scripts / f"{stem}_{zlib.crc32(cause.encode()):08x}.py"
            write_text(file, fault["script"])
            typer.echo(f"  script: {file}")
    if causes:
        typer.echo("" if scripts else "\n--scripts DIR writes a script for each cause, which needs only torch")
