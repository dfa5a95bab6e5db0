"""Release 0.2.0 set the user's files aside during an audit. One that was killed may have left them there."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rankwise.records.errors import UsageError

_SHOWN = 5


def refuse_while_originals_wait(working_folder: Path) -> None:
    """Raise if a killed audit still holds originals, since the files under their names are then that audit's."""
    for place in (working_folder, *working_folder.parents, Path("~").expanduser(), Path(tempfile.gettempdir())):
        for store in sorted(place.glob(".rankwise-audit-*")):
            if originals := list(_originals(store)):
                more = [f"and {len(originals) - _SHOWN} more, which its journal lists"] * (len(originals) > _SHOWN)
                raise UsageError(
                    f"an audit of release 0.2.0 was killed, and has left originals of your files in {store}:"
                    f" {'; '.join([*originals[:_SHOWN], *more])}. To get them back, run `rankwise audit -- true` with"
                    f" release 0.2.0 in the folder of that audit. Or put them back yourself, and then remove {store}"
                )


def _originals(store: Path) -> Iterator[str]:
    with contextlib.suppress(PermissionError, NotADirectoryError):  # It is another user's.
        unlisted = {str(path) for path in store.iterdir() if path.suffix in (".kept", ".copy")}
        journal = store / "journal"
        for line in journal.read_bytes().splitlines() if journal.exists() else ():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # A crash can tear a line.
                kind, step = json.loads(line)
                if kept := step.get("kept") or step.get("copy") or step.get("to"):
                    unlisted.discard(kept)
                    if Path(kept).is_symlink() or Path(kept).exists():
                        yield f"{step['path']} is at {kept}"
                elif kind == "Written":
                    yield f"{step['path']} ended after {step['before'][1]} bytes"
        yield from sorted(unlisted)
