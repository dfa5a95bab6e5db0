"""The verdicts that `assert_parity` has reached in this process, which the plugin adds to the test's result."""

from rankwise.records.verdict import Verdict

VERDICTS: list[Verdict] = []
