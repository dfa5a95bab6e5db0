"""The options that several subcommands take."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import Field
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rankwise.records.errors import UsageError
from rankwise.records.recipe import Recipe

CaseName = Annotated[
    str, Argument(metavar="CASE", help="A case file, hf:NAME, or builtin:NAME, such as builtin:llama.")
]
Layers = Annotated[int | None, Option(metavar="N", help="Keep the first N layers of an hf: model.")]
Shapes = Annotated[str | None, Option(metavar="1x8192,1x4090", help="The batch size and length of each hf: call.")]
Calls = Annotated[str | None, Option(metavar="1,2", help="Keep only these calls of inputs().")]
RanksBackend = Annotated[
    str, Option(metavar="auto|gloo|nccl|gloo-cuda", help="auto: NCCL if every rank can have a GPU.")
]
ShareGpus = Annotated[bool, Option("--ranks-share-gpus", help="Use NCCL even if ranks must share a GPU.")]
Timeout = Annotated[
    float, Option(metavar="SECONDS", help="For one run of the ranks. A second try gets three times that.")
]
Json = Annotated[Path | None, Option("--json", metavar="FILE", help="Write the result as JSON.")]
DEFAULT_TIMEOUT = 600.0


Command = Callable[..., None]


def takes_recipe(command: Command) -> Command:
    """Replace the command's parameter `recipe` by a flag for each of a recipe's fields."""
    return _with_flags(command, "recipe", Recipe.options(), many=False, gather=lambda values: Recipe.of(**values))


def takes_recipe_axes(command: Command) -> Command:
    """As `takes_recipe`, but each flag may be repeated, and `axes` gets their lists. Switches are the command's own."""
    axes = tuple(option for option in Recipe.options() if not isinstance(option.default, bool))
    return _with_flags(command, "axes", axes, many=True, gather=dict)


def _with_flags(
    command: Command, name: str, options: tuple[Field[Any], ...], many: bool, gather: Callable[[dict[str, Any]], Any]
) -> Command:
    @functools.wraps(command)
    def gathering(**values: Any) -> None:
        given = {option.name: values.pop(option.name) for option in options}
        command(**values, **{name: gather(given)})

    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        parameters += [_flag(option, many) for option in options] if parameter.name == name else [parameter]
    signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
    vars(gathering)["__signature__"] = signature
    gathering.__annotations__ = {each.name: each.annotation for each in parameters}
    return gathering


def _flag(option: Field[Any], many: bool) -> inspect.Parameter:
    kind: Any = type(option.default) if isinstance(option.default, int) else str
    if many or isinstance(option.default, tuple):
        kind = list[kind]
    flag = Option(
        "--" + option.name.replace("_", "-"), help=option.metadata["help"], metavar=option.metadata["metavar"]
    )
    annotation = Annotated[kind | None, flag]
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def parse_calls(text: str | None) -> tuple[int, ...]:
    numbers = [] if text is None else [number.strip() for number in text.split(",")]
    if not all(number.isdecimal() and len(number) < 9 and int(number) > 0 for number in numbers):
        raise UsageError(f"--calls takes call numbers from 1, such as 1,3, not {text!r}")
    return tuple(map(int, numbers))


def parse_shapes(text: str | None) -> tuple[tuple[int, int], ...]:
    parts = [] if text is None else text.lower().strip().removesuffix(",").split(",")
    shapes = [re.fullmatch(r"\s*([1-9][0-9]{0,8})\s*[x×]\s*([1-9][0-9]{0,8})\s*", part) for part in parts]
    if not all(shapes):
        raise UsageError(f"--shapes takes a batch size and a length for each call, such as 1x8192,1x4090, not {text!r}")
    return tuple((int(shape[1]), int(shape[2])) for shape in shapes if shape)
