import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.fsdp import fully_shard

from two_ranks import on_two_ranks


def show(mesh):
    plain = nn.Sequential(nn.Linear(4, 4))
    model = nn.Sequential(checkpoint_wrapper(torch.compile(nn.Linear(4, 4), backend="eager")))
    dcp.set_model_state_dict(
        fully_shard(model, mesh=mesh), plain.state_dict(), options=dcp.StateDictOptions(full_state_dict=True)
    )


if __name__ == "__main__":
    on_two_ranks(show)
