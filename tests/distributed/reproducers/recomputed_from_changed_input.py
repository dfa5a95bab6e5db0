import torch

from two_ranks import on_two_ranks


def show(mesh):
    @torch.compile(backend="aot_eager")
    def scale(x, factor):
        scaled = x * factor.clone()
        factor.add_(1)
        return scaled

    x = torch.randn(4, 6, requires_grad=True)
    scale(x, torch.ones(4, 6)).sum().backward()
    assert torch.equal(x.grad, torch.ones(4, 6)), "recomputed-from-changed-input"


if __name__ == "__main__":
    on_two_ranks(show)
