import threading

import torch

from rankwise.usage.memory import ASIDE, BLOCK, FORWARD, CpuGauge, bytes_by_address

MIB = 1 << 20


def mebibytes(count):
    return torch.empty(count * MIB, dtype=torch.uint8)


def test_the_peak_and_what_forward_leaves():
    gauge = CpuGauge()
    with gauge.watching():
        with gauge.span(FORWARD):
            with gauge.span(BLOCK + "first"):
                saved, output = mebibytes(2), mebibytes(1)
                mebibytes(4)
            with gauge.span(ASIDE):
                own = mebibytes(64)
        gradient = mebibytes(8)
        del saved, own
    found = gauge.read(bytes_by_address([output]), bytes_by_address([gradient]))
    assert (found.saved, found.saved_by_block) == (2 * MIB, {"first": 2 * MIB})
    assert found.at_peak == {"activations": 3 * MIB, "gradients": 8 * MIB}


def test_a_block_that_the_transports_thread_frees_is_not_held_for_ever():
    gauge = CpuGauge()
    with gauge.watching():
        sent = [mebibytes(4)]
        with gauge.collective(sent, gathers_weights=False):
            mebibytes(32)
        later = mebibytes(0)
        thread = threading.Thread(target=sent.clear)
        thread.start()
        thread.join()
        later = mebibytes(6)
    assert (gauge.read({}, {}).at_peak.total(), len(later)) == (6 * MIB, 6 * MIB)
