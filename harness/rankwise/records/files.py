"""Read and write the user's files, with an error that names the file; and read the package's templates."""

from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from rankwise.records.errors import UsageError
from rankwise.system.atomic import write_atomically

if TYPE_CHECKING:
    from jinja2 import Template

MAX_TEXT_BYTES = 64 << 20
# In a rank: a folder that is removed when the ranks have ended.
SCRATCH_VARIABLE = "RANKWISE_SCRATCH"


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, with or without a byte-order mark, and with any line ends."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"cannot read {path}: it is not UTF-8 text; save it as UTF-8") from None


def write_text(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def replace_text(path: Path, text: str) -> None:
    """Write a file in one step, so that a crash leaves its old content or its new."""
    try:
        write_atomically(path, text)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def template(package: str, name: str) -> "Template":
    """A Jinja template that the package ships."""
    import jinja2  # torch needs it too, so `doctor` must start without it.

    text = files(package).joinpath(name).read_text(encoding="utf-8")
    made: Template = jinja2.Template(
        text, autoescape=".html" in name, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    return made
