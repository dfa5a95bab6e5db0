import gc

import pytest
import torch

from rankwise.judge.checksum import checksum, raw_bytes
from rankwise.judge.compare import findings_in
from rankwise.judge.replicas import checksums, unequal_checksums
from rankwise.judge.shard import Key, Shard
from rankwise.records.findings import Reason, TensorKind

KEY = Key(TensorKind.GRAD, "w")
WHOLE = torch.arange(1.0, 9.0)


def halves(tensor):
    """The shards of two ranks."""
    return [[Shard(KEY, tensor[start : start + 4], (8,), (start,))] for start in (0, 4)]


def unequal_replicas(ranks):
    return unequal_checksums([*map(checksums, ranks)])


def test_replicas_must_be_equal_to_the_last_bit():
    assert unequal_replicas(halves(WHOLE) + halves(WHOLE.clone())) == {}
    other = WHOLE.clone()
    other[5] = other[5].nextafter(other[6])
    (finding,) = findings_in(unequal_replicas(halves(WHOLE) + halves(other)))
    assert (finding.reason, finding.ranks) == (Reason.REPLICAS_DIFFER, (1, 3))


def test_a_gradient_that_one_replica_lacks_is_a_difference():
    assert list(unequal_replicas([[Shard.whole(KEY, WHOLE)], [Shard(KEY, None)]])) == [KEY]
    assert unequal_replicas([[Shard(KEY, None)], [Shard(KEY, None)]]) == {}


def test_a_checksum_depends_on_the_values_and_not_on_the_strides():
    matrix = WHOLE.view(2, 4).bfloat16()
    assert checksum(matrix.T) == checksum(matrix.T.contiguous()) != checksum(matrix)
    assert checksum(torch.empty(0)) != checksum(torch.zeros(()))


def test_raw_bytes_are_the_tensors_own_memory_and_keep_it_alive():
    tensor = torch.zeros(1 << 20, dtype=torch.uint8)
    view = raw_bytes(tensor[3:])
    view[0] = 7
    assert tensor[3] == 7
    del tensor
    gc.collect()
    assert sum(view) == 7
    for unusable in (WHOLE[::2], WHOLE.to("meta")):
        with pytest.raises(TypeError, match="contiguous tensor on the CPU"):
            raw_bytes(unusable)
