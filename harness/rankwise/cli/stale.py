"""Remove a command's earlier output before anything can go wrong, so that it is never taken for this run's."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from rankwise.records.errors import UsageError

# How each kind of output starts. Any other file may be an input that was named by mistake, and stays.
_OWN = {
    "--json": rb'\{\s*"(schema": \d+,\s*"(?!test")|verdict")',
    "--html": rb"(?s)<!doctype html>.*<title>rankwise report",
    "--report": rb"# (pass|\w+ in the \w+ stage)\n\n## What happens",
}


def remove_stale_outputs(arguments: Sequence[str]) -> None:
    """It reads the words itself, since a misspelt option ends the command before its outputs are known."""
    words = list(itertools.takewhile(lambda word: word != "--", arguments))
    if "--help" in words:
        return
    given = [*itertools.pairwise(words), *(word.partition("=")[::2] for word in words)]
    for option, value in given:
        if option in _OWN and (path := Path(value).resolve()).is_file():
            try:
                with path.open("rb") as file:
                    start = file.read(1000)
                if re.match(_OWN[option], start):
                    path.unlink()
            except OSError as error:
                raise UsageError(f"cannot replace {value}: {error.strerror}") from None
