import math

import pytest
import torch

from rankwise.audit.trace.events import TrainingEnded
from rankwise.audit.trace.log import EventLog, read_events
from rankwise.audit.trace.store import Store, Tensors
from rankwise.judge.shard import Key, Shard
from rankwise.records.findings import TensorKind
from traces import STORE, noise

KEY = Key(TensorKind.GRAD, "weight")


def test_replicas_take_the_disk_once(tmp_path):
    values = noise(shape=(100, 100))
    stored = [Store(tmp_path).put(each) for each in (values, values.clone(), values.T.contiguous().T, -values)]
    assert len(list(tmp_path.iterdir())) == 2
    assert torch.equal(stored[2].load(), values)


@pytest.mark.parametrize(("value", "largest"), [(-7.0, 7.0), (math.inf, math.inf), (math.nan, math.nan)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_the_summary_sees_the_last_element_of_a_large_tensor(value, largest, dtype):
    values = torch.ones(300_000, dtype=dtype)
    values[-1] = value
    assert STORE.put(values, keep=False).largest == pytest.approx(largest, nan_ok=True)


def test_any_part_can_be_read_from_shards_that_are_cut_otherwise():
    whole = noise()
    by_rows = Tensors(STORE.put_shard(Shard(KEY, whole[start : start + 3], (8, 6), (start, 0))) for start in (0, 3, 6))
    for rows, columns in [(slice(0, 8), slice(2, 4)), (slice(3, 5), slice(0, 6)), (slice(8, 8), slice(0, 6))]:
        like = Shard(KEY, torch.zeros_like(whole[rows, columns]), (8, 6), (rows.start, columns.start))
        assert torch.equal(by_rows.counterpart(like).values, whole[rows, columns])


def test_an_event_that_was_cut_off_is_left_out(tmp_path):
    for _ in range(2):
        EventLog(tmp_path).write(TrainingEnded())
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert read_events(tmp_path) == [TrainingEnded()]
