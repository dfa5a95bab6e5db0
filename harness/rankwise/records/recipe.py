"""How a model is sharded, checkpointed and compiled for a check. The command line's flags are made from its fields."""

import shlex
from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields
from typing import Any

from rankwise.records.errors import UsageError
from rankwise.records.mesh import MeshShape
from rankwise.records.usage import parse_size

MAX_STEPS = 10_000
_DEVICE_OF_BACKEND = {"openxla": "xla"}
_DEVICE_DEFAULTS: dict[str, dict[str, Any]] = {
    "xla": {"mesh": MeshShape.of({"dp": 1}), "ac": "none", "dynamic": "off", "backend": None},
}


def _option(default: Any, help: str, metavar: str | None = None) -> Any:
    return field(default=default, metadata={"help": help, "metavar": metavar})


def _choice(help: str, *choices: str) -> Any:
    """A field with a fixed set of values, of which the first is the default."""
    described = {"help": f"{help} Default: {choices[0]}.", "metavar": "|".join(choices), "choices": choices}
    return field(default=choices[0], metadata=described)


@dataclass(frozen=True)
class Recipe:
    """The options of one check. `mesh` is None until the case is loaded. Without `backend`, nothing is compiled."""

    mesh: MeshShape | None = _option(
        None, "Such as dp=2,tp=2; a replicate axis gives HSDP. Default: dp=2, plus tp=2 if the case uses it.", "MESH"
    )
    data_parallel: str = _choice("For several dp ranks. none leaves it to the case.", "fsdp2", "fsdp1", "ddp", "none")
    ac: str = _choice("Activation checkpointing.", "full", "none", "selective")
    compile_scope: str = _choice(
        "block: checkpoint inside the compiled block; inner: around it; model: compile the whole model.",
        "block",
        "inner",
        "model",
    )
    dynamic: str = _choice("Dynamic shapes.", "auto", "on", "off")
    backend: str | Callable[..., Any] | None = _option(
        "inductor", "Any torch.compile backend. Default: inductor.", "NAME"
    )
    dtype: str = _choice("bfloat16 is FSDP's mixed precision.", "float32", "bfloat16")
    eval: bool = _option(False, "Evaluation mode, with no backward.")
    steps: int = _option(0, "Train with AdamW for N steps, then evaluate, save and load.", "N")
    device: str | None = _option(None, "xla: run the model through torch_xla. Default: the ranks' CPU or GPU.", "NAME")
    reference: str = _choice(
        "What gradients are held against. ranks: the mean over the ranks' batches; joined: one process on all of them.",
        "ranks",
        "joined",
    )
    ignore: tuple[str, ...] = _option((), "Leave out the tensors with such a name. Repeatable.", "PATTERN")
    max_memory: int | None = _option(None, "Fail if a rank's peak is above this.", "80GiB")
    simulate: bool = _option(False, "Run the mesh at its real size, on a few of its ranks. No values are compared.")
    # Whether the user chose `ac`. A case that shards and compiles by itself gets no recomputation otherwise.
    is_ac_chosen: bool = field(default=False, compare=False)

    @classmethod
    def of(cls, **options: Any) -> "Recipe":
        """A recipe from a user's options, where None asks for the default. Some defaults depend on the device."""
        given = {name: value for name, value in options.items() if value is not None}
        if isinstance(given.get("mesh"), str):
            given["mesh"] = MeshShape.parse(given["mesh"])
        if "max_memory" in given:
            given["max_memory"] = parse_size(given["max_memory"], "max_memory")
        patterns = given.get("ignore", ())
        given["ignore"] = tuple(patterns) if isinstance(patterns, list | tuple | set) else (patterns,)
        device = given.setdefault("device", _DEVICE_OF_BACKEND.get(str(given.get("backend"))))
        return cls(**_DEVICE_DEFAULTS.get(device, {}) | given, is_ac_chosen="ac" in given)

    @classmethod
    def options(cls) -> tuple[Field[Any], ...]:
        """The fields that users set."""
        return tuple(option for option in fields(cls) if option.metadata)

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            choices = option.metadata.get("choices")
            if choices and value not in choices:
                raise UsageError(f"{option.name} must be one of {', '.join(choices)}, not {value!r}")
        if not isinstance(self.steps, int) or not 0 <= self.steps <= MAX_STEPS:
            raise UsageError(f"steps must be a whole number from 0 to {MAX_STEPS}, not {self.steps!r}")
        if self.steps and self.eval:
            raise UsageError("steps and eval exclude each other: steps trains, and then evaluates")
        if self.reference == "joined" and self.eval:
            raise UsageError("the joined reference judges gradients, and eval makes none")
        if self.max_memory and self.device:
            raise UsageError(f"max_memory cannot be used on {self.device}, whose memory is not measured")
        if self.simulate and (self.device or self.reference == "joined"):
            raise UsageError("a simulation runs on the CPU and compares no values, so it takes no device or reference")
        if self.mesh and not self.simulate:
            self.mesh.refuse_if_too_large_to_run("; add --simulate")
        if not all(isinstance(pattern, str) and pattern for pattern in self.ignore):
            raise UsageError(f"ignore takes names of tensors, or patterns of them, not {self.ignore!r}")

    @property
    def shape(self) -> MeshShape:
        return self.mesh or MeshShape.of({"dp": 1})

    @property
    def backend_name(self) -> str | None:
        return getattr(self.backend, "__name__", str(self.backend)) if self.backend else None

    def as_json(self) -> dict[str, Any]:
        plain = {option.name: getattr(self, option.name) for option in self.options()}
        return plain | {"mesh": self.mesh and str(self.mesh), "backend": self.backend_name}

    def flags(self) -> str:
        """The command-line flags that give this recipe, without those that change nothing."""
        defaults = Recipe.of(device=self.device).as_json() | {"device": None}
        words: list[str] = []
        for name, value in self.as_json().items():
            if value not in (defaults[name], None) or (name == "ac" and self.is_ac_chosen):
                for each in value if isinstance(value, tuple) else [value]:
                    words += ["--" + name.replace("_", "-"), *([] if each is True else [str(each)])]
        return shlex.join(words)
