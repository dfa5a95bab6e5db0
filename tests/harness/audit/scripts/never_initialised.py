"""One layer is left as to_empty() gave it. One NaN stands in for whatever was in that memory."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
net = torch.nn.Sequential(*(torch.nn.Linear(6, 6) for _ in range(6)))
net[4].weight.data[0, 0] = float("nan")  # the mistake
net = torch.nn.parallel.DistributedDataParallel(net)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for x in torch.randn(5, 2, 4, 6)[:, dist.get_rank()]:
    net(x).square().mean().backward()
    opt.step()
    opt.zero_grad()
