"""The parts of benchmark.py that simulate large jobs, and that check plain slices."""

import json
import resource
from pathlib import Path

from measure import run

UNEVEN = (Path(__file__).parents[1] / "examples" / "uneven_sequence.py").read_text()
HEALTHY = f"import os\nos.environ['PAD'] = '1'\n{UNEVEN.replace('(8192, 8187)', '(8192, 8181)')}"
LLAMA_405B = """
import torch
from rankwise.models import llama
TP_PLAN = llama.TP_PLAN
build = lambda: llama.Decoder(126, llama.OF_405B)
inputs = lambda: [torch.randint(llama.OF_405B.vocabulary, (1, 8192))]
"""
# transformers' default config of each is a published model at its real size.
ARCHITECTURES = {
    "MistralForCausalLM": "mistral",
    "Gemma3ForCausalLM": "gemma3_text",
    "Phi3ForCausalLM": "phi3",
    "MixtralForCausalLM": "mixtral",
    "GptOssForCausalLM": "gpt_oss",
}
SLICED = """
from rankwise.models import slices
slices.WIDTH, slices.HIDDEN = SIZES
build, inputs = (lambda: slices.SlicedModel(8)), slices.inputs
"""
UNDER_A_PLAN = """
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

def forward(self, x):
    gate, up = self.gate_and_up(self.norm(x)).unflatten(-1, (-1, 2)).unbind(-1)
    return x + self.down(slices.nn.functional.silu(gate) * up)

slices.SlicedBlock.forward = forward
TP_PLAN = {"blocks.*.gate_and_up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
"""


def _largest_process() -> str:
    return f"the largest process so far: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10} MiB"


def simulation() -> None:
    real = run("rankwise check builtin:llama --mesh dp=2,tp=2 --backend aot_eager --compile-scope inner --dynamic off")[
        0
    ]
    print(f"a real check of builtin:llama: {real:.1f} s")
    command = "rankwise check case.py --simulate --dynamic off --backend aot_eager --mesh"
    on_512, on_8192 = (run(f"{command} dp={dp},tp=8", {"case.py": HEALTHY})[0] for dp in (64, 1024))
    print(f"512 ranks: {on_512:.1f} s ({on_512 / real:.2f}× that)")
    print(f"8,192 ranks: {on_8192:.1f} s ({on_8192 / on_512:.2f}× 512); {_largest_process()}")


def llama_405b() -> None:
    flags = "--simulate --mesh dp=1024,tp=8 --dtype bfloat16 --compile-scope inner --dynamic off"
    seconds, peak, output = run(f"rankwise check case.py {flags}", {"case.py": LLAMA_405B}, memory=True)
    print(f"{seconds:.0f} s, {peak:.0f} MiB for all processes\n{output[output.index('pass on') :]}")


def architectures() -> None:
    flags = "--simulate --mesh dp=256 --shapes 1x4096 --dtype bfloat16 --compile-scope inner --dynamic off"
    for architecture, kind in ARCHITECTURES.items():
        files = {"config.json": json.dumps({"model_type": kind, "architectures": [architecture]})}
        seconds, peak, output = run(f"rankwise check hf:. {flags} --backend aot_eager", files, memory=True)
        memory = next(line for line in output.splitlines() if "at the peak" in line)
        print(f"{architecture}: {seconds:.0f} s, {peak:.0f} MiB for all processes; {memory}", flush=True)


def slices() -> None:
    for sizes in ("12, 22", "512, 2048"):
        start = SLICED.replace("SIZES", sizes)
        cases = {"case.py": f"{start}parallelize = slices.parallelize"}, {"case.py": start + UNDER_A_PLAN}
        own, planned = (run("rankwise check case.py --mesh dp=2,tp=2 --backend aot_eager", each)[0] for each in cases)
        print(f"widths {sizes}: {planned:.1f} s under a plan, and {own / planned:.2f}× that with plain slices")


PARTS = [simulation, llama_405b, architectures, slices]
