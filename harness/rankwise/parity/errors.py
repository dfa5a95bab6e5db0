"""Say what an exception was, and where in the user's own code it arose."""

import sysconfig
import traceback
from pathlib import Path

from rankwise.internals.dynamo import traced_stack, unwrap_error

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def describe_error(error: BaseException) -> str:
    inner = unwrap_error(error)
    lines = [line for line in str(inner).splitlines() if line.strip() and not line.lstrip().startswith("Hint:")]
    return f"{type(inner).__name__}: " + "\n".join(map(_shortened, lines[:5]))


def _shortened(line: str) -> str:
    """Dynamo puts the real error at the end of a very long line."""
    return line if len(line) < 700 else f"{line[:400]} ... {line[-300:]}"


def is_users(filename: str) -> bool:
    if filename.startswith(str(_PACKAGE)):
        return filename.startswith(str(_PACKAGE / "models"))
    return not filename.startswith(("<", *_LIBRARIES)) and "/torch/" not in filename and "torchinductor" not in filename


def user_line(error: BaseException) -> str | None:
    frames = [*traceback.extract_tb(error.__traceback__), *traced_stack(error)]
    own = [f for f in frames if is_users(f.filename)] or [f for f in frames if "/transformers/models/" in f.filename]
    return f"{own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else None
