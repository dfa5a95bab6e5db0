"""The case files in tests/harness/cases, with their right answers."""

import tomllib

from commands import ROOT

CASES = ROOT / "tests" / "harness" / "cases"
EXPECTED = tomllib.loads((CASES / "expected.toml").read_text())
# The source of a healthy case.
GOOD = "import torch\ndef build(): return torch.nn.Linear(4, 4)\ndef inputs(): return [torch.randn(3, 4)]\n"
ERRORS = {
    "tp_mlp_dynamic": "RecursionError: maximum recursion depth",
    "suppressed_errors": "RecursionError: maximum recursion depth",
    "sequence_parallel_odd_length": "RecursionError: maximum recursion depth",
    "tp_uneven_hidden": "RuntimeError: a and b must have same reduction dim",
    "tp_dropout_checkpointed": "AssertionError: expected all tensors_saved_with_vc_check",
}
