"""The options that several subcommands take."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rankwise.records.errors import UsageError
from rankwise.records.mesh import MeshShape
from rankwise.records.recipe import CHOICES, Recipe

RECIPE_HELP = {
    "mesh": "Such as dp=2,tp=2; a replicate axis gives HSDP. Default: dp=2, plus tp=2 if the case has a plan.",
    "data_parallel": "Applied when there is more than one dp rank.",
    "ac": "Activation checkpointing. Default: full.",
    "compile_scope": "block: checkpoint inside the compiled block; inner: around it; model: compile the whole model.",
    "dynamic": "Dynamic shapes. Default: auto.",
    "backend": "Any torch.compile backend. Default: inductor.",
    "dtype": "bfloat16 is FSDP's mixed precision.",
    "device": "xla: run the model through torch_xla. Default: the ranks' own CPU or GPU.",
}


def recipe_option(name: str) -> Any:
    return Option(help=RECIPE_HELP[name], metavar="|".join(CHOICES.get(name, [name.upper()])))


CaseName = Annotated[str, Argument(metavar="CASE", help="A case file, hf:NAME, or builtin:mlp|llama|bert|moco.")]
Mesh = Annotated[str | None, recipe_option("mesh")]
DataParallel = Annotated[str, recipe_option("data_parallel")]
Checkpointing = Annotated[str | None, recipe_option("ac")]
CompileScope = Annotated[str, recipe_option("compile_scope")]
Dynamic = Annotated[str | None, recipe_option("dynamic")]
Backend = Annotated[str | None, recipe_option("backend")]
Dtype = Annotated[str, recipe_option("dtype")]
DeviceName = Annotated[str | None, recipe_option("device")]
Eval = Annotated[bool, Option("--eval", help="Evaluation mode, with no backward.")]
Steps = Annotated[int, Option(metavar="N", help="Train with AdamW for N steps, then evaluate, save and load.")]
Layers = Annotated[int | None, Option(metavar="N", help="Keep the first N layers of an hf: model.")]
Calls = Annotated[str | None, Option(metavar="1,2", help="Keep only these calls of inputs().")]
RanksBackend = Annotated[
    str, Option(metavar="auto|gloo|nccl|gloo-cuda", help="auto: NCCL if every rank can have a GPU.")
]
ShareGpus = Annotated[bool, Option("--ranks-share-gpus", help="Use NCCL even if ranks must share a GPU.")]
Timeout = Annotated[float, Option(metavar="SECONDS", help="After this long, one run of the ranks is a hang.")]
Json = Annotated[Path | None, Option("--json", metavar="FILE", help="Write the result as JSON.")]
DEFAULT_TIMEOUT = 600.0


def make_recipe(mesh: str | None, *rest: Any) -> Recipe:
    """From the recipe's options, in the order of its fields."""
    values = (None if mesh is None else MeshShape.parse(mesh), *rest)
    return Recipe.of(**{field.name: value for field, value in zip(fields(Recipe), values, strict=True)})


def parse_calls(text: str | None) -> tuple[int, ...]:
    numbers = [] if text is None else [number.strip() for number in text.split(",")]
    if not all(number.isdecimal() and len(number) < 9 and int(number) > 0 for number in numbers):
        raise UsageError(f"--calls takes call numbers from 1, such as 1,3, not {text!r}")
    return tuple(map(int, numbers))
