import pytest
import torch

from rankwise.audit.agent.probes.fingerprints import projections
from rankwise.audit.compare.taps import TapComparison
from rankwise.audit.trace.events import Port, Tap, TappedModules
from rankwise.audit.trace.trace import Rank, Trace
from traces import STORE, noise

MODULES = ("first", "second", "third")
FORWARD = [(module, port) for module in MODULES for port in (Port.INPUT, Port.OUTPUT)]
ORDER = FORWARD + [(module, port) for module in reversed(MODULES) for port in (Port.OUTPUT_GRAD, Port.INPUT_GRAD)]


def taps(rows, scale=1.0, wrong_from=None, factor=1.01):
    found = []
    for number, (module, port) in enumerate(ORDER):
        values = noise(number, shape=(40, 6))[rows] * (1.0 if (module, port) in FORWARD else scale)
        is_wrong = wrong_from is not None and number >= ORDER.index(wrong_from)
        found.append(Tap(module, port, "", 6, STORE.put(projections(values * factor if is_wrong else values))))
    return Rank([TappedModules(found)])


def compared(**on_rank_1):
    """The ranks' rows come in another order, their gradients are twice as large, and the reference has more padding."""
    subject = Trace({0: taps(slice(0, 32, 2), 2.0), 1: taps(slice(1, 32, 2), 2.0, **on_rank_1)}, 1)
    return TapComparison(subject, Trace({0: taps(slice(None))}, 1), tolerance=2e-4)


def test_a_healthy_split_has_no_wrong_place():
    assert (compared().first_wrong_module(), compared().ranks_with_other_loss()) == (None, [])


@pytest.mark.parametrize(("port", "what"), [(Port.OUTPUT, "output"), (Port.INPUT_GRAD, "backward")])
def test_the_first_module_that_spoils_what_it_got_is_blamed(port, what):
    place, ranks = compared(wrong_from=("second", port)).first_wrong_module()
    assert (place.module, place.what, ranks) == ("second", what, [1])


def test_a_wrong_loss_is_no_module_s_fault():
    comparison = compared(wrong_from=("third", Port.OUTPUT_GRAD), factor=torch.arange(6))
    assert (comparison.first_wrong_module(), comparison.ranks_with_other_loss()) == (None, [1])
