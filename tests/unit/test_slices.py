"""Whatever a slice's layout, its shards must come out as the plain tensor's own parts."""

import random

import pytest
import torch

from rankwise.capture.slices import PADDING, PlainParameter, SliceMap, boxes_in, changed_names
from rankwise.judge.shard import Key, Shard
from rankwise.records.errors import UsageError
from rankwise.records.findings import TensorKind

SOURCES = [
    PlainParameter(("q",), (6, 4), 0),
    PlainParameter(("k", "tied"), (2, 4), 24),
    PlainParameter(("scale",), (), 32),
]
Q, K, SCALE = torch.arange(24).view(6, 4), torch.arange(24, 32).view(2, 4), torch.tensor(32)
LAYOUTS = {
    "columns": Q[:, 2:],
    "transposed": Q[:3].t(),
    "interleaved": Q[1::2],
    "reversed": Q.flip(0),
    "fused and padded": torch.cat([Q[3:], K[1:], torch.full((2, 4), PADDING)]),
    "flat": torch.cat([Q.flatten()[5:19], SCALE[None]]),
    "shuffled": torch.tensor(random.Random(0).sample(range(33), 20)),
}


def placed(index):
    shard = Shard.whole(Key(TensorKind.WEIGHT, "own"), index.contiguous())
    slices = SliceMap(SOURCES, [shard])
    slices.learn([shard], lambda value: [value])
    return slices.placed([shard])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_element_lands_in_its_place_once(layout):
    index, wholes = LAYOUTS[layout], {"q": Q, "k": K, "tied": K, "scale": SCALE}
    shards = placed(index)
    for shard in shards:
        assert torch.equal(shard.values, wholes[shard.key.name][shard.box.slices])
    seen = [number for shard in shards if shard.key.name != "tied" for number in shard.values.flatten().tolist()]
    assert sorted(seen) == sorted(index[index != PADDING].tolist())


def test_an_element_that_a_rank_holds_twice_is_refused():
    with pytest.raises(UsageError, match="own holds elements of k twice"):
        placed(torch.cat([K, K[:1]]))


def test_boxes_cover_a_mask_once():
    for seed in range(20):
        mask = torch.rand(3, 4, 5, generator=torch.Generator().manual_seed(seed)) < 0.7
        counts = torch.zeros(mask.shape, dtype=torch.int64)
        for box in boxes_in(mask):
            counts[box.slices] += 1
        assert torch.equal(counts, mask.long())


def test_a_container_that_has_lost_members_may_have_renumbered_the_rest():
    before = dict.fromkeys(["moe.router.weight", "moe.experts.0.weight", "moe.experts.1.weight", "head.weight"], (2, 2))
    after = {"moe.router.weight": (2, 2), "moe.experts.0.weight": (2, 2), "head.weight": (1, 2)}
    assert changed_names(after, before) == {"moe.experts.0.weight", "head.weight"}
