"""Clear the way for a command's output files: an earlier output goes, and any other file is never overwritten."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from rankwise.records.errors import UsageError

# Such as a placeholder that a CI job leaves. It holds nothing that could be lost.
_BARE_VERDICT = rb'"verdict": "\w+"(,\s*"(stage|schema)": "?\w+"?)*\s*\}\s*\Z'
# What is in each kind of output. --results and --list are read first, and their readers refuse any other file.
_CONTENT_PATTERNS = {
    "--json": rb'\A\{\s*("schema": \d+,\s*"(verdict|fixed|needs_attention|last_good|torch": "[^"]*",\s*"operators)"|%s)'
    % _BARE_VERDICT,
    "--html": rb"(?s)\A<!doctype html>.*<title>rankwise report",
    "--markdown": rb"\A## rankwise report\n",
    "--report": rb"\A# (pass|\w+ in the \w+ stage)\n\n## What happens",
    "--repro": rb"\A# \w+ in the \w+ stage, on torch .* Run it with: python THIS_FILE",
    "--plot": rb"(?s)\A(\x89PNG|<\?xml|%PDF).*Matplotlib",
}
# These give a verdict, which must not be taken for that of a run that fails.
_REMOVED_FIRST = ("--json", "--html", "--markdown", "--report")
# A PDF names its maker at its end.
_READ_BYTES = 4 << 20


def prepare_outputs(arguments: Sequence[str]) -> None:
    """Delete the earlier verdicts that a command line names as outputs, and refuse outputs that are other files.

    It reads the words itself, since a misspelt option ends the command before its outputs are known.
    """
    words = list(itertools.takewhile(lambda word: word != "--", arguments))
    if "--help" in words:
        return
    given = [*itertools.pairwise(words), *(word.partition("=")[::2] for word in words)]
    # All are cleared before one is refused, so that a refusal leaves no earlier verdict either.
    refused = []
    for option, name in given:
        if option in _CONTENT_PATTERNS and not _clear(option, name):
            refused.append((option, name))
    if refused:
        option, name = refused[0]
        raise UsageError(
            f"cannot write {name}: it is the input or another file of yours, and no earlier output of {option};"
            " name another file"
        )


def _clear(option: str, name: str) -> bool:
    """Delete the file if it is an earlier verdict. Returns whether the option may write there."""
    path = Path(name).resolve()
    try:
        if not path.is_file():
            return True
        with path.open("rb") as file:
            start = file.read(_READ_BYTES)
        is_output = re.search(_CONTENT_PATTERNS[option], start) is not None
        if is_output and option in _REMOVED_FIRST:
            path.unlink()
    except OSError as error:
        raise UsageError(f"cannot replace {name}: {error.strerror}") from None
    return is_output or not start
