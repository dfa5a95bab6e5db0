"""From what the ranks fetched and drew, to what a reference gets."""

import threading
from dataclasses import replace

import pytest
import torch

from rankwise.audit.agent.overrides.replay import Replay
from rankwise.audit.agent.samples import join_rows, load_samples, store_samples
from rankwise.audit.data.replay import rows_of_all_ranks
from rankwise.audit.runs import RunSpec
from rankwise.audit.trace.events import Draw, Fetch, LoaderPass, Site
from traces import STORE, Training, forward, noise

PASS = LoaderPass(1, 0, 100)
SITE = Site("randn", "train.py:7", True)


def replay_of(samples, draw=None, site=SITE, **share):
    class Fetching(Training):
        def activity(self, step, rank):
            own = samples(step, rank)
            fetches = [Fetch(PASS, len(own), samples=store_samples(STORE, own, keep=True))]
            draws = [Draw(site, STORE.put(draw(step, rank)))] if draw else []
            forwards = [forward(noise(step, rank, shape=(len(own), 6)), passes=(1,))]
            return replace(super().activity(step, rank), fetches=fetches, draws=draws, forwards=forwards)

    rows = rows_of_all_ranks(Fetching(RunSpec(), steps=2).trace(1))
    return Replay(replace(rows, **share), is_same_script=False)


def batches(replay, rows):
    cursor = replay.cursor_for(replace(PASS, number=5))
    while taken := cursor.take(rows):
        yield join_rows([(load_samples(portion.content), portion.rows, part) for portion, part in taken], True)


def own_samples(step, rank):
    return [f"{step}{rank}{letter}" for letter in "ab"]


@pytest.mark.parametrize(
    ("rows", "share", "expected"),
    [
        (4, {}, "10a10b11a11b 20a20b21a21b"),
        (1, {}, "10a 10b 11a 11b 20a 20b 21a 21b"),
        (3, {}, "10a10b11a 11b20a20b"),
        (1, {"part": 3, "parts": 4}, "11b 21b"),
    ],
)
def test_a_reference_gets_the_interleaved_rows_in_batches_of_its_own_size(rows, share, expected):
    assert " ".join("".join(batch) for batch in batches(replay_of(own_samples, **share), rows)) == expected


def test_ranks_that_share_a_batch_give_it_once():
    assert list(batches(replay_of(lambda step, rank: [step, -step]), 2)) == [[1, -1], [2, -2]]


@pytest.mark.parametrize(
    ("draw", "expected"),
    [
        (lambda step, rank: torch.full((2,), 10.0 * step + rank), [10, 10, 11, 11]),
        (lambda step, rank: torch.arange(2.0) + step, [1, 2, 1, 2]),
        (lambda step, rank: torch.arange(4.0) + step, [1, 2, 3, 4]),
    ],
    ids=["each rank's own", "one seed for each rank's rows", "a global draw"],
)
def test_draws_are_joined_as_the_rows_are(draw, expected):
    site, values = replay_of(own_samples, draw).draw(SITE._replace(line="alone.py:3"), torch.zeros(4))
    assert (site, values.tolist()) == (SITE, expected)


@pytest.mark.parametrize(
    ("site", "own"), [(SITE, torch.zeros(4, 2)), (SITE._replace(bounds=(9,)), torch.zeros(4)), (SITE, torch.zeros(99))]
)
def test_a_draw_of_another_kind_is_not_replayed(site, own):
    assert replay_of(own_samples, lambda step, rank: noise(rank, shape=(2,))).draw(site, own) is None


def test_a_row_is_stored_without_the_data_set_that_it_is_a_view_of():
    table = noise(shape=(10_000, 6)).bfloat16()
    stored = store_samples(STORE, [{"x": table[3], "y": table[:0], "name": "a"}], keep=True)
    (sample,) = load_samples(stored)
    assert (stored.nbytes < 500, torch.equal(sample["x"], table[3]), sample["y"].shape) == (True, True, (0, 6))


def test_a_sample_that_cannot_be_pickled_raises_nothing():
    assert store_samples(STORE, [threading.Lock()], keep=True) is None
