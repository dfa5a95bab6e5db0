"""Tell the model's exceptions from rankwise's own, and say where in the user's code one arose."""

import contextlib
import linecache
import re
import traceback
import warnings
from collections.abc import Iterator

import torch
from torch.distributed.checkpoint import CheckpointException

from rankwise.capture.source import PACKAGE, is_model_file, is_user_file
from rankwise.internals.autograd import ANOMALY_WARNING, forward_line_in
from rankwise.internals.dynamo import first_cause, traced_stack, unwrap_error
from rankwise.records.errors import UsageError

# This code observes the model in the midst of its work. An exception that it raises is rankwise's own fault.
_OBSERVERS = ("capture/", "judge/", "parity/evidence/", "parity/storage/", "usage/", "internals/distributed.py")
# The exceptions to that: these functions only call the model, or ask DTensor or FSDP to do their part.
_HANDING_OVER = ("_call_compiled", "full_tensor", "placed_like", "_awaited", "reshard", "settle_ddp_buckets")
_DECLINED_BY_BACKEND = re.compile(
    r"(Backend \w+|ProcessGroup(Gloo|NCCL)(::\w+)?) does not support \w[\w ]*|Cannot use ReduceOp\.\w+ with (Gloo|NCCL)"
    r"|ProcessGroupGloo::\w+: unsupported device type \w+"
)
_MAX_LINE_LENGTH = 700
# Python's record of the warnings that it has shown once already.
_shown: dict[object, object] = {}


class ModelError(Exception):
    """The user's code or torch raised `error`, while running the model or applying the recipe."""

    def __init__(self, error: BaseException, warned: list[str]) -> None:
        super().__init__(describe_error(error))
        self.error = error
        self.warnings = tuple(text for text in warned if ANOMALY_WARNING not in text)
        self.forward_line = next(filter(None, map(forward_line_in, warned)), None)

    @property
    def user_line(self) -> str | None:
        if self.forward_line is None:
            return user_line(self.error)
        file, number = self.forward_line
        return f"{file}:{number}: {linecache.getline(file, number).strip()} (in its backward)"

    @property
    def is_out_of_memory(self) -> bool:
        return is_out_of_memory(self.error)


@contextlib.contextmanager
def model_code() -> Iterator[list[str]]:
    """Turn what the model or torch raises in the block into a `ModelError`. The list gets the block's warnings."""
    warned: list[str] = []
    recorded: list[warnings.WarningMessage] = []
    try:
        try:
            with warnings.catch_warnings(record=True) as recorded:
                warnings.filterwarnings("always", ANOMALY_WARNING)
                yield warned
        finally:
            warned += _pass_on(recorded)
    except (UsageError, ModelError):
        raise
    except (Exception, SystemExit, CheckpointException) as error:
        if _is_raised_by_an_observer(error):
            raise
        raise ModelError(error, warned) from error


def _is_raised_by_an_observer(error: BaseException) -> bool:
    own_frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(PACKAGE)]
    innermost = own_frames[-1]
    is_observer = innermost.filename.removeprefix(f"{PACKAGE}/").startswith(_OBSERVERS)
    return is_observer and innermost.name not in _HANDING_OVER


def _pass_on(recorded: list[warnings.WarningMessage]) -> list[str]:
    """Show each warning as it would have been shown, and return their texts, deprecations last."""
    texts: dict[str, None] = {}
    for each in sorted(recorded, key=lambda each: issubclass(each.category, DeprecationWarning | FutureWarning)):
        text = str(each.message)
        if ANOMALY_WARNING not in text:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno, registry=_shown)  # type: ignore[arg-type]
            text = _shortened(" ".join(text.split()))
        texts[text] = None
    return list(texts)


def is_out_of_memory(error: BaseException) -> bool:
    inner = unwrap_error(error)
    return isinstance(inner, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(inner)


def missing_collective(error: BaseException) -> str | None:
    """The words with which a process group's backend has declined a collective, if that is the error."""
    declined = _DECLINED_BY_BACKEND.search(str(first_cause(error)))
    return declined[0] if declined else None


def describe_error(error: BaseException) -> str:
    """The type and the first lines of the real error, without the compiler's wrappers and hints."""
    inner = unwrap_error(error)
    lines = [line for line in str(inner).splitlines() if line.strip() and not line.lstrip().startswith("Hint:")]
    return f"{type(inner).__name__}: " + "\n".join(map(_shortened, lines[:5]))


def _shortened(line: str) -> str:
    """A long line without its middle. Dynamo puts the real error at the end."""
    return line if len(line) < _MAX_LINE_LENGTH else f"{line[:400]} ... {line[-300:]}"


def user_line(error: BaseException) -> str | None:
    """The innermost line of the user's own code in the traceback, or else of a Hugging Face model."""
    frames = [*traceback.extract_tb(error.__traceback__), *traced_stack(error)]
    own = [f for f in frames if is_user_file(f.filename)] or [f for f in frames if is_model_file(f.filename)]
    return f"{own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else None


def torch_frames(error: BaseException) -> tuple[str, ...]:
    """Each function of torch in the traceback of the error or of its causes, once, as `path/in/torch.py:function`."""
    frames: dict[str, None] = {}
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        if (link := pending.pop()) is None or id(link) in seen:
            continue
        seen.add(id(link))
        pending += [link.__context__, link.__cause__, unwrap_error(link)]
        for frame, _ in traceback.walk_tb(link.__traceback__):
            # An overlay of torch has its files in two places.
            if "/torch/" in (file := frame.f_code.co_filename):
                frames[f"{file.rpartition('/torch/')[2]}:{frame.f_code.co_name}"] = None
    return tuple(frames)
