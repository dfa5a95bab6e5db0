import torch
from torch.utils.checkpoint import checkpoint


@torch.compile(backend="eager", fullgraph=True)
def block(x):
    return checkpoint(torch.nn.functional.dropout, x, use_reentrant=False)


torch.manual_seed(0)
ones = torch.ones(64, requires_grad=True)
output = block(ones)
output.sum().backward()
# On ones, the output and the gradient are both the scaled mask.
assert torch.equal(ones.grad, output), "eager-backend-redraws-dropout"
