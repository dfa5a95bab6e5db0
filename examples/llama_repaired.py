"""The Llama of llama_stock.py, with a recipe that passes on torch 2.13:

rankwise check examples/llama_repaired.py --compile-scope inner --dynamic off --backend aot_eager

Checkpointing goes around the compiled block, since inside it the block compiles nothing or fails. Shapes are static,
since a symbolic sequence length fails under TP.
"""

from llama_stock import TP_PLAN, build, inputs, loss

__all__ = ["TP_PLAN", "build", "inputs", "loss", "parallelize"]


def parallelize(model, mesh):
    # Using the embedding's pending all-reduce once, before the compiled block, keeps its gradient.
    model.model.embed_tokens.register_forward_hook(lambda module, args, output: output * 1)
    return model
