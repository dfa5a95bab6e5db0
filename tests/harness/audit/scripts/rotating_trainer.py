"""Healthy: transformers' Trainer with rotating checkpoints. Arguments: MAX_STEPS SAVE_STEPS [resume]"""

import os
import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
model = GPT2LMHeadModel(
    GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
)
data = [{"input_ids": row, "labels": row} for row in torch.randint(1, 50, (256, 8))]
args = TrainingArguments(
    "hf_out",
    max_steps=int(sys.argv[1]),
    save_steps=int(sys.argv[2]),
    save_total_limit=1,
    use_cpu=True,
    per_device_train_batch_size=8 // int(os.environ.get("WORLD_SIZE", 1)),
    report_to=[],
    disable_tqdm=True,
    ddp_backend="gloo" if "RANK" in os.environ else None,
)
Trainer(model, args, train_dataset=data).train(resume_from_checkpoint="resume" in sys.argv or None)
