"""A mixture of experts and context parallelism, against one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from against_one_process import assert_same_gradients, graphs_compiled, rows, seeded
from rankwise.models import mlp

pytestmark = pytest.mark.ranks(2)
BACKENDS = pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.periodic)])
NEEDS_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="torch has this on GPUs only; it has not yet run")
# torch 2.11 has only the older name, which later versions warn of.
all_gather = getattr(collectives, "all_gather_single_autograd", collectives.all_gather_tensor_autograd)


def maybe_compiled(function, backend):
    return torch.compile(function, backend=backend, dynamic=True, fullgraph=True) if backend else function


@BACKENDS
@pytest.mark.parametrize("checkpointed", [False, True], ids=["saved", "checkpointed"])
def test_experts_through_an_uneven_all_to_all(mesh, device, rank, backend, checkpointed):
    experts, plain = (seeded(lambda: nn.ModuleList([mlp.MLPBlock(16), mlp.MLPBlock(16)]), device) for _ in range(2))

    def dispatch(x, sent, received):
        arrived = collectives.all_to_all_single_autograd(x, received, sent, mesh.get_group())
        return collectives.all_to_all_single_autograd(experts[rank](arrived), sent, received, mesh.get_group()) * 1

    def layer(*arguments):
        return checkpoint(dispatch, *arguments, use_reentrant=False) if checkpointed else dispatch(*arguments)

    run = maybe_compiled(layer, backend)
    # How many tokens each rank has for each expert. In the last call, one expert gets none from one rank.
    for counts in ([[3, 7], [5, 2]], [[9, 4], [6, 11]], [[4, 0], [2, 5]]):
        own, tokens = ([rows(sum(counts[r]), device, r).requires_grad_() for r in range(2)] for _ in range(2))
        result = run(own[rank], counts[rank], [each[rank] for each in counts])
        expected = [
            torch.cat([e(part) for e, part in zip(plain, x.split(n), strict=True)])
            for x, n in zip(tokens, counts, strict=True)
        ]
        result.square().sum().backward()
        torch.cat(expected).square().sum().backward()
        torch.testing.assert_close((result, own[rank].grad), (expected[rank], tokens[rank].grad))
        assert_same_gradients(experts[rank], plain[rank])
    assert bool(graphs_compiled()) == bool(backend)


def heads(length, device, dtype=torch.float32):
    """Queries, keys and values."""
    return [rows(2 * length, device, seed, 16).view(1, 2, length, 16).to(dtype).requires_grad_() for seed in range(3)]


def assert_attends_causally(attend, whole, own_part, **tolerances):
    own = [own_part(tensor.detach()).clone().requires_grad_() for tensor in whole]
    result, expected = attend(*own), scaled_dot_product_attention(*whole, is_causal=True)
    result.square().sum().backward()
    expected.square().sum().backward()
    seen, wanted = [result, *(t.grad for t in own)], [expected, *(t.grad for t in whole)]
    torch.testing.assert_close(seen, [own_part(tensor) for tensor in wanted], **tolerances)


@BACKENDS
def test_context_parallel_by_gathering_keys_and_values(mesh, device, rank, backend):
    def attend(q, k, v):
        k, v = (all_gather(t.movedim(2, 0).contiguous(), 0, mesh.get_group()) for t in (k, v))
        positions = torch.arange(len(k), device=device)
        visible = positions <= rank * q.shape[2] + positions[: q.shape[2], None]
        return scaled_dot_product_attention(q, k.movedim(0, 2), v.movedim(0, 2), visible)

    run = maybe_compiled(attend, backend)
    for length in (12, 20):
        assert_attends_causally(run, heads(length, device), lambda tensor: tensor.chunk(2, 2)[rank])
    assert graphs_compiled() == bool(backend)


@NEEDS_GPUS
def test_torchs_context_parallel(mesh, device):
    from torch.distributed.tensor.experimental._attention import context_parallel, context_parallel_unshard

    whole = heads(64, device)
    own = [tensor.detach().clone() for tensor in whole]
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), context_parallel(mesh, buffers=own, buffer_seq_dims=[2] * 3):
        result = scaled_dot_product_attention(*(tensor.requires_grad_() for tensor in own), is_causal=True)
        result.square().sum().backward()
        seen = context_parallel_unshard(mesh, [result.detach(), *(tensor.grad for tensor in own)], [2] * 4)
        for tensor in own:
            tensor.requires_grad_(False)  # The context restores their sizes.
    expected = scaled_dot_product_attention(*whole, is_causal=True)
    expected.square().sum().backward()
    torch.testing.assert_close(list(seen), [expected, *(tensor.grad for tensor in whole)], rtol=1e-3, atol=1e-4)


@NEEDS_GPUS
def test_flex_attention_on_gathered_keys_and_values(mesh, device, rank):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, q, k: k <= q + 128 * rank, None, None, 128, 256, device=device)

    @torch.compile(fullgraph=True)
    def attend(q, k, v):
        k, v = (all_gather(t, 2, dist.group.WORLD) for t in (k, v))
        return flex_attention(q, k, v, block_mask=mask)

    assert_attends_causally(attend, heads(256, device), lambda tensor: tensor.chunk(2, 2)[rank], rtol=1e-3, atol=1e-4)
