import torch
from torch.distributed.tensor import DTensor, Shard

from two_ranks import on_two_ranks


def show(mesh):
    def on_kept_rows(local, keep):
        x = DTensor.from_local(local[keep], mesh, [Shard(0)])
        return x.view(x.shape[0], 2, 3).to_local()

    torch._dynamo.config.capture_dynamic_output_shape_ops = True
    torch.compile(on_kept_rows, backend="aot_eager", fullgraph=True)(torch.ones(2, 6), torch.tensor([True, False]))


if __name__ == "__main__":
    on_two_ranks(show)
