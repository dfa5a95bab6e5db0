"""Run PyTorch tests on real ranks, and check that a sharded, compiled model still matches eager.

PYTEST_DONT_REWRITE: a parent process imports this before pytest starts, which pytest would warn of.
"""

from typing import TYPE_CHECKING, Any

from rankwise.records.errors import UsageError

if TYPE_CHECKING:
    from rankwise.parity.api import ParityError, assert_parity
    from rankwise.records.verdict import Verdict

__all__ = ["ParityError", "UsageError", "Verdict", "assert_parity"]


def __getattr__(name: str) -> Any:
    # The plugin loads in every pytest run, and most of them must not pay for importing torch.
    if name not in __all__:
        raise AttributeError(f"module 'rankwise' has no attribute {name!r}")
    from rankwise.parity import api

    return getattr(api, name)
