"""Where a case comes from: a file, a built-in model or Hugging Face. It is loaded in the ranks, after the fork."""

import functools
import hashlib
import importlib
import shlex
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

from rankwise.models import BUILT_IN
from rankwise.records.errors import UsageError
from rankwise.records.recipe import Recipe
from rankwise.runner.imports import are_unchanged

if TYPE_CHECKING:
    from rankwise.parity.case import Case

CASE_MODULE = "rankwise_case"
MAX_CASE_BYTES = 1 << 20


@dataclass(frozen=True)
class CaseSource:
    """A case's name as the user typed it, with the options that cut the case down."""

    name: str
    layers: int | None = None
    # The numbers, from 1, of the calls to keep. Empty keeps all.
    calls: tuple[int, ...] = ()
    # For an `hf:` model: each call's batch size and length.
    shapes: tuple[tuple[int, int], ...] = ()

    @property
    def shapes_text(self) -> str:
        return ",".join(f"{rows}x{length}" for rows, length in self.shapes)

    @property
    def hub_name(self) -> str | None:
        return self.name.removeprefix("hf:") if self.name.startswith("hf:") else None

    @property
    def built_in(self) -> str | None:
        bare = self.name in BUILT_IN and not Path(self.name).is_file()
        return self.name.removeprefix("builtin:") if bare or self.name.startswith("builtin:") else None

    @property
    def path(self) -> Path:
        return Path(__file__).parents[1] / "models" / f"{self.built_in}.py" if self.built_in else Path(self.name)

    def digest(self) -> str | None:
        """The SHA-256 of the case's own file, or of an `hf:` folder's listing. A model on the hub has none."""
        if self.hub_name is None:
            return hashlib.sha256(self._read()).hexdigest()
        if not Path(self.hub_name).is_dir():
            return None
        files = sorted(file for file in Path(self.hub_name).iterdir() if file.is_file())
        listing = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        return hashlib.sha256(repr(listing).encode()).hexdigest()

    def is_unchanged_since(self, details: Mapping[str, Any]) -> bool:
        """Whether a result with these details is about the case, and the files that it imports, as they are now."""
        if "imports" not in details:
            # Earlier releases did not record them. Only a case file can have any.
            is_file = self.hub_name is None and not self.built_in
            return not is_file and details.get("case_sha256") in (None, self.digest())
        return details.get("case_sha256") == self.digest() and are_unchanged(details["imports"])

    def command(self, verb: str, recipe: Recipe) -> str:
        """The `rankwise` command that runs this case under a recipe."""
        layers = ["--layers", str(self.layers)] if self.layers else []
        calls = ["--calls", ",".join(map(str, self.calls))] if self.calls else []
        shapes = ["--shapes", self.shapes_text] if self.shapes else []
        return f"{shlex.join(['rankwise', verb, self.name, *layers, *calls, *shapes])} {recipe.flags()}".strip()

    def precheck(self) -> None:
        """Refuse what can be refused without running the case or importing torch."""
        if self.hub_name is not None:
            return
        if self.layers is not None or self.shapes:
            raise UsageError(f"{'--shapes' if self.shapes else '--layers'} applies only to hf: models")
        if self.built_in not in (None, *BUILT_IN):
            raise UsageError(f"no built-in model {self.built_in!r}; there are {', '.join(BUILT_IN)}")
        self._compile()

    def modules_to_warm(self) -> tuple[str, ...]:
        uses_transformers = self.hub_name is not None or b"transformers" in self._read()
        return ("transformers.modeling_utils", "transformers.models.auto.modeling_auto") if uses_transformers else ()

    def load(self) -> "Case":
        """Run the code of the case. Only ranks do this."""
        case = self._load_with_all_calls()

        def chosen_calls() -> list[Any]:
            calls = list(case.inputs())
            if max(self.calls) > len(calls):
                raise UsageError(f"--calls names call {max(self.calls)}, but inputs() has {len(calls)}")
            return [calls[number - 1] for number in self.calls]

        return replace(case, inputs=chosen_calls) if self.calls else case

    def _load_with_all_calls(self) -> "Case":
        from rankwise.parity.case import Case

        if self.hub_name is not None:
            from rankwise.models.hugging_face import hugging_face_case

            return hugging_face_case(self.hub_name, self.layers, self.shapes)
        module = importlib.import_module(f"rankwise.models.{self.built_in}") if self.built_in else self._execute()
        names = vars(module)
        for required in ("build", "inputs"):
            if required not in names:
                raise UsageError(f"{self.name} defines no {required}()")
        hooks = ("build", "inputs", "TP_PLAN", "parallelize", "shard_inputs", "loss", "context")
        case = Case(*(names.get(hook) for hook in hooks))  # type: ignore[arg-type]
        if not self.built_in:
            return case
        why_no_tp = functools.partial(_why_heads_do_not_split, names.get("HEAD_COUNTS", ()))
        return replace(case, why_no_tp=why_no_tp, default_mesh=names.get("MESH"))

    def _read(self) -> bytes:
        try:
            if self.path.stat().st_size > MAX_CASE_BYTES:
                raise UsageError(f"{self.name} is larger than {MAX_CASE_BYTES >> 20} MiB, the limit for a case file")
            return self.path.read_bytes()
        except OSError as error:
            raise UsageError(f"cannot read {self.name}: {error.strerror}") from None

    def _compile(self) -> CodeType:
        try:
            return compile(self._read(), str(self.path.absolute()), "exec", dont_inherit=True)
        except SyntaxError as error:
            raise UsageError(f"{self.name}, line {error.lineno or 1}: syntax error: {error.msg}") from None
        except ValueError as error:
            raise UsageError(f"{self.name} is not Python source: {error}") from None

    def _execute(self) -> ModuleType:
        module = ModuleType(CASE_MODULE)
        sys.modules[CASE_MODULE] = module
        module.__file__ = str(self.path.absolute())
        sys.path.insert(0, str(self.path.absolute().parent))
        code = self._compile()
        try:
            exec(code, vars(module))
        except (Exception, SystemExit) as error:
            line = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == module.__file__][-1]
            what = f"{type(error).__name__}: {error}".splitlines()[0]
            raise UsageError(f"{self.name}, line {line}: {what}") from error
        return module


def _why_heads_do_not_split(counts: tuple[int, ...], degree: int) -> str:
    return next((f": tp={degree} does not divide the model's {count} heads" for count in counts if count % degree), "")
