import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from properties import seeded
from rankwise.judge.nudge import moved_by_rounding, nudged

VALUES = torch.randn(300, 250, generator=torch.Generator().manual_seed(0))
CHANGES = {"nudged": lambda tensor, low: nudged(tensor, 1, low), "moved": moved_by_rounding}


@seeded
@given(st.integers(1, 8), st.booleans(), st.integers(0, 299))
def test_a_nudge_depends_on_neither_the_shard_nor_the_dtype(number, low_precision, start):
    whole = nudged(VALUES, number, low_precision)
    assert torch.equal(whole[start:, 7:], nudged(VALUES[start:, 7:], number, low_precision))
    assert torch.equal(whole.double(), nudged(VALUES.double(), number, low_precision))


@pytest.mark.parametrize(("low_precision", "most"), [(False, 2**-10), (True, 2**-5)])
def test_each_round_shrinks_by_another_small_amount(low_precision, most):
    first, second = (1 - nudged(VALUES, number, low_precision) / VALUES for number in (1, 2))
    assert first.abs().max() < 1.3 * most
    assert first.mean() == pytest.approx(most / 2, rel=0.15)
    assert (first - second).std() > most / 4


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_most_values_move_by_a_rounding_error_and_none_by_more(dtype):
    values = VALUES.to(dtype)
    moved = moved_by_rounding(values, False)
    assert (moved != values).float().mean() > 0.4
    assert ((moved - values).abs() <= 2 * torch.finfo(dtype).eps * values.abs()).all()


@pytest.mark.parametrize("low_precision", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_round_numbers_infinities_integers_and_the_original_stay(change, low_precision):
    for tensor in (torch.tensor([0, 1, -0.5, 0.125, 4096, torch.inf, -torch.inf]), torch.arange(5), torch.empty(0, 3)):
        assert torch.equal(change(tensor, low_precision), tensor)
    original = VALUES.clone()
    assert not torch.equal(change(original, low_precision), VALUES)
    assert torch.equal(original, VALUES)
    assert change(torch.tensor(0.3), low_precision).shape == ()
