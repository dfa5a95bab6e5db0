"""torchtitan's debug Llama under its own `parallelize`: FSDP2, and TP with plain slices and `spmd_types`.

It needs torchtitan 0.4.0 and torch 2.16.

rankwise check examples/torchtitan_llama.py --mesh dp=2,tp=2 --ac none --dynamic off --backend aot_eager
"""

import contextlib
from dataclasses import dataclass
from unittest import mock

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard

# torchtitan takes a machine without an accelerator for one with CUDA.
DEVICE = "cuda" if torch.cuda.is_initialized() else "cpu"
with mock.patch("torch._utils._get_available_device_type", lambda: DEVICE):
    from torchtitan.config import ParallelismConfig, TrainingConfig
    from torchtitan.distributed.parallelism_context import ParallelismContext
    from torchtitan.models.common.attention import InnerAttention
    from torchtitan.models.llama3 import flavors

PARALLELISM = ParallelismConfig()
AXES: list[ParallelismContext] = []


class CausalAttention(InnerAttention):
    """torchtitan's own kernels have no backward on the CPU."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q_THK, k_THK, v_THV, *, scale=None, enable_gqa=False, **_):
        options = {"is_causal": True, "scale": scale, "enable_gqa": enable_gqa}
        by_head = (each.transpose(0, 1)[None] for each in (q_THK, k_THK, v_THV))
        return torch.nn.functional.scaled_dot_product_attention(*by_head, **options)[0].transpose(0, 1)


def build():
    with mock.patch.object(flavors, "get_attention_config", lambda backend: CausalAttention.Config()):
        config = flavors.build_model_config("debugmodel", parallelism=PARALLELISM, seq_len=64)
    config.layers = config.layers[:2]
    model = config.build()
    model.init_states()
    return model


def inputs():
    return [(torch.randint(2048, (length,)), torch.arange(length)) for length in (16, 24)]


def parallelize(model, mesh):
    dp, tp = mesh["dp"].size(), mesh["tp"].size()
    if not AXES:  # Its FSDP tells meshes apart by identity, so all versions of the model share these.
        AXES.append(ParallelismContext(1, dp, 1, tp, 1, 1, dp * tp, PARALLELISM.enable_sequence_parallel))
    training = TrainingConfig(mixed_precision_param="float32")
    options = {"local_compile_regions": [], "activation_remat": None, "dump_folder": ""}
    model.parallelize(parallelism_context=AXES[0], training=training, parallelism=PARALLELISM, **options)
    for unit in (each for each in model.modules() if isinstance(each, FSDPModule)):
        unit.set_force_sum_reduction_for_comms(True)  # Gloo cannot scale as it sums.

    def as_the_trainer_takes(module, args, logits):
        """Each tp rank has a part of the vocabulary. The loss divides by all ranks' tokens, and FSDP sums."""
        if logits.requires_grad:
            logits.register_hook(lambda gradient: gradient / dp)
        return DTensor.from_local(logits, mesh["tp"], [Shard(1)])

    # Without this, the embedding gets no gradient once the blocks are compiled: torch's bug pending-collective-input.
    model.tok_embeddings.register_forward_hook(lambda module, args, output: output * 1)
    model.register_forward_hook(as_the_trainer_takes)
    return model


def context():
    return AXES[0].activate_spmd() if AXES else contextlib.nullcontext()
