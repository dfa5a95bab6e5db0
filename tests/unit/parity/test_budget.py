import pytest

from rankwise import UsageError
from rankwise.parity.budget import Budget, Resources
from rankwise.parity.runs.size import ModelSize
from rankwise.records.recipe import Recipe


def test_the_refusal_names_what_would_fit():
    size, budget = ModelSize(10**9, 10, 10**8, 0), Budget(Recipe.of(mesh="dp=2"), 3, 2, False)
    fits_two_calls = Resources(10**12, budget.need(size, 2).disk)
    with pytest.raises(UsageError, match=r"--calls 1,2, or 7 of its 10 blocks"):
        budget.refuse_if_too_small(size, fits_two_calls)
    budget.refuse_if_too_small(size.with_blocks(7), fits_two_calls)
    assert budget.describe(size.with_blocks(7)).startswith("700M parameters need about")
