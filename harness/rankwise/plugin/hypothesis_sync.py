"""Runs in a rank: make Hypothesis try the same examples on every rank, and none after the first that fails."""

import functools
import itertools
import sys
from typing import Any

import pytest


def synchronise_examples(item: pytest.Item, seed: int) -> None:
    """Give a Hypothesis test the job's seed, and switch off all that would follow one rank's results."""
    if "hypothesis" not in sys.modules:
        return
    from hypothesis import Phase, core, settings

    if core.global_force_seed is None:
        core.global_force_seed = seed  # type: ignore[assignment]
    test: Any = getattr(item, "function", None)
    if not hasattr(getattr(test, "hypothesis", None), "inner_test"):
        return
    # The other phases follow what one rank saw, and a rank's time includes waiting for its peers.
    own = test._hypothesis_internal_use_settings
    phases = [phase for phase in own.phases if phase in (Phase.explicit, Phase.generate)]
    test._hypothesis_internal_use_settings = settings(own, phases=phases, deadline=None, report_multiple_bugs=False)
    test.hypothesis.inner_test = _failing_once(_checking_assumptions(test.hypothesis.inner_test))


def _checking_assumptions(body: Any) -> Any:
    """Wrap a test so that it fails if only some ranks reject an example.

    Their collectives would from then on join different examples.
    """
    from hypothesis.errors import UnsatisfiedAssumption

    from rankwise.internals.distributed import default_store

    store = functools.cache(default_store)
    numbers = itertools.count(1)

    @functools.wraps(body)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        agree = functools.partial(_check_agreement, store(), next(numbers))
        try:
            result = body(*args, **kwargs)
        except UnsatisfiedAssumption:
            agree("rejected")
            raise
        agree("ran")
        return result

    return guarded


def _check_agreement(store: Any, example: int, outcome: str) -> None:
    """Fail if another rank had another outcome. It waits for nobody, since a peer may be in a collective."""
    first = store.compare_set(f"rankwise/example/{example}", "", outcome).decode()
    if first != outcome:
        pytest.fail(f"`assume` depends on the rank: this one {outcome} example {example}, and another {first} it")


def _failing_once(body: Any) -> Any:
    """Wrap a test so that it repeats its first failure without running again.

    Hypothesis runs a failed example again. On one rank alone, that would meet the peers' next collectives.
    """
    from hypothesis.errors import UnsatisfiedAssumption

    failures: list[BaseException] = []

    @functools.wraps(body)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if failures:
            raise failures[0]
        try:
            return body(*args, **kwargs)
        except UnsatisfiedAssumption:
            raise
        except (Exception, pytest.fail.Exception) as error:
            failures.append(error)
            raise

    return guarded
