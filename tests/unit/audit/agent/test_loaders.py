from torch.utils.data._utils.pin_memory import pin_memory

from rankwise.audit.agent.loaders import _Fetched


class Batch:
    def pin_memory(self):
        return "pinned"


def test_pinning_reaches_the_batch_and_keeps_its_record():
    """Some versions of torch turn any tuple into a list there."""
    fetched = pin_memory(_Fetched([Batch()], True, 2, (7, 8), None, False))
    assert (fetched, isinstance(fetched, tuple)) == (_Fetched(["pinned"], True, 2, (7, 8), None, False), False)
