"""torchtitan 0.3.0's own trainer and debug Llama, on the CPU. It takes torchtitan's flags. MISTAKE plants one."""

import os
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining.schedules import PipelineScheduleSingle

# torchtitan expects an accelerator.
torch._utils._get_available_device_type = lambda: "cpu"
torch.cpu.get_device_name = lambda device: "cpu"
torch.cpu.get_device_properties = lambda device: SimpleNamespace(total_memory=2**34)
torch.cpu.memory_stats = lambda device: {}
torch.cpu.reset_peak_memory_stats = torch.cpu.empty_cache = lambda: None
dist.barrier = lambda *args, barrier=dist.barrier, device_ids=None, **kwargs: barrier(*args, **kwargs)
dist.set_timeout = lambda timeout, group: None  # torch 2.13 lacks it.


def divide_by(module, factor, divide=FSDPModule.set_gradient_divide_factor):
    module.set_force_sum_reduction_for_comms(True)  # Gloo has no PREMUL_SUM.
    if os.environ.get("MISTAKE") != "divided-twice":
        divide(module, factor)


FSDPModule.set_gradient_divide_factor = divide_by


def step(schedule, *, arg_mbs, kwarg_mbs, target_mbs, whole=PipelineScheduleSingle.step, **rest):
    """torch 2.13 takes a whole batch, and not its parts."""
    inputs = [torch.cat([args[0] for args in arg_mbs])] if arg_mbs else []
    positions = torch.cat([kwargs["positions"] for kwargs in kwarg_mbs])
    return whole(schedule, *inputs, positions=positions, target=target_mbs and torch.cat(target_mbs), **rest)


PipelineScheduleSingle.step = step


def config():
    from torchtitan.components.dataloader import BaseDataLoader
    from torchtitan.components.tokenizer import BaseTokenizer
    from torchtitan.models import llama3
    from torchtitan.models.common.attention import ScaledDotProductAttention
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    class NoTokenizer(BaseTokenizer):
        @dataclass(kw_only=True, slots=True)
        class Config(BaseTokenizer.Config):
            def build(self, **_):
                return None

    class RandomText(BaseDataLoader):
        """Each step has four rows, which the dp ranks share."""

        @dataclass(kw_only=True, slots=True)
        class Config(BaseDataLoader.Config):
            pass

        def __init__(self, config, *, dp_world_size, dp_rank, local_batch_size, **_):
            self.mine, self.rows = slice(dp_rank, None, dp_world_size), local_batch_size

        def __iter__(self):
            for step in range(100):
                text = torch.randint(2048, (4, 17), generator=torch.Generator().manual_seed(step))
                for rows in text[self.mine].split(self.rows):
                    yield {"input": rows[:, :-1], "positions": torch.arange(16).repeat(len(rows), 1)}, rows[:, 1:]

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    # Flex attention has no backward on the CPU.
    with mock.patch.object(llama3, "get_attention_config", lambda backend: ScaledDotProductAttention.Config()):
        settings = llama3_debugmodel()
    settings.tokenizer, settings.dataloader = NoTokenizer.Config(), RandomText.Config()
    settings.training.seq_len, settings.training.global_batch_size = 16, 4
    settings.training.mixed_precision_param, settings.training.disable_cuda_graphs = "float32", True
    settings.training.max_norm = 1e3  # Clipping would hide a common factor.
    settings.parallelism.spmd_backend = "partial_dtensor"  # Its default needs a later torch.
    return settings


if __name__ == "__main__":
    from torchtitan.train import main

    sys.argv += ["--module=__main__", "--config=config"]
    main()
