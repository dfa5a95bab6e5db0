import pytest

from rankwise.revisions.failure import Attempt


@pytest.mark.parametrize(
    "output",
    [
        'File "a.py", line 3\n    assert {}\n    ^^^^^^\nAssertionError\n',
        "mismatch in the compiled stage (inductor), call 1\n  grad {}.weight   error 1.0e-02\n",
    ],
    ids=["bare assertion", "mismatch"],
)
def test_failures_with_the_same_headline_are_told_apart(output):
    target = Attempt.read(1, output.format("up"))
    assert Attempt.read(1, output.format("up").replace("1.0e", "3.1e")).fails_like(target)
    assert not Attempt.read(1, output.format("down")).fails_like(target)
