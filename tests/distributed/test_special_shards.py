"""Common calls on the layouts that operator samples lack: strided shards, one row on each rank, and terms of a sum."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from known import known_bug
from rankwise.operators.placing import place

pytestmark = pytest.mark.ranks(dp=2, tp=2)
# FSDP2 gives a column-wise weight the strided layout, and optimizers and logging then compute on it.
LAYOUTS = {
    "strided": (8, [_StridedShard(0, split_factor=2), Shard(0)]),
    "one-row-each": (4, [Shard(0), Shard(0)]),
    "terms": (4, [Partial(), Replicate()]),
}
CALLS = {
    "whole-dimension": """
        x.softmax(0); x.log_softmax(0); x.cumsum(0); x.sort(0)[0]; x.topk(2, 0)[0]; x.max(0)[0]; x.var(0)
        x.logsumexp(0); x[1:]; x[1]; torch.cat([x, x]); x.split(1)[1]; x[:, 0].t() @ x[:, 0]; F.layer_norm(x, x.shape)
    """,
    "reductions": "x.amax(0); x.sum(0); x.mean(0); x.mean(); x.norm(); x.norm(dim=0)",
    "shapes": """
        x.squeeze(); x.squeeze(0); x.squeeze(1); x.unsqueeze(0); x.flatten(1); x.transpose(0, 2); x.expand(-1, 3, -1)
        x.repeat(2, 1, 1); torch.stack([x, x], -1)
    """,
    "elements": "x.long(); x.bool(); x.float(); x.abs(); x.clamp(max=1); -x; x + 1; x / 2; 2 / x; x.square(); x > 1",
}
BUGS = {
    ("strided", "whole-dimension"): known_bug("strided-shard-not-gathered"),
    ("one-row-each", "shapes"): known_bug("squeeze-one-row-shards"),
    ("terms", "elements"): known_bug("integer-cast-partial"),
}


@pytest.mark.parametrize(
    ("layout", "kind"), [pytest.param(*cell, marks=BUGS.get(cell, ())) for cell in itertools.product(LAYOUTS, CALLS)]
)
def test_calls(mesh, device, layout, kind):
    rows, placements = LAYOUTS[layout]
    torch.manual_seed(0)
    whole = 3 * torch.randn(rows, 1, 6, dtype=torch.float64, device=device)
    x = (place if layout == "terms" else distribute_tensor)(whole, mesh, placements)
    for call in CALLS[kind].strip().replace("\n", ";").split(";"):
        result, expected = (eval(call, {"x": each, "torch": torch, "F": F}) for each in (x, whole))
        result = result.full_tensor()
        assert result.shape == expected.shape and torch.allclose(result, expected), f"{layout}: {call.strip()}"


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11 declines a dilation, whatever is sharded")
def test_convolutions_of_a_sharded_batch(mesh, device):
    torch.manual_seed(0)
    wholes = [torch.randn(shape, device=device) for shape in ((4, 2, 9, 9), (2, 2, 3, 3), (2,))]
    layouts = [[Shard(0), Replicate()], *[[Replicate(), Replicate()]] * 2]
    placed = [distribute_tensor(whole, mesh, layout) for whole, layout in zip(wholes, layouts, strict=True)]
    for options in itertools.product((1, 2), (0, 1), (1, 2)):
        torch.testing.assert_close(F.conv2d(*placed, *options).full_tensor(), F.conv2d(*wholes, *options))
