import torch
from hypothesis import given
from hypothesis import strategies as st

from properties import seeded
from rankwise.judge.nudge import nudged


@seeded
@given(st.integers(1, 8), st.booleans())
def test_jitter_does_not_depend_on_the_shard(salt, half):
    values = torch.randn(64, generator=torch.Generator().manual_seed(salt))
    assert torch.equal(nudged(values, salt, half)[40:], nudged(values[40:], salt, half))
    assert not torch.equal(nudged(values, salt, half), values)
