"""Clear the way for a command's output files: an earlier output goes, and any other file is never overwritten."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from rankwise.records.errors import UsageError

# What is in each kind of output. --results and --list are read first, and their readers refuse any other file.
_OWN = {
    "--json": rb'\A\{\s*("schema": \d+,\s*"(verdict|fixed|last_good|torch": "[^"]*",\s*"operators)"|"verdict")',
    "--html": rb"(?s)\A<!doctype html>.*<title>rankwise report",
    "--report": rb"\A# (pass|\w+ in the \w+ stage)\n\n## What happens",
    "--repro": rb"\A# \w+ in the \w+ stage, on torch .* Run it with: python THIS_FILE",
    "--plot": rb"(?s)\A(\x89PNG|<\?xml|%PDF).*Matplotlib",
}
# These give a verdict, which must not be taken for that of a run that fails.
_REMOVED_FIRST = ("--json", "--html", "--report")
# A PDF names its maker at its end.
_READ_BYTES = 4 << 20


def prepare_outputs(arguments: Sequence[str]) -> None:
    """It reads the words itself, since a misspelt option ends the command before its outputs are known."""
    words = list(itertools.takewhile(lambda word: word != "--", arguments))
    if "--help" in words:
        return
    given = [*itertools.pairwise(words), *(word.partition("=")[::2] for word in words)]
    refused = [(option, name) for option, name in given if option in _OWN and not _make_way(option, name)]
    for option, name in refused:
        raise UsageError(
            f"cannot write {name}: it is the input or another file of yours, and no earlier output of {option};"
            " name another file"
        )


def _make_way(option: str, name: str) -> bool:
    """Whether the file may be written."""
    path = Path(name).resolve()
    try:
        if not path.is_file():
            return True
        with path.open("rb") as file:
            start = file.read(_READ_BYTES)
        is_own = re.search(_OWN[option], start) is not None
        if is_own and option in _REMOVED_FIRST:
            path.unlink()
    except OSError as error:
        raise UsageError(f"cannot replace {name}: {error.strerror}") from None
    return is_own or not start
