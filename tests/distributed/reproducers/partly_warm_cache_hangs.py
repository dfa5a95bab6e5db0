import os
import tempfile

import torch
import torch._functorch.config
import torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce

from two_ranks import launch


def count_compilers_collectives(mesh):
    """A rank that compiles waits in these. Both ranks are warm in the second launch, so that this script ends."""
    torch._functorch.config._sync_decision_cross_ranks = True
    before = dist.group.WORLD._get_sequence_number_for_group()
    weight = torch.ones(4, 4, requires_grad=True)
    torch.compile(lambda x: all_reduce(x @ x @ x, "sum", dist.group.WORLD) @ x)(weight).sum().backward()
    issued = dist.group.WORLD._get_sequence_number_for_group() - before
    with open(f"{os.environ['TORCHINDUCTOR_CACHE_DIR']}/issued-{dist.get_rank()}", "a+") as file:
        print(issued, file=file)
        file.seek(0)
        assert len(set(file)) == 1, "partly-warm-cache-hangs"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            launch(2, count_compilers_collectives, folder)
