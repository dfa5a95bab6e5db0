import pytest
import torch
import torch.distributed as dist

import rankwise
from plain_model import TP_PLAN, build, inputs


@pytest.mark.ranks(4)
def test_sum(rank, device):
    total = torch.tensor(rank, device=device)
    dist.all_reduce(total)
    assert total == 6


@pytest.mark.ranks(dp=2, tp=2)
def test_my_model(mesh):
    rankwise.assert_parity(build, inputs, mesh=mesh, tp_plan=TP_PLAN, dynamic="on", backend="aot_eager")
