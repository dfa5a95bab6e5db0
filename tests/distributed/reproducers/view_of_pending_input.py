import torch
from torch.distributed._functional_collectives import all_reduce

from two_ranks import on_two_ranks


def show(mesh):
    x = torch.ones(4, requires_grad=True)
    outputs = torch.compile(lambda h: (h.view(2, 2), h * 3), backend="aot_eager")(all_reduce(x, "sum", mesh))
    sum(output.sum() for output in outputs).backward()


if __name__ == "__main__":
    on_two_ranks(show)
