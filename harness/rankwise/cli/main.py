"""The entry point: subcommands, and the exit status (0 all is well, 1 a fault was found, 2 the call is wrong)."""

import sys
import traceback

import typer

from rankwise.cli import check
from rankwise.cli.session import LAUNCH
from rankwise.records.errors import UsageError

app = typer.Typer(
    help="Does this model, sharded and compiled, still compute what plain eager computes?",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(check.check)


@app.callback()
def _group() -> None:
    pass


def main() -> None:
    status = 2
    try:
        app(prog_name="rankwise")
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else 2
    except UsageError as error:
        if not LAUNCH or LAUNCH.leads:
            print(f"rankwise: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()  # Status 1 would claim that a fault was found.
    if LAUNCH and LAUNCH.leads:
        sys.stdout.flush()
        LAUNCH.announce(status)
    sys.exit(status)
