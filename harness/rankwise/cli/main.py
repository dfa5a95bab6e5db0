"""The entry point: subcommands, and the exit status (0 all is well, 1 a fault was found, 2 the call is wrong)."""

import signal
import sys
import traceback
from importlib.metadata import version
from typing import Annotated

import typer

from rankwise.cli import audit, check, ci, explain, ops, revisions, sweep
from rankwise.cli.outputs import prepare_outputs
from rankwise.cli.session import IS_LEADER, LAUNCH
from rankwise.records.errors import InternalError, UsageError

app = typer.Typer(
    help="Does this model, sharded and compiled, still compute what plain eager computes?",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    check.check,
    audit.audit,
    ops.ops,
    explain.explain,
    sweep.sweep,
    ci.report,
    revisions.verify_fix,
    revisions.bisect,
    ci.doctor,
):
    app.command()(command)
disabled = typer.Typer(help="Keep the list of disabled tests.", no_args_is_help=True, rich_markup_mode=None)
disabled.command("import")(ci.import_disabled)
app.add_typer(disabled, name="disabled")


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"rankwise {version('rankwise')}, torch {version('torch')}")
        raise typer.Exit


@app.callback()
def _top(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    status = 2
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, signal.default_int_handler)  # So that temporary folders are removed.
    try:
        if IS_LEADER:
            prepare_outputs(sys.argv[1:])
        app(prog_name="rankwise")
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else 2
    except (UsageError, InternalError) as error:
        if IS_LEADER:
            print(f"rankwise: {error}", file=sys.stderr)
    except MemoryError:
        print("rankwise: this machine has run out of memory, so no verdict was reached", file=sys.stderr)
    except Exception as error:  # Status 1 would claim that a fault was found.
        print(f"rankwise: {InternalError.of(repr(error), traceback.format_exc())}", file=sys.stderr)
    if LAUNCH and LAUNCH.is_leader:
        sys.stdout.flush()
        LAUNCH.publish_status(status)
    sys.exit(status)
