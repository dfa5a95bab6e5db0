"""A tiny Llama under transformers' Trainer. It takes Trainer's own flags, and resumes when it finds a checkpoint."""

import glob

import torch
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

parser = HfArgumentParser(TrainingArguments)
parser.set_defaults(output_dir="out", use_cpu=True, max_steps=1000, learning_rate=1e-3, report_to="none")
(args,) = parser.parse_args_into_dataclasses()
set_seed(0)
sizes = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
model = LlamaForCausalLM(LlamaConfig(**sizes, use_cache=False, tie_word_embeddings=True))
rows = [{"input_ids": torch.randint(1, 128, (int(length),))} for length in torch.randint(4, 17, (2000,))]


def padded(batch):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in batch], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


trainer = Trainer(model, args, data_collator=padded, train_dataset=rows)
trainer.train(resume_from_checkpoint=bool(glob.glob(f"{args.output_dir}/checkpoint-*")))
