"""Tell from a command's output whether it failed in the way that is being followed."""

import re
from dataclasses import dataclass

from rankwise.records.signature import signature

_ERROR = re.compile(
    r"^(?:E\s+|\s*)((?:[\w.]*(?:Error|Exception)\b|assert |\w+ in the \w+ stage|rank \d+ died).*)", re.M
)
_LABEL = r"(?:output|loss|(?:input )?grad|buffer|weight|saved)(?: \S+)?"
# Lines that say too little by themselves get what tells them apart: the failed statement, the first wrong tensor.
_CONTEXT = [
    (r"^ +(\S.*)\n(?: +[~^]+\n)?(\w*Error)$", r"\2: \1"),
    (
        r"(mismatch in the \w+ stage).*\n(?:.*\n){0,8}?E? +(" + _LABEL + ")   .*",
        r"\1: \2",
    ),
]
_FAILED_TEST = re.compile(r"^(?:FAILED|ERROR) (\S+?(?:\[.*?\])?)(?: - |$)", re.M)


@dataclass(frozen=True)
class Attempt:
    """One revision's run. `status` is None if it did not build, or timed out."""

    status: int | None
    errors: list[str]
    tests: list[str]

    @classmethod
    def read(cls, status: int | None, output: str) -> "Attempt":
        output = re.sub(r"\x1b\[[0-9;]*m", "", output[-2_000_000:])
        for pattern, replacement in _CONTEXT:
            output = re.sub(pattern, replacement, output, flags=re.M)
        errors = _ERROR.findall(output) or [line for line in output.splitlines() if line.strip()][-1:]
        return cls(status, [error.strip()[:500] for error in errors[-200:]], _FAILED_TEST.findall(output))

    @property
    def error(self) -> str:
        return self.errors[-1] if self.errors else f"exit status {self.status}"

    def repeats(self, followed: "Attempt") -> bool:
        """Other tests may fail as well, but the followed one must, with its error."""
        known = {_gist(error) for error in self.errors}
        same_error = _gist(followed.errors[-1]) in known if followed.errors else not known
        return self.status == followed.status and same_error and set(followed.tests[-1:]) <= set(self.tests)


def _gist(error: str) -> str:
    stage = re.search(r"\w+ in the \w+ stage(: .*)?", error)
    return stage[0] if stage else signature(error)
