"""DTensor operations under compile, with symbolic shapes, against the same arithmetic on whole tensors."""

import itertools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.tensor import DTensor, Shard

from compiled import PLACEMENTS
from known import known_bug

pytestmark = pytest.mark.ranks(tp=2)

SIZES = [(8, 12), (20, 16)]


def part_of(whole, placement, rank):
    if placement.is_shard():
        return whole.chunk(2, placement.dim)[rank].clone(memory_format=torch.contiguous_format)
    return whole * (0.25, 0.75)[rank] if placement.is_partial() else whole.clone()


def check(mesh, placement, distributed, plain, dtensor_in=False):
    """`distributed` takes this rank's part, or a DTensor, and must give `plain`'s value and gradient in one graph."""
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(distributed, backend=counter, dynamic=True, fullgraph=True)
    rank = mesh.get_local_rank()
    torch.manual_seed(0)
    for size in SIZES:
        whole = torch.randn(size, device=mesh.device_type, requires_grad=True)
        local = part_of(whole.detach(), placement, rank).requires_grad_()
        result = compiled(DTensor.from_local(local, mesh, [placement]) if dtensor_in else local)
        result, expected = result.full_tensor() if isinstance(result, DTensor) else result, plain(whole)
        torch.testing.assert_close(result, expected)
        cotangent = torch.randn_like(expected)
        result.backward(cotangent)
        expected.backward(cotangent)
        # Each term of a sum gets the whole gradient.
        torch.testing.assert_close(
            local.grad, part_of(whole.grad, placement, rank) if placement.is_shard() else whole.grad
        )
    assert counter.frame_count == 1


# One pair for each collective, and one that needs none.
DEFAULT_PAIRS = [
    ("partial", "shard0"),
    ("partial", "replicate"),
    ("shard0", "shard1"),
    ("shard1", "replicate"),
    ("replicate", "shard0"),
]


@pytest.mark.parametrize(
    ("source", "target"),
    [
        pytest.param(*pair, marks=[] if pair in DEFAULT_PAIRS else [pytest.mark.periodic])
        for pair in itertools.product(PLACEMENTS, repeat=2)
    ],
)
def test_redistribute(mesh, source, target):
    before, after = PLACEMENTS[source], PLACEMENTS[target]

    def move(local):
        moved = DTensor.from_local(local, mesh, [before]).redistribute(mesh, [after])
        assert moved.placements == (after,)
        return (moved * 3).full_tensor()

    sample = torch.ones(4, 6, device=mesh.device_type)
    try:
        move(sample)
    except RuntimeError:
        # Some versions let only DTensor itself make a value partial. Compile must then refuse as eager does.
        assert after.is_partial()
        with pytest.raises(RuntimeError, match="Partial"):
            torch.compile(move, backend="aot_eager", dynamic=True, fullgraph=True)(sample)
    else:
        check(mesh, before, move, lambda whole: whole * 3)


@pytest.mark.parametrize("name", ["shard0", "shard1", "replicate"])
def test_to_local_and_from_local(mesh, name):
    placement = PLACEMENTS[name]

    def local_tanh(tensor):
        return DTensor.from_local(tensor.to_local().tanh(), mesh, [placement])

    check(mesh, placement, local_tanh, torch.tanh, dtensor_in=True)


OPERATIONS = {
    "flatten": lambda x: x.view(-1).sin(),
    "unflatten": lambda x: x.view(x.shape[0], -1, 2).sin(),
    "split": lambda x: torch.mul(*x.split(x.shape[1] // 2, dim=1)),
    "matmul": lambda x: x.T @ x,
}
BUGS = {
    ("local", "flatten"): "symbolic-flatten",
    ("dtensor", "unflatten"): "derived-symbolic-size",
    ("dtensor", "split"): "derived-symbolic-size",
}


@pytest.mark.parametrize(
    ("boundary", "name"),
    [
        pytest.param(*row, marks=[known_bug(BUGS[row])] if row in BUGS else [])
        for row in itertools.product(["local", "dtensor"], OPERATIONS)
    ],
)
def test_operation_on_a_sharded_tensor(mesh, name, boundary):
    operation = OPERATIONS[name]

    def on_local(local):
        return operation(DTensor.from_local(local, mesh, [Shard(0)])).full_tensor()

    check(mesh, Shard(0), on_local if boundary == "local" else operation, operation, dtensor_in=boundary == "dtensor")
