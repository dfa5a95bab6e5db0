import torch
from torch.distributed.tensor import Replicate

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    with torch.inference_mode():
        place(torch.tensor(3.0), mesh, Replicate()).item()


if __name__ == "__main__":
    on_two_ranks(show)
