"""Tell from a command's output whether it failed in the way that is looked for."""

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
    """The command's run on one revision. `status` is None if that did not build, or timed out."""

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

    def fails_like(self, target: "Attempt") -> bool:
        """Whether this run has the target's status, its last error and its last failed test. Others may fail too."""
        known = {_error_signature(error) for error in self.errors}
        same_error = _error_signature(target.errors[-1]) in known if target.errors else not known
        return self.status == target.status and same_error and set(target.tests[-1:]) <= set(self.tests)


def _error_signature(error: str) -> str:
    stage = re.search(r"\w+ in the \w+ stage(: .*)?", error)
    return stage[0] if stage else signature(error)
