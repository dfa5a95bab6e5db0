"""A failure's signature: its text without what changes from run to run, so that equal causes compare equal."""

import re

from rankwise.records.findings import Finding, Reason, shape_or_value
from rankwise.records.patterns import CommonFactor, WrongRows
from rankwise.records.results import Result
from rankwise.records.verdict import Verdict

# Applied in this order.
_REPLACEMENTS = [
    (r"\x1b\[[0-9;]*m", ""),  # Colours.
    (r"^(\[?ranks? ?[\d, -]+\]?:? ?)+", ""),
    (r"0x[0-9a-fA-F]+", "N"),
    (r"(?<![\w:/])(/[\w.@+-]+){2,}/([\w.@+-]+)", r"\2"),  # A path's folders.
    (r"\b(s|u|primals_|tangents_|buf)\d+\b", r"\1N"),  # The compiler's numbered names.
    (r"(?<![A-Za-z_\d])-?\d+(\.\d+)?(e[-+]?\d+)?", "N"),
    (r"\[N(, N)*\]|\(N(, N)*,?\)", "[N]"),  # Shapes.
    (r"(maximum recursion depth exceeded).*", r"\1"),
    (r"\s+", " "),
]
# First lines that only announce the real error, which follows them.
_WRAPPER = re.compile(r"ParityError: error in the|BackendCompilerFailed|backend='\w+' raised:$")
_IN_FAKE_CALL = re.compile(r"Dynamo failed to run FX node.*: got (\w+)\(['\"](.*)['\"]\)")
_PARITY = re.compile(r"ParityError: (\w+ in the \w+ stage)")
# A message that starts with a line break leaves this on the first line.
_TYPE_ALONE = re.compile(r"(\[?ranks? ?[\d, -]+\]?:? ?)*[\w.]+:")
# How torch's and NumPy's assertions go on, below a first line that is the same for any mismatch.
_NONFINITE_DIFFERENCE = re.compile(r"absolute difference[^:\n]*: (nan|inf)\b|\b(nan|inf) location mismatch", re.I)
_MAX_LENGTH = 200

# Stored results hold these, so they must not follow a change in the wording of findings.
_STORED_REASONS = {
    Reason.VALUES: "differs",
    Reason.ALL_ZERO: "is all zero, but not in eager",
    Reason.INTEGERS: "differs in N of N elements",
    Reason.NONFINITE_ACTUAL: "has NaN or Inf only here, in N of N elements",
    Reason.NONFINITE_EXPECTED: "has NaN or Inf only in eager, in N of N elements",
    Reason.SHAPE: "has shape {d.actual}, not {d.expected}",
    Reason.LOCAL_SHAPE: "is a shard of shape [N] where [N] belongs, but shape [N] in eager",
    Reason.INCOMPLETE: "has shards of N elements in all, not N",
    Reason.DTYPE: "has dtype {d.actual}, not {d.expected}",
    Reason.MISSING_GRADIENT: "is missing (None), but eager has a gradient",
    Reason.UNEXPECTED_GRADIENT: "is a tensor, but None in eager",
    Reason.UNEXPECTED_ZERO_GRADIENT: "is all zero, but None in eager",
    Reason.ABSENT: "is absent, but eager has it",
    Reason.OTHER_VALUE: "is {actual}, but {expected} in eager",
    Reason.REPLICAS_DIFFER: "differs between its replicas",
}


def signature(text: str) -> str:
    """The signature of an error's text, made from the first line that says what happened."""
    lines = [line.strip() for line in text[:5000].splitlines() if line.strip()]
    line, *later = [line for line in lines if not _WRAPPER.search(line)] or lines or [""]
    if later and _TYPE_ALONE.fullmatch(line):
        line += f" {later[0]}"
    if inner := _IN_FAKE_CALL.search(text[:20000]):
        line = f"{inner[1]}: {inner[2]}"
    if parity := _PARITY.search(line):
        return parity[1]
    for pattern, replacement in _REPLACEMENTS:
        line = re.sub(pattern, replacement, line)
    without_module = re.sub(r"^(\w+\.)+(?=\w+:)", "", line.strip())
    nonfinite = _NONFINITE_DIFFERENCE.search("\n".join(later))
    return without_module[:_MAX_LENGTH] + (" [NaN or Inf]" if nonfinite else "")


def verdict_signature(verdict: Verdict) -> str:
    """The signature of a verdict. For a mismatch: the stage, the first wrong tensor, its reason and its patterns."""
    if verdict.verdict in ("error", "crash"):
        return signature(verdict.message)
    headline = f"{verdict.verdict} in the {verdict.stage} stage"
    if verdict.verdict != "mismatch" or not verdict.findings:
        return headline
    first = verdict.findings[0]
    # Which call shows a fault, and on which shard, can change with the data. So those patterns are left out.
    patterns = [f"[{pattern.kind}]" for pattern in verdict.patterns if isinstance(pattern, CommonFactor | WrongRows)]
    return " ".join([f"{headline}: {first.label} {_stored_reason(first)}", *patterns])


def same_cause(earlier: Result, later: Result) -> bool:
    """Whether two failures have one cause. Results of release 0.1.0 give only a mismatch's stage."""
    first, second = _sharpened(earlier), _sharpened(later)
    is_stage_only = re.fullmatch(r"mismatch in the \w+ stage", first) is not None
    return first == second or (is_stage_only and f"{first}:" in second)


def _sharpened(result: Result) -> str:
    """Earlier releases ended a signature with the first line. The stored message has what they left out."""
    stored, anew = result.signature or "", signature(result.message)
    return anew if anew.startswith(f"{stored} ") else stored


def _stored_reason(finding: Finding) -> str:
    if finding.factor:
        return f"is scaled by {finding.factor:.2g}"
    reason, details = finding.reason or Reason.VALUES, finding.details
    text = _STORED_REASONS.get(reason, reason.value)
    return signature(
        text.format(d=details, actual=shape_or_value(details.actual), expected=shape_or_value(details.expected))
    )
