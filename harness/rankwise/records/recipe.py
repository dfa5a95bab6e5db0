"""How a model is sharded, checkpointed and compiled for a check."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from rankwise.records.errors import UsageError
from rankwise.records.mesh import MeshShape

CHOICES = {
    "data_parallel": ("fsdp2", "fsdp1", "ddp"),
    "ac": ("full", "none", "selective"),
    "compile_scope": ("block", "inner", "model"),
    "dynamic": ("auto", "on", "off"),
    "dtype": ("float32", "bfloat16"),
}
MAX_STEPS = 10_000
_DEVICE_OF_BACKEND = {"openxla": "xla"}
_DEVICE_DEFAULTS: dict[str, dict[str, Any]] = {
    "xla": {"mesh": MeshShape.of({"dp": 1}), "ac": "none", "dynamic": "off", "backend": None},
}


@dataclass(frozen=True)
class Recipe:
    """`mesh` is None until the case has settled it. With no `backend` there is no compiled stage."""

    mesh: MeshShape | None = None
    data_parallel: str = "fsdp2"
    ac: str = "full"
    compile_scope: str = "block"
    dynamic: str = "auto"
    backend: str | Callable[..., Any] | None = "inductor"
    dtype: str = "float32"
    eval: bool = False
    steps: int = 0
    device: str | None = None

    @classmethod
    def of(cls, **options: Any) -> "Recipe":
        """From a user's options, where None asks for the default. Some defaults depend on the device."""
        given = {name: value for name, value in options.items() if value is not None}
        device = given.setdefault("device", _DEVICE_OF_BACKEND.get(str(given.get("backend"))))
        return cls(**_DEVICE_DEFAULTS.get(device, {}) | given)

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise UsageError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        if not isinstance(self.steps, int) or not 0 <= self.steps <= MAX_STEPS:
            raise UsageError(f"steps must be a whole number from 0 to {MAX_STEPS}, not {self.steps!r}")
        if self.steps and self.eval:
            raise UsageError("steps and eval exclude each other: steps trains, and then evaluates")
        if self.data_parallel == "ddp" and self.shape.size("tp") > 1 and self.shape.data_ranks > 1:
            raise UsageError("DDP cannot be combined with tp > 1; use fsdp2 or fsdp1")

    @property
    def shape(self) -> MeshShape:
        return self.mesh or MeshShape.of({"dp": 1})

    @property
    def backend_name(self) -> str | None:
        return getattr(self.backend, "__name__", str(self.backend)) if self.backend else None

    @property
    def sharding(self) -> str | None:
        """The data parallelism in effect. There is none on one dp rank."""
        return self.data_parallel if self.shape.data_ranks > 1 else None

    def as_json(self) -> dict[str, Any]:
        plain = {field.name: getattr(self, field.name) for field in fields(self)}
        return plain | {"mesh": self.mesh and str(self.mesh), "backend": self.backend_name}

    def flags(self) -> str:
        """The command-line flags that give this recipe, without those at their default."""
        defaults = Recipe.of(device=self.device).as_json() | {"device": None}
        words: list[str] = []
        for name, value in self.as_json().items():
            if value not in (defaults[name], None):
                words += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
        return shlex.join(words)
