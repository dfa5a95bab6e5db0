"""A failure's signature: its text without what changes from run to run, so that equal causes compare equal."""

import re

from rankwise.records.verdict import Verdict

_VOLATILE = [
    (r"\x1b\[[0-9;]*m", ""),
    (r"^(\[?ranks? ?[\d, -]+\]?:? ?)+", ""),
    (r"0x[0-9a-fA-F]+", "N"),
    (r"(?<![\w:/])(/[\w.@+-]+){2,}/([\w.@+-]+)", r"\2"),
    (r"\b(s|u|primals_|tangents_|buf)\d+\b", r"\1N"),
    (r"(?<![A-Za-z_\d])-?\d+(\.\d+)?(e[-+]?\d+)?", "N"),
    (r"\[N(, N)*\]|\(N(, N)*,?\)", "[N]"),
    (r"(maximum recursion depth exceeded).*", r"\1"),
    (r"\s+", " "),
]
# First lines that only announce the real error, which follows them.
_WRAPPER = re.compile(r"ParityError: error in the|BackendCompilerFailed|backend='\w+' raised:$")
_IN_FAKE_CALL = re.compile(r"Dynamo failed to run FX node.*: got (\w+)\(['\"](.*)['\"]\)")
_PARITY = re.compile(r"ParityError: (\w+ in the \w+ stage)")


def signature(text: str) -> str:
    """Of an error's text: its first line that says what happened."""
    lines = [line.strip() for line in text[:5000].splitlines() if line.strip()]
    line = next((line for line in lines if not _WRAPPER.search(line)), lines[0] if lines else "")
    if inner := _IN_FAKE_CALL.search(text[:20000]):
        line = f"{inner[1]}: {inner[2]}"
    if parity := _PARITY.search(line):
        return parity[1]
    for pattern, replacement in _VOLATILE:
        line = re.sub(pattern, replacement, line)
    return re.sub(r"^(\w+\.)+(?=\w+:)", "", line.strip())[:200]


def verdict_signature(verdict: Verdict) -> str:
    """Of a mismatch: the stage, the first wrong tensor and how it is wrong, and the kinds of its patterns."""
    if verdict.verdict in ("error", "crash"):
        return signature(verdict.message)
    headline = f"{verdict.verdict} in the {verdict.stage} stage"
    if verdict.verdict != "mismatch" or not verdict.findings:
        return headline
    first = verdict.findings[0]
    how = f"is scaled by {first.factor:.2g}" if first.factor else signature(first.words.partition(" (such as")[0])
    # Which call shows a fault, and on which shard, can change with the data.
    patterns = [pattern.kind for pattern in verdict.patterns if pattern.kind in ("factor", "rows")]
    return f"{headline}: {first.label} {how or 'differs'}" + "".join(f" [{kind}]" for kind in patterns)


def same_cause(earlier: str | None, later: str | None) -> bool:
    """Release 0.1.0 signed a mismatch with its stage alone."""
    return earlier == later or bool(
        re.fullmatch(r"mismatch in the \w+ stage", earlier or "") and f"{earlier}:" in (later or "")
    )
