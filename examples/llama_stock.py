"""A small Hugging Face Llama with the usual TP plan. On torch 2.13 its embedding silently gets no gradient:

rankwise check examples/llama_stock.py --ac none --dynamic off --backend aot_eager
"""

import torch
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from transformers import LlamaConfig, LlamaForCausalLM

TP_PLAN = {
    "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
    **{f"model.layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
    **{f"model.layers.*.mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
    "model.layers.*.self_attn.o_proj": RowwiseParallel(),
    "model.layers.*.mlp.down_proj": RowwiseParallel(),
    "lm_head": ColwiseParallel(output_layouts=Replicate()),
}


def build():
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, num_key_value_heads=2, use_cache=False))


def inputs():
    batches = [torch.randint(128, (3, length)) for length in (10, 14)]
    return [{"input_ids": tokens, "labels": tokens} for tokens in batches]


def loss(output):
    return output.loss
