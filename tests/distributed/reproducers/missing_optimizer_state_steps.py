import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.fsdp import fully_shard

from two_ranks import on_two_ranks


def show(mesh):
    models = [fully_shard(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), mesh=mesh) for _ in range(2)]
    first, resumed = (torch.optim.AdamW(model.parameters()) for model in models)
    models[0][0].weight.grad = torch.ones_like(models[0][0].weight)
    first.step()
    options = dcp.StateDictOptions(full_state_dict=True, strict=False)
    state = dcp.get_optimizer_state_dict(models[0], first, options=options)
    dcp.set_optimizer_state_dict(models[1], resumed, state, options=options)
    steps = resumed.state[models[1][1].weight].get("step", 0)
    assert steps == 0, f"missing-optimizer-state-steps: a weight that was never stepped is at step {steps}"


if __name__ == "__main__":
    on_two_ranks(show)
