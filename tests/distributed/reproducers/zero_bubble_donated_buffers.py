import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble

from two_ranks import on_two_ranks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return self.down(nn.functional.silu(self.up(x)))


def show(mesh):
    stages = []
    for number in range(mesh.get_rank(), 4, 2):
        part = nn.Sequential(Block())
        part[0].compile(backend="aot_eager", dynamic=True)
        stages.append(PipelineStage(part, number, 4, torch.device("cpu")))
    schedule = ScheduleInterleavedZeroBubble(stages, 4, loss_fn=nn.functional.mse_loss)
    x = torch.randn(12, 4)
    schedule.step(x) if mesh.get_rank() == 0 else schedule.step(target=x)


if __name__ == "__main__":
    on_two_ranks(show)
