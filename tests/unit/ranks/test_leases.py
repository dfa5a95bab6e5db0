import random
import time
from concurrent.futures import ThreadPoolExecutor

from rankwise.ranks.leases import lease


def test_leases_never_overlap_or_deadlock(tmp_path):
    held = set()

    def work(wanted):
        with lease(tmp_path, "gpu", wanted, 4) as slots:
            assert len(slots) == wanted
            assert held.isdisjoint(slots)
            held.update(slots)
            time.sleep(0.005)
            held.difference_update(slots)

    with ThreadPoolExecutor(6) as workers:
        list(workers.map(work, random.Random(0).choices([1, 2, 3, 4], k=40), timeout=60))
