"""Read what users save, and replace a file without ever leaving half of one."""

import os
from pathlib import Path

from rankwise.records.errors import UsageError

MAX_TEXT_BYTES = 64 << 20


def read_text(path: Path) -> str:
    """UTF-8 with or without a byte-order mark, and with any line ends."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"cannot read {path}: it is not UTF-8 text; save it as UTF-8") from None


def replace_text(path: Path, text: str) -> None:
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
