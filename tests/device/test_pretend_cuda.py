"""The pretend devices refuse what a GPU would."""

import pytest
import torch
import torch.distributed as dist


@pytest.mark.ranks(2)
def test_ranks_compute_on_devices_of_their_own_and_cannot_mix_them(rank, device):
    own = torch.full((2,), rank + 1.0, device=device)
    dist.all_reduce(own)
    assert (own.device, own.tolist()) == (torch.device("cuda", rank), [3, 3])
    for other in ("cpu", f"cuda:{1 - rank}"):
        with pytest.raises(RuntimeError, match="same device"):
            own + torch.ones(2, device=other)
        with pytest.raises(RuntimeError, match="same device"):
            dist.all_gather([torch.ones(2, device=other)] * 2, own)
    with pytest.raises(TypeError, match="to numpy"):
        own.numpy()
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 40, device=device)


@pytest.mark.ranks(1)
def test_a_device_has_its_own_generator(device):
    on_cpu, on_device = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = torch.rand(4, device=device), torch.rand(4, device=device)
    torch.cuda.set_rng_state(on_device)
    assert first.tolist() == torch.rand(4, device=device).tolist() != second.tolist()
    assert torch.equal(on_cpu, torch.get_rng_state())


@pytest.mark.ranks(1)
def test_an_index_out_of_range_ends_the_context(device):
    from pretend_cuda.native import state

    values = torch.ones(2, device=device)
    with pytest.raises(IndexError, match="Dimension out of range"):
        values.cumsum(3)
    for call in (lambda: values.gather(0, torch.tensor([2], device=device)), values.sum, torch.cuda.synchronize):
        with pytest.raises(RuntimeError, match="device-side assert"):
            call()
    state.is_lost = False  # Or the rank would fail as it ends.
